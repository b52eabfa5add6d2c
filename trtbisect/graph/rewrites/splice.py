"""Putting new nodes in the place of old ones."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from onnx import NodeProto, TensorProto, helper

from trtbisect.graph.cut import without_idle
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_names, copied, node_key, unused_name
from trtbisect.graph.weights import Array


class Splice:
    """Collects the nodes and weights of a rewritten graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._taken = all_names(graph.model.graph)

    def name(self, hint: str) -> str:
        self._taken.add(name := unused_name(hint, self._taken))
        return name

    def add(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], self.name(f"{output}_{op}"), **attributes))
        return output

    def constant(self, values: Array, hint: str) -> str:
        self.weights.append(self.graph.store.tensor(values, self.name(hint)))
        return self.weights[-1].name


def replace_nodes(graph: Graph, keys: Collection[str], replace: Callable[[Splice, NodeProto], bool]) -> Graph | None:
    """`replace` adds nodes that write the same outputs and returns True, or declines. None if it always does."""
    splice, changed = Splice(graph), False
    for node in graph.nodes:
        if node_key(node) in keys and replace(splice, node):
            changed = True
        else:
            splice.nodes.append(node)
    if not changed:
        return None
    model = copied(graph.model)
    model.ir_version = max(model.ir_version, 4)
    del model.graph.node[:]
    model.graph.node.extend(splice.nodes)
    model.graph.initializer.extend(splice.weights)
    return without_unused_weights(graph.derive(model))


def without_unused_weights(graph: Graph) -> Graph:
    return without_idle(graph, graph.initializers.keys() - graph.consumers.keys() - graph.outputs.keys())
