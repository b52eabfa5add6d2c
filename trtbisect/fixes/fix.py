"""A way around a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trtbisect.trials.candidate import Candidate


@dataclass(frozen=True)
class Fix:
    """Maps a candidate to a candidate, so it serves the failing part and the full model, and can follow another."""

    action: str
    """A sentence, with {nodes} where the nodes belong."""
    edit: Callable[[Candidate, frozenset[str]], Candidate | None]
    nodes: frozenset[str] = frozenset()
    """The keys of those that it applies to."""
    rewrites: bool = False
    """It claims to compute the same results with other nodes."""

    def apply(self, case: Candidate) -> Candidate | None:
        return self.edit(case, self.nodes)
