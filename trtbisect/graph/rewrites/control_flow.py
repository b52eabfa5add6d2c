"""Rewrites of If and Loop into straight-line nodes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, bodies, copied, defined_names, is_op, rename_reads
from trtbisect.graph.rewrites.splice import Splice, replace_nodes

_MOST_UNROLLED_NODES = 4096


def unroll_loops(graph: Graph, keys: Collection[str]) -> Graph | None:
    """For a Loop with a constant trip count that never ends early and has no scan outputs."""

    def unroll(splice: Splice, node: NodeProto) -> bool:
        if not is_op(node, "Loop") or not _is_flat(node) or len(node.output) != len(node.input) - 2:
            return False
        (body,) = bodies(node)
        trips = graph.facts.get(node.input[0])
        if not trips or not trips.is_constant or not _runs_to_the_end(graph, node, body):
            return False
        count = int(trips.array().item())
        if not 0 < count * len(body.node) <= _MOST_UNROLLED_NODES:
            return False
        states, going = list(node.input[2:]), splice.constant(np.array(True), "going")
        for step in range(count):
            arguments = [splice.constant(np.array(step), f"step{step}"), going, *states]
            states = _inline(splice, body, arguments)[1:]
        for state, output in zip(states, node.output, strict=True):
            if output:
                splice.add("Identity", [state], output)
        return True

    return replace_nodes(graph, keys, unroll)


def select_instead_of_branching(graph: Graph, keys: Collection[str]) -> Graph | None:
    """Computes both branches of an If and picks with Where. Their results must have equal shapes."""

    def select(splice: Splice, node: NodeProto) -> bool:
        if not is_op(node, "If") or not _is_flat(node):
            return False
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        then, otherwise = branches["then_branch"], branches["else_branch"]
        facts = [[graph.facts[value.name].without_value() for value in body.output] for body in (then, otherwise)]
        if facts[0] != facts[1] or any(fact.guessed or fact.elem_type == TensorProto.UNDEFINED for fact in facts[0]):
            return False
        condition = node.input[0]
        if graph.facts[condition].dims:
            scalar = splice.constant(np.zeros(0, np.int64), "scalar")
            condition = splice.add("Reshape", [condition, scalar], splice.name(f"{condition}_scalar"))
        results = zip(_inline(splice, then, []), _inline(splice, otherwise, []), node.output, strict=True)
        for if_true, if_false, output in results:
            splice.add("Where", [condition, if_true, if_false], output)
        return True

    return replace_nodes(graph, keys, select)


def _is_flat(node: NodeProto) -> bool:
    return not any(bodies(inner) for body in bodies(node) for inner in all_nodes(body.node))


def _runs_to_the_end(graph: Graph, loop: NodeProto, body: GraphProto) -> bool:
    def is_true(name: str) -> bool:
        return graph.facts[name].is_constant and bool(graph.facts[name].array().all())

    if not loop.input[1]:
        return True
    copies = {node.output[0]: node.input[0] for node in body.node if is_op(node, "Identity")}
    again = copies.get(body.output[0].name, body.output[0].name)
    return is_true(loop.input[1]) and (again == body.input[1].name or is_true(again))


def _inline(splice: Splice, body: GraphProto, arguments: list[str]) -> list[str]:
    """Adds a copy of the body under new names, and returns the names of its results."""
    renames = {name: splice.name(name) for name in sorted(defined_names(body)) if name}
    renames.update(zip((value.name for value in body.input), arguments, strict=True))
    for tensor in map(copied, body.initializer):
        tensor.name = renames[tensor.name]
        splice.weights.append(tensor)
    for node in map(copied, body.node):
        rename_reads(node, renames)
        node.output[:] = [renames.get(name, name) for name in node.output]
        node.name = splice.name(node.name or node.op_type)
        splice.nodes.append(node)
    return [renames.get(value.name, value.name) for value in body.output]
