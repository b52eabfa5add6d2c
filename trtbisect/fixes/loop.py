"""Build, find the fault, cure it everywhere, and go on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trtbisect.diagnosis.attribution import attribute
from trtbisect.findings import FixStep, Obstacle, Repaired
from trtbisect.fixes.comparisons import Comparisons
from trtbisect.fixes.cures import Cures
from trtbisect.fixes.fault import FailedBuild, Fault, by_reduction, named_by_parser
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.obstacles import obstacle
from trtbisect.fixes.staging import Staging
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.report.labels import named_nodes
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Target

_MOST_GENERATIONS = 5
"""How often the nodes that a rewrite has made may be rewritten again."""
_MOST_UNWANTED_STAGES = 12
_NAMES_IN_A_STEP = 3


@dataclass(frozen=True)
class _Taken:
    """A step, with all that it takes to go back on it."""

    fix: Fix
    fault: Fault
    outside: frozenset[str]
    steps: list[FixStep]
    remaining: list[Obstacle]
    generations: Mapping[str, int]

    def is_to_blame_for(self, fault: Fault, has_no_cure: bool) -> frozenset[str]:
        """The places at which it left the same fault, or one without a cure in a kind of node that it brought in."""
        fix, culprits, before = self.fix, fault.failing.culprits, self.fault.failing
        made = [key for key in culprits if key in fix.made]
        if Target(self.fault.failure, self.fault.built.graph.names).matches(fault.failure, fault.built.graph.names):
            if not fix.result and not set(before.culprits).isdisjoint(culprits):
                return fix.nodes or frozenset([""])
            return frozenset([*(fix.made[key] for key in made), *fix.nodes.intersection(culprits)])
        if not (has_no_cure and fix.result):
            return frozenset()
        kept = {node.SerializeToString() for node in all_nodes(fix.result.graph.nodes)}
        replaced = {
            node.op_type for node in all_nodes(before.whole.graph.nodes) if node.SerializeToString() not in kept
        }
        nodes = (node for node in all_nodes(fault.failing.whole.graph.nodes) if node.op_type not in replaced)
        brought = {node_key(node) for node in nodes} & fault.failing.everywhere & fix.made.keys()
        return frozenset(fix.made[key] for key in brought)


@dataclass
class Repair:
    """Keeps `result` up to date, so that it tells how far things got whenever this is stopped."""

    case: Candidate
    staging: Staging
    comparisons: Comparisons
    result: Repaired
    approximate: bool = False
    split: bool = False
    bugs: list[Fault] = field(default_factory=list)
    """Of TensorRT, one of each."""

    def __post_init__(self) -> None:
        self._isolation, self._trials = self.staging.isolation, self.staging.isolation.trials
        self._taken: list[_Taken] = []
        self._in_vain: set[tuple[str, str]] = set()
        self._generations: Mapping[str, int] = {}
        self.failed: FailedBuild | None = None
        """The build that is being looked into."""

    def run(self) -> bool:
        """Whether everything that is left to TensorRT builds."""
        while build := self.staging.first_failure(self.case):
            self.failed, self.result.first_failure = build, self.result.first_failure or build.failure
            goes_on = self._deal_with(build)
            self.failed = None
            if not goes_on or (not self.split and len(self.staging.pieces(self.case)) > _MOST_UNWANTED_STAGES):
                return False
        return True

    def _deal_with(self, build: FailedBuild) -> bool:
        fault = named_by_parser(build, self._isolation)
        if fault and not self._is_a_bug(fault):  # A bug needs its repro.
            if self._cure(cures := Cures(fault, self._is_open)):
                return True
            # Only a node that fails by itself is given up on at the parser's word.
            if len(fault.failing.culprits) == 1 and fault.failing.places.fail_alone(fault.failing.culprits):
                return self._go_back(fault, has_no_cure=True) or self._set_aside(cures)
        fault = by_reduction(build, self._isolation)
        self._note_bug(fault)
        cures = Cures(fault, self._is_open)
        return self._cure(cures) or self._go_back(fault, has_no_cure=True) or self._set_aside(cures)

    def _cure(self, cures: Cures) -> bool:
        if self._go_back(cures.fault, has_no_cure=False):
            return True
        with self._trials.meter.during("cures"):
            return self._take_first(cures, cures.exact()) or (
                self.approximate and self._take_first(cures, cures.approximate())
            )

    def _take_first(self, cures: Cures, fixes: Iterable[Fix]) -> bool:
        fault = cures.fault
        for fix in fixes:
            after = fix.of_whole(self.case)
            if after is None or after == self.case:
                continue
            if fault.failure.stage != "parse":
                self.staging.start_building(after)
            if step := self._checked(fix, after, cures):
                self._take(fix, fault, after, step)
                return True
        return False

    def _checked(self, fix: Fix, after: Candidate, cures: Cures) -> FixStep | None:
        graph, failing = self.case.graph, cures.fault.failing
        description, deviation = fix.describe(graph, _NAMES_IN_A_STEP), None
        if (fix.result and after.graph.model != graph.model) or not fix.exact:
            with self._trials.meter.during("comparing"):
                agreement = self.comparisons.between(self.case, after, to_the_end=not fix.exact)
            deviation = agreement.deviation
            if (fix.exact and agreement.same is False) or deviation == math.inf:
                cures.declined.append(f"Turned down, as it changes the results: {description}")
                return None
            if agreement.same is None:
                description += " The results could not be compared, as nothing here runs these nodes repeatably."
        nodes = named_nodes(graph, fix.nodes or failing.culprits)
        return FixStep(description, cures.fault.failure.cause, nodes, fix.exact, deviation)

    def _take(self, fix: Fix, fault: Fault, after: Candidate, step: FixStep) -> None:
        result, older = self.result, self._generations
        self._taken.append(_Taken(fix, fault, self.staging.outside, result.steps, result.remaining, older))
        self._generations = {**older, **{key: older.get(source, 0) + 1 for key, source in fix.made.items()}}
        self.case, result.steps = after, [*result.steps, step]
        self._trials.meter.announce(f"Step {len(result.steps)}: {step.description}")

    def _is_open(self, action: str, key: str) -> bool:
        return (action, key) not in self._in_vain and self._generations.get(key, 0) < _MOST_GENERATIONS

    def _go_back(self, fault: Fault, has_no_cure: bool) -> bool:
        """Undoes the step that this fault shows to be in vain, and those after it."""
        for number, taken in reversed(list(enumerate(self._taken))):
            places = {(taken.fix.action, key) for key in taken.is_to_blame_for(fault, has_no_cure)}
            if places - self._in_vain:
                self._in_vain |= places
                self.case, self._generations = taken.fault.failing.whole, taken.generations
                self.result.steps, self.result.remaining = taken.steps, taken.remaining
                self.staging.outside = taken.outside
                del self._taken[number:]
                self._trials.meter.announce(f"Step {len(taken.steps) + 1} did not help, and is taken back.")
                return True
        return False

    def _set_aside(self, cures: Cures) -> bool:
        """Goes on without the nodes at fault, which shows what else there is. False if there is no way to."""
        failing = cures.fault.failing
        with self._trials.meter.during("cures"):
            found = obstacle(cures, None if self.approximate else self.comparisons, self._bug_number(cures.fault))
        self.result.remaining = [*self.result.remaining, found]
        self._trials.meter.announce(f"No cure for {found.inventory}.")
        keys = failing.everywhere - self.staging.outside
        self.staging.outside |= keys
        return bool(keys)

    def _is_a_bug(self, fault: Fault) -> bool:
        return attribute(fault.failure, fault.built, fault.smallest, self._trials.toolchain).at_fault == "tensorrt"

    def _note_bug(self, fault: Fault) -> None:
        if self._is_a_bug(fault) and fault.repro and fault.repro.confirmed and not self._bug_number(fault):
            self.bugs.append(fault)

    def _bug_number(self, fault: Fault) -> int | None:
        known = (Target(bug.failure, bug.built.graph.names) for bug in self.bugs)
        return next((n for n, bug in enumerate(known, 1) if bug.matches(fault.failure, fault.built.graph.names)), None)
