"""ONNX graphs and TensorRT engines."""
