"""Reduce a failing TensorRT engine build to the few ONNX nodes and settings at fault."""

from trtbisect.api import Result, reduce
from trtbisect.errors import InputError
from trtbisect.trials.meter import Progress

__all__ = ["InputError", "Progress", "Result", "reduce"]
