"""The failing part of the user's model at its real size, where a workaround can be tried cheaply."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from trtbisect.fixes.probe import Prober
from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.locality import Locality
from trtbisect.graph.protos import is_op
from trtbisect.isolate.other_faults import culprits, with_repetitions
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Verdict


@dataclass(frozen=True)
class FailingPart:
    """Both models are as the user gave them, not lowered."""

    whole: Candidate
    part: Candidate
    """Fails as `whole` does. It is `whole` when nothing smaller was found."""
    culprits: list[str]
    """The keys of the repro's nodes."""

    def widened(self) -> Candidate:
        """The part with more of its surroundings."""
        graph = self.whole.graph
        keys = set(self.part.graph.keys)
        wider = _surroundings(Locality(graph), [index for index, key in enumerate(graph.keys) if key in keys], 32)
        return self.whole.with_graph(wider) if wider else self.whole

    def everywhere(self, keys: frozenset[str]) -> frozenset[str]:
        """These nodes, and those that play the same part in other blocks."""
        graph = self.whole.graph
        nodes = [index for index, key in enumerate(graph.keys) if key in keys]
        return keys | {graph.keys[index] for index in with_repetitions(graph, nodes)}


def find_failing_part(prober: Prober, source: Candidate, built: Graph, repro: Graph) -> FailingPart:
    """The repro itself will not do: its sizes are shrunk and its nodes bypassed."""
    graph, locality = source.graph, Locality(source.graph)
    names = [_source_name(built, graph, built.keys[index]) for index in culprits(built, repro)]
    nodes = list(dict.fromkeys(graph.producer[name] for name in names if name in graph.producer))
    keys = [graph.keys[index] for index in nodes]
    for extra, fold in product((2, 8, 32), (True, False)) if nodes else ():
        part = _surroundings(locality, nodes, extra, fold)
        if part and len(part.nodes) < len(graph.nodes):
            case = source.with_graph(part)
            if prober.probe_one(case).verdict is Verdict.FAILS:
                return FailingPart(source, case, keys)
    return FailingPart(source, source, keys)


def _surroundings(locality: Locality, nodes: list[int], extra: int, fold: bool = False) -> Graph | None:
    return cut(locality.graph, locality.supported(locality.around(nodes, len(nodes) + extra), fold), idle=False)


def _source_name(built: Graph, source: Graph, name: str) -> str:
    """The precision rewrite renames a graph output, so that a Cast back to fp32 can take its name."""
    if name in source.producer:
        return name
    casts = (built.keys[index] for index in built.consumers.get(name, ()) if is_op(built.nodes[index], "Cast"))
    return next((key for key in casts if key in source.outputs), name)
