"""ONNX's full check, for a model whose large weights are elsewhere."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from trtbisect.graph.protos import all_tensors, copied
from trtbisect.graph.weights import is_external


def checker_error(model: ModelProto) -> str | None:
    model = copied(model)
    for tensor in filter(is_external, all_tensors(model)):
        # The checker takes a location that starts so for memory, and looks for no file.
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = "#weights"
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return str(error).strip().partition("\n")[0]
    return None
