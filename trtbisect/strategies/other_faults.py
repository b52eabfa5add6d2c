"""Takes a known fault out of a model, to see what fails next."""

from __future__ import annotations

from trtbisect.bisect.candidate import Candidate
from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.locality import Locality
from trtbisect.graph.protos import all_nodes, node_key


def culprits(graph: Graph, repro: Graph) -> list[int]:
    """The nodes of the main graph that the repro's nodes are, or lie inside."""
    keys = {node_key(node) for node in all_nodes(repro.nodes)}
    found = [i for i, node in enumerate(graph.nodes) if any(node_key(inner) in keys for inner in all_nodes([node]))]
    # Nodes from a local function were renamed when it was inlined.
    functions = {(function.domain, function.name) for function in graph.model.functions}
    return found or [index for index, node in enumerate(graph.nodes) if (node.domain, node.op_type) in functions]


def with_repetitions(graph: Graph, nodes: list[int]) -> list[int]:
    """The nodes, and those that play the same part in other blocks."""
    contexts = Locality(graph).contexts
    wanted = {contexts[index] for index in nodes if index in contexts}
    return sorted({*nodes, *(index for index, context in contexts.items() if context in wanted)})


def without_fault(model: Candidate, repro: Candidate, *, repetitions: bool) -> Candidate | None:
    graph = model.graph
    nodes = culprits(graph, repro.graph)
    removed = set(with_repetitions(graph, nodes) if repetitions else nodes)
    locality = Locality(graph)
    kept = locality.supported([index for index in locality.data_nodes if index not in removed]) - removed
    rest = cut(graph, kept, idle=False) if removed else None
    return model.with_graph(rest) if rest else None
