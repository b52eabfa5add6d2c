"""Reduce a failing TensorRT engine build to the few ONNX nodes and settings at fault."""

from trtbisect.api import Result, reduce
from trtbisect.bisect.meter import Progress
from trtbisect.errors import InputError

__all__ = ["InputError", "Progress", "Result", "reduce"]
