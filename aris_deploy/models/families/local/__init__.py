"""A backbone with the local plugin: any input, any output, each axis on its own."""
