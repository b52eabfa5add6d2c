"""Whether a repro is valid ONNX, which is the first thing that a vendor asks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtbisect.graph.facts import OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.runtime import Runtime

_RUN_SECONDS = 20
_MOST_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Answer:
    yes: bool | None
    """None when it was not found out."""
    reason: str = ""


def passes_checker(model: Path) -> Answer:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return Answer(False, str(error).strip().partition("\n")[0])
    return Answer(True)


def runs_in_onnxruntime(graph: Graph, runtime: Runtime, seconds_left: float | None) -> Answer:
    if seconds_left is not None and seconds_left <= 0:
        return Answer(None, "the time budget was spent")
    if any(math.prod(fact.points[OPT].dims) > _MOST_ELEMENTS for fact in graph.facts.values()):
        return Answer(None, "its tensors are too large to try")
    error = runtime.run(graph, timeout=min(_RUN_SECONDS, seconds_left or _RUN_SECONDS), outputs=False).error
    if error is None:
        return Answer(True)
    return Answer(None if error.startswith("onnxruntime crashed or took") else False, error.strip().partition("\n")[0])
