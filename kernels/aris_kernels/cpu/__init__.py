"""A small vector language for x86 kernels, which LLVM compiles at their first call."""
