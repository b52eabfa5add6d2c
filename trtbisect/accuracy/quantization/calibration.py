"""A calibration cache of classic TensorRT, written into the model as Q/DQ pairs."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper

from trtbisect.accuracy.quantization.edit import Draft
from trtbisect.accuracy.quantization.pairs import channel_axis, constant, is_layer
from trtbisect.accuracy.quantization.steps import Steps, by_channel
from trtbisect.accuracy.tolerance import has_steps, is_quantized
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import is_op, node_key
from trtbisect.support.errors import InputError
from trtbisect.support.text import listed, read_text
from trtbisect.trials.candidate import Built, Candidate

_LINE = re.compile(r"(.+): +([0-9a-fA-F]{1,8})")
_PER_CHANNEL_OPSET = 13


def is_calibrated(case: Candidate) -> bool:
    """TensorRT ignores the cache for a model with Q/DQ nodes."""
    return bool(case.settings.int8 and case.settings.calibration) and not is_quantized(case.graph)


def runs_quantized(stages: Sequence[Built]) -> bool:
    """By its own nodes, or by a cache."""
    return any(has_steps(stage.graph) or is_calibrated(stage.case) for stage in stages)


def require_fitting_cache(case: Candidate) -> None:
    scales, graph = _scales(case), case.graph
    needed = list(dict.fromkeys(name for node in filter(is_layer, graph.nodes) for name in _activations(graph, node)))
    lacking = [name for name in needed if name not in scales]
    if 2 * len(lacking) >= len(needed) > 0 and 2 * len(scales.keys() & graph.names) <= len(scales):
        raise InputError(
            f"--calib={case.settings.calibration} was made for another model: it has no scale for "
            f"{listed(lacking, 3)}; calibrate this model, or give its own cache"
        )


def with_pairs(case: Candidate) -> Candidate:
    """Each layer whose input has a scale is quantized, and so is the shortcut that is added to its result."""
    scales, graph = _scales(case), _with_channel_scales(case.graph)
    draft, done, quantized = Draft(graph), dict[str, str](), set[str]()

    def quantize(node: NodeProto, name: str, steps: Steps) -> None:
        if name not in done:
            draft.before[node_key(node)] += (nodes := draft.pair(name, steps))
            done[name] = nodes[-1].output[0]
        draft.nodes[node_key(node)].input[:] = [
            done[name] if it == name else it for it in draft.nodes[node_key(node)].input
        ]

    def steps_of(name: str) -> Steps:
        dtype = helper.tensor_dtype_to_np_dtype(graph.facts[name].elem_type)
        return Steps(np.array(scales[name], dtype), np.array(0, np.int8))

    for node in graph.nodes:
        activations = _activations(graph, node)
        if is_layer(node) and activations == node.input[:1] and node.input[0] in scales:
            if (weights := constant(graph, node.input[1])) is not None:
                quantize(node, node.input[0], steps_of(node.input[0]))
                quantize(node, node.input[1], by_channel(weights, channel_axis(node, weights.ndim)))
                quantized.add(node.output[0])
        elif (
            is_op(node, "Add") and len(activations) == 2 and (results := [it for it in activations if it in quantized])
        ):
            for name in (it for it in activations if it != results[0] and it in scales):
                quantize(node, name, steps_of(name))
    explicit = case.with_graph(draft.finished())
    return explicit.with_settings(replace(explicit.settings, calibration=None))


def _activations(graph: Graph, node: NodeProto) -> list[str]:
    return [name for name in node.input[:2] if name not in graph.from_weights]


def _scales(case: Candidate) -> dict[str, float]:
    """A line is a tensor's name, and the bits of its scale in hex."""
    path = Path(case.settings.calibration or "")
    found = filter(None, (_LINE.fullmatch(line.strip()) for line in read_text(path).splitlines()))
    scales = {line[1]: struct.unpack("!f", bytes.fromhex(line[2].zfill(8)))[0] for line in found}
    if not scales:
        raise InputError(f"--calib={path} holds no scales; give the cache that TensorRT's calibrator wrote")
    return {name: scale for name, scale in scales.items() if 0 < scale < np.inf}


def _with_channel_scales(graph: Graph) -> Graph:
    if graph.opset >= _PER_CHANNEL_OPSET:
        return graph
    try:
        return graph.derive(onnx.version_converter.convert_version(graph.model, _PER_CHANNEL_OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"the loss of --calib can be measured only from opset {_PER_CHANNEL_OPSET}, and your model cannot be "
            "converted; export it with that opset, or leave out --load-inputs"
        ) from error
