"""One row of the list of cures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from trtbisect.fixes.fault import Fault
from trtbisect.fixes.fix import Fix
from trtbisect.rewrites.tools.rewrite import Rewrite


@dataclass(frozen=True)
class Cure:
    id: str
    propose: Callable[[Fault], Iterable[Fix]]
    """Its fixes for a fault, the least invasive first. They have not been tried."""
    exact: bool = True
    """False if it changes the results by more than rounding, which needs --approximate."""
    mends: bool = False
    """It can make an invalid model valid."""
    needs_repro: bool = False
    """It takes many builds, so it waits until the fault has been reduced."""
    needs_nodes: bool = True
    """False if it can be tried on the full model before any node is blamed."""
    rewrite: Rewrite | None = None

    def fixes(self, fault: Fault) -> Iterator[Fix]:
        for fix in self.propose(fault):
            if fix.is_for_whole or any(fault.is_open(self.id, key) for key in fix.nodes or [""]):
                yield replace(fix, cure=self.id, exact=self.exact)
