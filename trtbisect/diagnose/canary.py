"""Tiny models that every working TensorRT builds, to tell a broken machine from a failing model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab, Pending
from trtbisect.builders.base import Goal
from trtbisect.failure.model import Failure
from trtbisect.graph.index import Graph
from trtbisect.settings import Settings

CANARY_SECONDS = 180
"""The first convolution in a process can take half a minute, whatever --timeout says."""
_SHAPE = (1, 2, 4, 4)


def canary_models() -> dict[str, ModelProto]:
    """A lone Relu needs so little that a half-installed TensorRT builds it."""
    x, other = _value("x", TensorProto.FLOAT), _value("other", TensorProto.FLOAT)
    mask = _value("mask", TensorProto.BOOL)
    kernel = numpy_helper.from_array(np.full((2, 2, 1, 1), 0.5, np.float32), "kernel")
    convolution = [helper.make_node("Conv", ["x", "kernel"], ["y"], "conv")]
    # Boolean selection goes to Myelin, TensorRT's compiler, on every release. Arithmetic would cost 10 s on 8.5.
    selection = [helper.make_node("Where", ["mask", "x", "other"], ["y"])]
    return {"convolution": _model(convolution, [x], [kernel]), "Myelin": _model(selection, [x, other, mask], [])}


def canary_settings(settings: Settings) -> Settings:
    """Only those that choose a device or libraries carry over."""
    return Settings(tactic_sources=settings.tactic_sources, previews=settings.previews, device=settings.device)


def start_canaries(lab: Lab, like: Candidate, goal: Goal | None = None, attempt: str = "canary") -> Iterator[Pending]:
    """Submits one canary at each step."""
    settings = canary_settings(like.settings)
    for model in canary_models().values():
        yield lab.submit(
            Candidate(Graph(model, (), like.graph.store), settings), CANARY_SECONDS, goal=goal, attempt=attempt
        )


def failing_canary(
    lab: Lab, like: Candidate, goal: Goal | None = None, attempt: str = "canary"
) -> tuple[str, Failure] | None:
    with lab.meter.during("canaries"):
        trials = lab.gather(start_canaries(lab, like, goal, attempt))
    return next(
        ((name, trial.failure) for name, trial in zip(canary_models(), trials, strict=True) if trial.failure), None
    )


def _value(name: str, elem_type: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, _SHAPE)


def _model(nodes: list[NodeProto], inputs: list[ValueInfoProto], weights: list[TensorProto]) -> ModelProto:
    graph = helper.make_graph(nodes, "canary", inputs, [_value("y", TensorProto.FLOAT)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
