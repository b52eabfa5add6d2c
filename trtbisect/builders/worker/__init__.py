"""Runs in the interpreter that has TensorRT: Python 3.8 or later, the standard library and relative imports only."""
