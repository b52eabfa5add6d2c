"""ONNX alone: the index, cuts and rewrites."""
