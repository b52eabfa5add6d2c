"""Edits to the list of a node's inputs."""

from __future__ import annotations

from collections.abc import Collection

from onnx import NodeProto
from onnx.defs import OpSchema

from trtbisect.graph.cut import cut, rechecked
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import bodies, copied


def is_variadic(graph: Graph, node: NodeProto) -> bool:
    """Whether all its inputs are alike, and it takes any number of them."""
    schema = graph.schema(node)
    if schema is None or bodies(node) or len(schema.inputs) != 1 or node.op_type == "Einsum":
        return False
    return bool(schema.inputs[0].option == OpSchema.FormalParameterOption.Variadic)


def optional_slots(graph: Graph, node: NodeProto) -> list[int]:
    schema = graph.schema(node)
    formals = schema.inputs if schema and not bodies(node) else []
    return [
        slot
        for slot, (name, formal) in enumerate(zip(node.input, formals, strict=False))
        if name and formal.option == OpSchema.FormalParameterOption.Optional
    ]


def without_inputs(graph: Graph, index: int, slots: Collection[int]) -> Graph | None:
    """Removes inputs from a variadic node, or omits optional ones."""
    model = copied(graph.model)
    node = model.graph.node[index]
    names = ["" if slot in slots else name for slot, name in enumerate(node.input)]
    while names and not names[-1]:
        names.pop()
    node.input[:] = list(filter(None, names)) if is_variadic(graph, node) else names
    edited = rechecked(graph, graph.derive(model))
    return edited and cut(edited, range(len(edited.nodes)), idle=False)
