"""Starts from the nodes that the log points at. Blame only orders the search: it is often absent or wrong."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto

from trtbisect.bisect.reduction import Reduction
from trtbisect.failure.blame import Blame, NodeNames, blamed_nodes
from trtbisect.failure.model import Failure
from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.locality import Locality
from trtbisect.graph.protos import all_names, bodies

_MOST_SUSPECTS = 4


def node_names(graph: GraphProto) -> list[NodeNames]:
    return [
        NodeNames(
            node.name,
            node.op_type,
            tuple(node.input),
            tuple(node.output),
            tuple(name for body in bodies(node) for name in sorted(all_names(body))),
        )
        for node in graph.node
    ]


def blame_in(graph: Graph, failure: Failure | None) -> Blame:
    # A mismatch names the output at which it was seen, not where it began.
    if failure is None or failure.kind == "mismatch":
        return Blame((), (), ())
    return blamed_nodes(failure, node_names(graph.model.graph))


def keep_suspected(reduction: Reduction) -> None:
    """Each node whose result is likely to overflow: alone, and then with the nodes that read it."""
    graph = reduction.graph
    if reduction.failure and reduction.failure.kind != "mismatch":
        return
    names = [name for name in reduction.lab.builder.suspect_tensors() if name in graph.producer][:_MOST_SUSPECTS]
    groups = ([graph.producer[name], *readers] for name in names for readers in ((), graph.consumers.get(name, ())))
    reduction.first(cut(graph, Locality(graph).supported(group), idle=False) for group in groups)


def keep_named(reduction: Reduction) -> None:
    """The nodes that the error names, alone and then with four times as many around them."""
    graph = reduction.graph
    if named := blame_in(graph, reduction.failure).named:
        reduction.first(grown(graph, named))


def grown(graph: Graph, seeds: tuple[int, ...]) -> Iterator[Graph | None]:
    yield cut(graph, seeds[:1], idle=False)
    yield cut(graph, seeds, idle=False)
    locality, size = Locality(graph), len(seeds)
    while size <= max(len(seeds), len(graph.nodes) // 8):
        nodes = locality.around(seeds, size)
        yield from (cut(graph, locality.supported(nodes, fold), idle=False) for fold in (True, False))
        size *= 4
