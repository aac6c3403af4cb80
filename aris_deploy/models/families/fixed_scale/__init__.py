"""Networks with one integer scale: those that spandrel loads, EDSR and RDN, and ONNX graphs."""
