"""Reduce a failing TensorRT engine build to the few ONNX nodes and settings at fault."""
