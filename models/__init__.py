"""Generators of models whose TensorRT build fails, for the tests, the benchmark and the README."""
