"""Rewrites of single operators."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
import onnx.inliner
from onnx import ModelProto, NodeProto, helper

from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_names, copied, is_op, rename_reads
from trtbisect.graph.rewrites.splice import Splice, replace_nodes

_WIDEST = 32


def split_wide_nodes(graph: Graph, keys: Collection[str]) -> Graph | None:
    def split(splice: Splice, node: NodeProto) -> bool:
        if not is_op(node, "Concat", "Sum", "Max", "Min") or len(node.input) <= _WIDEST:
            return False
        attributes, inputs = _attributes(node), list(node.input)
        while len(inputs) > _WIDEST:
            groups = [inputs[start:end] for start, end in pairwise(range(0, len(inputs) + _WIDEST, _WIDEST))]
            inputs = [splice.add(node.op_type, g, splice.name(f"{node.output[0]}_part"), **attributes) for g in groups]
        splice.add(node.op_type, inputs, node.output[0], **attributes)
        return True

    return replace_nodes(graph, keys, split)


def spread_dilated_kernels(graph: Graph, keys: Collection[str]) -> Graph | None:
    """A dilated kernel is a larger one with zeros between its taps."""

    def spread(splice: Splice, node: NodeProto) -> bool:
        dilations = _attributes(node).get("dilations", [1])
        if not is_op(node, "Conv", "ConvTranspose") or max(dilations) == 1 or node.input[1] not in graph.initializers:
            return False
        kernel = graph.store.array(graph.initializers[node.input[1]])
        extent = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilations, strict=True)]
        wide = np.zeros((*kernel.shape[:2], *extent), kernel.dtype)
        wide[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = kernel
        inputs = [node.input[0], splice.constant(wide, f"{node.input[1]}_spread"), *node.input[2:]]
        attributes = {**_attributes(node), "dilations": None, "kernel_shape": extent}
        splice.add(node.op_type, inputs, node.output[0], **attributes)
        return True

    return replace_nodes(graph, keys, spread)


def expand_composites(graph: Graph, keys: Collection[str]) -> Graph | None:
    """Spells out operators that ONNX defines in terms of others, such as Attention and LayerNormalization."""

    def expand(splice: Splice, node: NodeProto) -> bool:
        schema = graph.schema(node)
        if not schema or not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            return False
        alone = ModelProto(ir_version=graph.model.ir_version, opset_import=graph.model.opset_import)
        alone.graph.node.append(node)
        alone.graph.input.extend(describe(name, graph.facts[name]) for name in dict.fromkeys(node.input) if name)
        alone.graph.output.extend(describe(name, graph.facts[name]) for name in node.output if name)
        try:
            parts = onnx.inliner.inline_selected_functions(alone, [(node.domain, node.op_type)], False, True).graph
        except (RuntimeError, onnx.checker.ValidationError):
            return False
        if any(part.op_type == node.op_type for part in parts.node):
            return False
        inner = sorted(all_names(parts) - {*node.input, *node.output})
        renames = {name: splice.name(f"{node.output[0]}/{name}") for name in inner}
        for part in map(copied, parts.node):
            rename_reads(part, renames)
            part.output[:] = [renames.get(name, name) for name in part.output]
            part.name = splice.name(f"{node.name}/{part.op_type}")
            splice.nodes.append(part)
        return True

    return replace_nodes(graph, keys, expand)


def take_state_from_sequence(graph: Graph, keys: Collection[str]) -> Graph | None:
    """A forward recurrent layer's final hidden state is the last step of its output sequence."""

    def take(splice: Splice, node: NodeProto) -> bool:
        attributes = _attributes(node)
        plain = attributes.get("direction", b"forward") == b"forward" and not attributes.get("layout")
        if not is_op(node, "RNN", "GRU", "LSTM") or not plain or any(node.input[4:5]) or not any(node.output[1:2]):
            return False
        layer = copied(node)
        layer.output[:2] = [node.output[0] or splice.name(f"{node.output[1]}_steps"), ""]
        if not layer.output[-1]:
            del layer.output[1:]
        splice.nodes.append(layer)
        splice.add("Gather", [layer.output[0], splice.constant(np.array(-1), "last_step")], node.output[1])
        return True

    return replace_nodes(graph, keys, take)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
