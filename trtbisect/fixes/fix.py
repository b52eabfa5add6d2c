"""A way around a failure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.report.labels import node_label
from trtbisect.text import listed
from trtbisect.trials.candidate import Candidate

_MOST_NAMES = 6


@dataclass(frozen=True)
class Fix:
    """Maps a candidate to a candidate, so one can follow another."""

    action: str
    """A sentence, with {nodes} where the nodes belong."""
    edit: Callable[[Candidate, frozenset[str]], Candidate | None]
    nodes: frozenset[str] = frozenset()
    """The keys of those that it applies to."""
    exact: bool = True
    """False if it is known to change the results."""
    result: Candidate | None = None
    """Only for a rewrite, which claims to compute the same with other nodes: the full model after it."""
    made: Mapping[str, str] = field(default_factory=dict)
    """For the key of each node that a rewrite adds, the key of the node that it was made for."""
    remarks: tuple[str, ...] = ()

    @staticmethod
    def giving(action: str, result: Candidate) -> Fix:
        """One that is only for the full model."""
        return Fix(action, lambda *_: None, result=result)

    def apply(self, case: Candidate) -> Candidate | None:
        return self.edit(case, self.nodes)

    def of_whole(self, whole: Candidate) -> Candidate | None:
        return self.result or self.apply(whole)

    def describe(self, graph: Graph, most_names: int = _MOST_NAMES) -> str:
        names = [node_label(node) for node in all_nodes(graph.nodes) if node_key(node) in self.nodes]
        return " ".join([self.action.replace("{nodes}", listed(names, most_names)), *self.remarks])
