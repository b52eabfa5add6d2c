"""A node that the parser misreads, as a fault to cure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from trtbisect.diagnosis.parsed_shapes import first_misparsed
from trtbisect.failure.model import Failure
from trtbisect.fixes.cures import CURES
from trtbisect.fixes.fault import Fault, known_fault
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.staging import Staging
from trtbisect.graph.precision import lowered_keys
from trtbisect.graph.protos import all_nodes, called_functions, node_key
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.misreads import Misread, known_misreads
from trtbisect.trials.scheduler import Trials

FOR_MISREADS = [cure for cure in CURES if cure.exact and cure.needs_nodes and not cure.needs_repro]
_MOST_STEPS = 20


def first_misread(whole: Candidate, staging: Staging) -> Fault | None:
    trials = staging.isolation.trials
    found = next(_misreads(whole, staging), None)
    return as_fault(found, whole, trials) if found else None


def as_fault(misread: Misread, whole: Candidate, trials: Trials) -> Fault:
    """For a node in a local function, the calls are at fault."""
    graph = whole.graph
    present = {node_key(node) for node in all_nodes(graph.nodes)}
    calls = [node_key(node) for node in all_nodes(graph.nodes) if called_functions(graph.model, [node])]
    keys = misread.keys if present.issuperset(misread.keys) else calls
    return known_fault(trials, whole, Failure("parse", "mismatch", misread.cause(trials.toolchain)), keys)


def without_known_misreads(case: Candidate, trials: Trials) -> tuple[Candidate, list[str]] | None:
    """With a sentence for each step. None if one has no cure."""
    sentences: list[str] = []
    while found := next(known_misreads(case, trials.toolchain), None):
        fault = as_fault(found, case, trials)
        left = partial(known_misreads, toolchain=trials.toolchain)
        fixes = (fix for cure in FOR_MISREADS for fix in cure.fixes(fault))
        fix = next((fix for fix in fixes if _removes(fault, fix, left)), None)
        if len(sentences) == _MOST_STEPS or not (fix and (after := fix.apply(case))):
            return None
        sentences.append(fix.describe(case.graph))
        case = after
    return case, sentences


def reads_rightly(fault: Fault, staging: Staging, fix: Fix) -> bool:
    return _removes(fault, fix, partial(_misreads, staging=staging))


def _removes(fault: Fault, fix: Fix, misreads: Callable[[Candidate], Iterable[Misread]]) -> bool:
    """Whether the nodes that the fix changes no longer have this misread. Their new nodes may have another."""
    if fix.only_prepares:
        return True
    if not (fix.is_for_whole and fix.nodes and (after := fix.apply(fault.failing.whole))):
        return False
    changed, toolchain = fix.nodes.union(fix.made), fault.failing.prober.trials.toolchain
    return not any(
        found.cause(toolchain) == fault.failure.cause and not changed.isdisjoint(found.keys)
        for found in misreads(after)
    )


def _misreads(whole: Candidate, staging: Staging) -> Iterator[Misread]:
    """Those that are known come first: the table has all their places, and needs no parser."""
    trials, pieces = staging.isolation.trials, staging.engines(whole)
    known = [found for piece in pieces for found in known_misreads(piece.case, trials.toolchain)]
    yield from known
    for piece in () if known else pieces:
        if found := first_misparsed(trials, piece.built):
            renamed = lowered_keys(piece.case.graph, piece.built.graph)
            if (key := renamed.get(found.keys[0], found.keys[0])) in piece.case.graph.producer:
                yield Misread(found.effect, [key])
