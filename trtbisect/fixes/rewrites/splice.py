"""A rewrite, and the means to put new nodes in the place of old ones."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from trtbisect.graph.cut import without_idle
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import copied, defined_names, is_op, node_key, rename_reads, unused_name
from trtbisect.graph.weights import Array
from trtbisect.trials.runtime import Runtime


class Splice:
    """Collects the nodes and weights of a rewritten graph."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        self.graph, self.runtime = graph, runtime
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self.aliases: dict[str, str] = {}
        """Tensors that are gone, each with the one that its readers get instead."""
        self._taken = set(graph.names)

    def name(self, hint: str) -> str:
        self._taken.add(name := unused_name(hint, self._taken))
        return name

    def add(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], self.name(f"{output}_{op}"), **attributes))
        return output

    def constant(self, values: Array, hint: str) -> str:
        self.weights.append(self.graph.store.tensor(values, self.name(hint)))
        return self.weights[-1].name

    def inline(self, body: GraphProto, arguments: list[str]) -> list[str]:
        """Adds a copy of the body under new names, and returns the names of its results."""
        renames = {name: self.name(name) for name in sorted(defined_names(body)) if name}
        renames.update(zip((value.name for value in body.input), arguments, strict=True))
        for tensor in map(copied, body.initializer):
            tensor.name = renames[tensor.name]
            self.weights.append(tensor)
        for node in map(copied, body.node):
            rename_reads(node, renames)
            node.output[:] = [renames.get(name, name) for name in node.output]
            node.name = self.name(node.name or node.op_type)
            self.nodes.append(node)
        return [renames.get(value.name, value.name) for value in body.output]


@dataclass(frozen=True)
class Rewrite:
    action: str
    """A sentence, with {nodes} where the nodes belong."""
    operators: tuple[str, ...]
    """Those that it applies to; empty for any."""
    edit: Callable[[Splice, NodeProto], bool]
    """Adds nodes that write the same outputs and returns True, or declines."""

    def __call__(self, graph: Graph, keys: Collection[str], runtime: Runtime) -> Graph | None:
        """Changes only the nodes with these keys. None if it declines them all."""
        splice, changed = Splice(graph, runtime), False
        for node in graph.nodes:
            applies = node_key(node) in keys and (not self.operators or is_op(node, *self.operators))
            if applies and self.edit(splice, node):
                changed = True
            else:
                splice.nodes.append(node)
        if not changed:
            return None
        model = copied(graph.model)
        model.ir_version = max(model.ir_version, 4)
        del model.graph.node[:]
        model.graph.node.extend(splice.nodes)
        for node in model.graph.node if splice.aliases else ():
            rename_reads(node, splice.aliases)
        model.graph.initializer.extend(splice.weights)
        edited = graph.derive(model)
        return without_idle(edited, edited.initializers.keys() - edited.consumers.keys() - edited.outputs.keys())


def rewrite(action: str, *operators: str) -> Callable[[Callable[[Splice, NodeProto], bool]], Rewrite]:
    return lambda edit: Rewrite(action, operators, edit)
