"""How fast an engine is likely to be, where none can be timed. Only the order of the estimates means anything."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import NodeProto

from trtbisect.builders.base import Toolchain
from trtbisect.graph.facts import OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import HALVES, SUFFIXES
from trtbisect.graph.protos import all_nodes, is_op
from trtbisect.graph.work import elements, is_product, operations
from trtbisect.trials.candidate import Built
from trtbisect.trials.lowering import at_its_narrowest

_IN_FP32, _IN_TF32, _IN_HALF = 2e13, 8e13, 16e13
"""Multiplications a second."""
_BYTES_PER_SECOND = 2e12
_FUSED = 1 / 4
"""The share of its tensors that a node still moves, once it is fused with its neighbours."""
_KERNEL_SECONDS = 5e-6


def gpu_seconds(stages: Sequence[Built], toolchain: Toolchain) -> float:
    """The work in each precision, and the borders between them."""
    return sum(sum(_seconds_by_node(stage, toolchain)) for stage in stages)


def share_in_half(stages: Sequence[Built]) -> float:
    """Of the operations."""
    graphs = map(at_its_narrowest, stages)
    work = [(operations(it, node, OPT), _is_half(it, node)) for it in graphs for node in _computing(it)]
    return sum(amount for amount, is_half in work if is_half) / max(sum(amount for amount, _ in work), 1)


def _seconds_by_node(stage: Built, toolchain: Toolchain) -> Iterator[float]:
    graph = at_its_narrowest(stage)
    for node in _computing(graph):
        floats = [name for name in (*node.input, *node.output) if name and graph.facts[name].elem_type in SUFFIXES]
        sizes = (elements(graph, name, OPT) * (2 if graph.facts[name].elem_type in HALVES else 4) for name in floats)
        moving = sum(sizes) / _BYTES_PER_SECOND
        if is_product(node):
            rate = _IN_HALF if _is_half(graph, node) else _IN_FP32 if stage.settings.no_tf32 else _IN_TF32
            yield max(moving, operations(graph, node, OPT) / rate)
        else:
            yield _FUSED * moving
    if not toolchain.types_strongly(stage.settings):
        yield from _seconds_of_weak_typing(graph)


def _seconds_of_weak_typing(graph: Graph) -> Iterator[float]:
    """A border beside a product gets a kernel of its own. Any other is fused, as all are under strong typing."""
    products = list(filter(is_product, all_nodes(graph.nodes)))
    at_products = {name for node in products for name in (*node.input, *node.output)}
    yield len(products) * _KERNEL_SECONDS
    for node in all_nodes(graph.nodes):
        if _is_border(graph, node):
            moving = 6 * elements(graph, node.output[0], OPT) / _BYTES_PER_SECOND
            is_fused = at_products.isdisjoint([*node.input, *node.output])
            yield _FUSED * moving if is_fused else _KERNEL_SECONDS / 2 + moving


def _computing(graph: Graph) -> Iterator[NodeProto]:
    return (node for node in all_nodes(graph.nodes) if not is_op(node, "Cast") and operations(graph, node, OPT))


def _is_half(graph: Graph, node: NodeProto) -> bool:
    return any(name and graph.facts[name].elem_type in HALVES for name in node.input)


def _is_border(graph: Graph, node: NodeProto) -> bool:
    types = {graph.facts[name].elem_type for name in (*node.input, *node.output)} if is_op(node, "Cast") else set()
    return len(types & SUFFIXES.keys()) == 2 and not graph.facts[node.output[0]].has_value
