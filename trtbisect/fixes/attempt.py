"""Trying a fix: on the failing nodes, and on the results. `fix` and the workarounds accept the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

from trtbisect.diagnosis.probe import Probed
from trtbisect.fixes.fault import Fault, blamed_keys
from trtbisect.fixes.fix import Fix
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.results.measure import Comparison
from trtbisect.results.step_cache import StepComparisons
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Verdict


@dataclass(frozen=True)
class TriedFix:
    """A fix on the failing nodes at their real size."""

    part: Candidate | None
    """None if the fix does not apply to them."""
    probed: Probed
    gets_past: bool
    """They build, or a rewrite has left only another fault, which may have a cure of its own."""


def attempt(fault: Fault, fix: Fix) -> TriedFix:
    failing = fault.failing
    part = failing.fixed_part(fix)
    probed = failing.prober.probe_one(part)
    if part is None or not fix.is_for_whole or probed.failure is None:
        return TriedFix(part, probed, probed.builds)
    if probed.verdict is not Verdict.FAILS:
        # Other shapes that lead to another complaint about shapes are no better.
        is_better = bool(fix.nodes) or probed.failure.kind != "shape"
        return TriedFix(part, probed, probed.verdict is Verdict.FAILS_DIFFERENTLY and is_better)
    blamed = blamed_keys(failing.prober.trials.lowered(part).graph, probed.failure)
    untouched = {node_key(node) for node in all_nodes(failing.whole.graph.nodes)}.difference(failing.culprits, fix.made)
    return TriedFix(part, probed, bool(blamed) and blamed[-1] in untouched)


def compared(fix: Fix, before: Candidate, after: Candidate, comparisons: StepComparisons) -> Comparison | None:
    """None for a fix that puts no new nodes in the place of old ones."""
    if not fix.is_for_whole or after.graph.model == before.graph.model:
        return None
    return comparisons.between(before, after, to_the_end=not fix.exact)


def is_acceptable(fix: Fix, comparison: Comparison | None) -> bool:
    """One that could not be compared is, and says so. An approximate one may differ, but must give numbers."""
    if comparison is None:
        return True
    return comparison.passed is not False if fix.exact else comparison.deviation != math.inf
