"""Rewrites that remove nodes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import copied, is_op, node_key, remove_where, rename_reads
from trtbisect.graph.rewrites.splice import Splice, replace_nodes, without_unused_weights
from trtbisect.graph.runtime import Runtime

# These change nothing when their output has their input's type and shape.
_RESHAPERS = ("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile")


def remove_no_ops(graph: Graph, keys: Collection[str]) -> Graph | None:
    renames: dict[str, str] = {}
    for node in graph.nodes:
        if node_key(node) in keys and node_key(node) not in graph.outputs and _is_no_op(graph, node):
            renames[node.output[0]] = renames.get(node.input[0], node.input[0])
    if not renames:
        return None
    model = copied(graph.model)
    remove_where(model.graph.node, lambda node: node_key(node) in renames)
    remove_where(model.graph.value_info, lambda value: value.name in renames)
    for node in model.graph.node:
        rename_reads(node, renames)
    return without_unused_weights(graph.derive(model))


def fold_constants(graph: Graph, keys: Collection[str], runtime: Runtime) -> Graph | None:
    """Computes ahead of time what depends only on weights and static shapes."""
    fixed = set(graph.initializers)
    folded = []
    for index, node in enumerate(graph.nodes):
        from_weights = fixed.issuperset(graph.reads[index]) and not node.op_type.startswith("Random")
        if from_weights or all(graph.facts[name].is_constant for name in node.output if name):
            fixed.update(node.output)
            if node_key(node) in keys and not is_op(node, "Constant") and graph.outputs.keys().isdisjoint(node.output):
                folded.append(index)
    wanted = [name for index in folded for name in graph.nodes[index].output if name]
    values = {name: graph.facts[name].array() for name in wanted if graph.facts[name].is_constant}
    if missing := [name for name in wanted if name not in values]:
        part = cut(graph, _ancestors(graph, missing), expose=missing, idle=False)
        values.update(runtime.run(part).outputs if part else {})

    def fold(splice: Splice, node: NodeProto) -> bool:
        if not all(isinstance(values.get(name), np.ndarray) for name in node.output if name):
            return False
        splice.weights += [graph.store.tensor(values[name], name) for name in node.output if name]
        return True

    return replace_nodes(graph, {graph.keys[index] for index in folded}, fold)


def _is_no_op(graph: Graph, node: NodeProto) -> bool:
    if is_op(node, "Transpose"):
        order = [axis for attribute in node.attribute for axis in attribute.ints]
        return bool(order) and order == sorted(order)
    if not is_op(node, *_RESHAPERS) or node.input[0] not in graph.facts:
        return False
    before, after = graph.facts[node.input[0]], graph.facts[node.output[0]]
    return not after.guessed and before.without_value() == after.without_value()


def _ancestors(graph: Graph, names: list[str]) -> set[int]:
    """The nodes that compute these tensors, up to those whose values are already known."""
    found: set[int] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in graph.producer and graph.producer[name] not in found and not graph.facts[name].is_constant:
            found.add(graph.producer[name])
            waiting += graph.reads[graph.producer[name]]
    return found
