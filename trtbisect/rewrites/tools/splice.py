"""A rewrite, and the means to put new nodes in the place of old ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from trtbisect.graph.cut import cut
from trtbisect.graph.declarations import without_stale_shapes
from trtbisect.graph.index import Graph
from trtbisect.graph.proof import Sizes
from trtbisect.graph.protos import (
    all_graphs,
    all_nodes,
    bodies,
    copied,
    defined_names,
    is_op,
    names_read,
    node_key,
    remove_where,
    rename_reads,
    topological_order,
    unused_name,
)
from trtbisect.graph.weights import Array
from trtbisect.trials.runtime import Runtime

Operand = str | Array
"""A tensor's name, or a constant."""


class Declined(Exception):
    """A rewrite would apply but for a limit. The message is for the user, and completes "Not rewritten: "."""


class Splice:
    """What an edit may know of the original graph, at any depth, and what it has added.

    A tensor that keeps its name must keep its type, shape and values. Anything else gets a new name.
    """

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        self.graph, self._runtime = graph, runtime
        self.nodes: list[NodeProto] = []
        """The current edit's, in any order. They go into the graph or body that holds the edited node."""
        self.weights: list[TensorProto] = []
        self.removed: set[str] = set()
        """The keys of the nodes that the current edit replaces. Those that it merely leaves unread go by themselves."""
        self.aliases: dict[str, str] = {}
        self.remarks: list[str] = []
        """Sentences for the user, such as by how much the work grows."""
        self._taken, self._hint = set(graph.names), ""
        self._producers = {name: node for node in all_nodes(graph.nodes) for name in node.output if name}
        self._readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in all_nodes(graph.nodes):
            for name in dict.fromkeys(node.input):
                self._readers[name].append(node)
        scopes = list(all_graphs(graph.model.graph))
        self._stored = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}
        self._results = {value.name for scope in scopes for value in scope.output}

    def producer(self, name: str, *operators: str) -> NodeProto | None:
        """The node that writes a tensor, if it is one of these operators or none is given."""
        node = self._producers.get(name)
        return node if node is not None and (not operators or is_op(node, *operators)) else None

    def readers(self, name: str) -> list[NodeProto]:
        return self._readers[name]

    def is_result(self, name: str) -> bool:
        """Whether it is an output of the model or of a body."""
        return name in self._results

    def elem_type(self, name: str) -> int:
        return self.graph.facts[name].elem_type

    def dtype(self, name: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.elem_type(name))

    def dims(self, name: str) -> Sizes | None:
        """Proven for every input shape: a number, or a symbol that is equal where the sizes are."""
        return self.graph.proof.dims.get(name)

    def has_dims_of(self, name: str, other: str) -> bool:
        return self.dims(name) is not None and self.dims(name) == self.dims(other)

    def value(self, name: str) -> Array | None:
        """The tensor's values, if it is proven to be constant."""
        graph = self.graph
        if name in self._stored:
            return graph.store.array(self._stored[name])
        if (small := graph.proof.small_value(name)) is not None or name not in graph.proof.constants:
            return small
        if (node := self.producer(name, "Constant")) and node.attribute[0].name == "value":
            return graph.store.array(node.attribute[0].t)
        part = cut(graph, self._ancestors(name), expose=[name], idle=False) if name in graph.producer else None
        values = self._runtime.run(part).outputs.get(name) if part else None
        return values if isinstance(values, np.ndarray) else None

    def name(self, hint: str) -> str:
        self._taken.add(name := unused_name(hint, self._taken))
        return name

    def constant(self, values: Array) -> str:
        self.weights.append(self.graph.store.tensor(np.asarray(values), self.name(f"{self._hint}/constant")))
        return self.weights[-1].name

    def op(self, operator: str, *inputs: Operand, into: str | None = None, **settings: Any) -> str:
        """Adds a node, and returns the name of its output: `into`, or a new one.

        A setting that this opset takes as an input, such as `axes`, is passed as one.
        """
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in inputs]
        schema = self.graph.schema(NodeProto(op_type=operator))
        for slot, formal in enumerate(schema.inputs if schema else ()):
            if schema and settings.get(formal.name) is not None and formal.name not in schema.attributes:
                names += [""] * (slot - len(names)) + [self.constant(np.array(settings.pop(formal.name), np.int64))]
        output = into or self.name(f"{self._hint}/{operator}_output")
        self.nodes.append(
            helper.make_node(operator, names, [output], self.name(f"{self._hint}/{operator}"), **settings)
        )
        return output

    def alias(self, name: str, source: str) -> None:
        """Whatever read the tensor `name` gets `source`."""
        if self.is_result(name):
            self.op("Identity", source, into=name)
        else:
            self.aliases[name] = source

    def inline(self, body: GraphProto, arguments: Sequence[str]) -> list[str]:
        """Adds a copy of the body under new names, and returns the names of its results."""
        renames = {name: self.name(f"{self._hint}/{name}") for name in sorted(defined_names(body)) if name}
        renames.update(zip((value.name for value in body.input), arguments, strict=True))
        for tensor in map(copied, body.initializer):
            tensor.name = renames[tensor.name]
            self.weights.append(tensor)
        for node in map(copied, body.node):
            rename_reads(node, renames)
            node.output[:] = [renames.get(name, name) for name in node.output]
            node.name = self.name(f"{self._hint}/{node.name or node.op_type}")
            self.nodes.append(node)
        return [renames.get(value.name, value.name) for value in body.output]

    def begin(self, node: NodeProto) -> None:
        self.nodes, self.weights, self.remarks, self.aliases, self.removed = [], [], [], {}, {node_key(node)}
        self._hint = node.name or node_key(node)

    def _ancestors(self, name: str) -> set[int]:
        """The nodes that compute a constant, up to those whose values are already known."""
        graph, found, waiting = self.graph, set[int](), [name]
        while waiting:
            index = graph.producer.get(read := waiting.pop())
            if index is not None and index not in found and graph.proof.small_value(read) is None:
                found.add(index)
                waiting += graph.reads[index]
        return found


@dataclass(frozen=True)
class Rewritten:
    graph: Graph | None
    """None if the rewrite applied nowhere."""
    keys: frozenset[str]
    """Of the nodes asked for, those that it replaced or left without a use."""
    remarks: tuple[str, ...]
    made: Mapping[str, str] = field(default_factory=dict)
    """For the key of each new node, that of the node which it was made for."""


Edit = Callable[[Splice, NodeProto], bool]
"""Adds nodes that write the node's outputs and returns True. What it added before returning False is dropped."""


@dataclass(frozen=True)
class Rewrite:
    action: str
    """A sentence, with {nodes} where the nodes belong."""
    operators: tuple[str, ...]
    """Those that it applies to, with the domain and a dot before any that is not ONNX's own; empty for all."""
    edit: Edit
    exact: bool = True
    """False if the results differ by more than rounding, which needs --approximate."""

    def applies_to(self, node: NodeProto) -> bool:
        operator = node.op_type if is_op(node, node.op_type) else f"{node.domain}.{node.op_type}"
        return not self.operators or operator in self.operators

    def __call__(self, graph: Graph, keys: Collection[str], runtime: Runtime) -> Graph | None:
        return self.at(graph, keys, runtime).graph

    def at(self, graph: Graph, keys: Collection[str], runtime: Runtime) -> Rewritten:
        """Edits the nodes with these keys. One that an earlier edit has replaced is left for another call."""
        if not any(node_key(node) in keys and self.applies_to(node) for node in all_nodes(graph.nodes)):
            return Rewritten(None, frozenset(), ())
        model, splice = copied(graph.model), Splice(graph, runtime)
        model.ir_version = max(model.ir_version, 4)
        done, gone, aliases, remarks = set[str](), set[str](), dict[str, str](), list[str]()
        made: dict[str, str] = {}

        def edit_scope(scope: GraphProto) -> None:
            nodes, added = [copied(node) for node in scope.node], dict[str, list[NodeProto]]()
            for node in nodes:
                if (key := node_key(node)) in keys and key not in gone and self.applies_to(node):
                    splice.begin(node)
                    try:
                        if self.edit(splice, copied(node)) and gone.isdisjoint(splice.removed):
                            added[key] = splice.nodes
                            scope.initializer.extend(splice.weights)
                            done.add(key)
                            made.update(dict.fromkeys(map(node_key, all_nodes(splice.nodes)), key))
                            gone.update(splice.removed)
                            aliases.update(splice.aliases)
                            remarks.extend(splice.remarks)
                    except Declined as limit:
                        remarks.append(f"Not rewritten: {limit}")
                for body in bodies(node) if key not in gone else ():
                    edit_scope(body)
            kept = ([*added.get(key := node_key(node), ()), *[node] * (key not in gone)] for node in nodes)
            del scope.node[:]
            scope.node.extend(node for group in kept for node in group)

        edit_scope(model.graph)
        if done:
            _settle(model.graph, aliases)
        rewritten = without_stale_shapes(graph.derive(model)) if done else None
        if done:
            done |= gone.intersection(keys) | set(keys).difference(map(node_key, all_nodes(model.graph.node)))
        return Rewritten(rewritten, frozenset(done), tuple(dict.fromkeys(remarks)), made)


def rewrite(action: str, *operators: str, exact: bool = True) -> Callable[[Edit], Rewrite]:
    return lambda edit: Rewrite(action, operators, edit, exact)


def _settle(scope: GraphProto, aliases: dict[str, str]) -> None:
    """Applies the aliases, sorts the nodes, and drops those and the weights that nothing reads any more."""
    for name, source in aliases.items():
        while source in aliases:
            source = aliases[name] = aliases[source]
    for node in scope.node:
        node.input[:] = [aliases.get(name, name) for name in node.input]
        for body in bodies(node):
            _settle(body, aliases)
    nodes, needed, kept = [copied(node) for node in scope.node], {value.name for value in scope.output}, []
    for index in reversed(topological_order(nodes)[0]):
        if not needed.isdisjoint(nodes[index].output):
            needed.update(names_read(nodes[index]))
            kept.append(nodes[index])
    del scope.node[:]
    scope.node.extend(reversed(kept))
    idle = {tensor.name for tensor in scope.initializer} - needed
    written = {name for node in kept for name in node.output}
    remove_where(scope.initializer, lambda tensor: tensor.name in idle)
    remove_where(scope.input, lambda value: value.name in idle)
    remove_where(scope.value_info, lambda value: value.name not in written)
