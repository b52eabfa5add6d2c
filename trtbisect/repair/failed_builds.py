"""Getting past a build that failed: by a cure, by an engine for each branch, or without the nodes at fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from trtbisect.accuracy.judge import Judge
from trtbisect.diagnosis.attribution import may_need_a_gpu
from trtbisect.graph.layers import has_layers
from trtbisect.repair.branching import Branching, helpful_branching
from trtbisect.repair.bugs import Bugs
from trtbisect.repair.course import Course
from trtbisect.repair.fault import FailedBuild, Fault, by_reduction, named_by_error, unplaced
from trtbisect.repair.obstacles import obstacle

_MOST_NODES_TO_REDUCE_FIRST = 200


class FailedBuilds:
    """Its methods return whether the repair goes on."""

    def __init__(self, course: Course, split: bool) -> None:
        self._course, self._split = course, split
        self._isolation, self._trials = course.staging.isolation, course.staging.isolation.trials
        self.bugs = Bugs(self._isolation)
        self.current: FailedBuild | None = None
        """The one that is being looked into."""
        self.branching: Branching | None = None
        """What gets past its failure."""

    def gets_past(self, build: FailedBuild, judge: Judge, last_cure: Callable[[], bool] | None = None) -> bool:
        """`last_cure` is given for wrong results, and works on the full model."""
        course, self.current = self._course, build
        self._trials.meter.announce_failure("The model fails", build.failure.cause)
        may_branch = not (course.position.layout.branches or build.engine_check)
        self.branching = helpful_branching(build, course.staging, course.comparisons.given) if may_branch else None
        if self.branching and not self._split:
            self._trials.meter.announce(f"{self.branching.offer} Now looking for a cure that keeps one engine.")
        with self._trials.checking(build.engine_check):
            goes_on = (self._split and self._branches()) or self._without_reducing(build, judge)
            if goes_on is None:
                is_large = build.stage.graph.node_count > _MOST_NODES_TO_REDUCE_FIRST
                goes_on = (is_large and self._branches()) or self._by_reducing(build, judge, last_cure)
        self.current = self.branching = None
        return goes_on

    def goes_on_without(self, fault: Fault, judge: Judge) -> bool:
        """Without the nodes at fault, which shows what else there is."""
        course = self._course
        if course.goes_back(fault, has_no_cure=True) or self._branches():
            return True
        with self._trials.meter.during("cures"):
            found = obstacle(fault, None if course.approximate else judge, self.bugs.number_of(fault))
        self._trials.meter.announce(f"No cure for {found.inventory}.")
        layout = course.position.layout
        keys = fault.failing.everywhere - layout.outside
        course.move(
            remaining=[*course.position.remaining, found], layout=replace(layout, outside=layout.outside | keys)
        )
        can_be_cut = bool(keys) and not has_layers(course.case.graph.model)
        # What follows an error that only this machine has would be as doubtful.
        return can_be_cut and (self._split or not may_need_a_gpu(fault.failure, self._trials.toolchain))

    def _branches(self) -> bool:
        """Without --split it still goes on that way, which shows whether all else builds."""
        if not (branching := self.branching):
            return False
        course = self._course
        course.move(layout=replace(course.position.layout, branches=branching.branches))
        if self._split:
            course.add_step(branching.step)
        else:
            course.move(remaining=[*course.position.remaining, branching.obstacle])
        return True

    def _without_reducing(self, build: FailedBuild, judge: Judge) -> bool | None:
        """The cures are first tried on the node that the error names. None if that settles nothing."""
        if not (fault := named_by_error(build, self._isolation)):
            is_cured = build.failure.stage == "build" and self._course.takes_a_step(unplaced(build, self._isolation))
            return True if is_cured else None
        if self._cures(fault):
            return True
        # Only a node that fails by itself is given up on at the parser's word.
        culprits, is_final = fault.failing.culprits, build.failure.stage == "parse" and not self.bugs.is_one(fault)
        if is_final and len(culprits) == 1 and fault.failing.places.fail_alone(culprits):
            return self.goes_on_without(fault, judge)
        return None

    def _by_reducing(self, build: FailedBuild, judge: Judge, last_cure: Callable[[], bool] | None) -> bool:
        fault = by_reduction(build, self._isolation)
        if is_placed := not last_cure or bool(fault.repro and fault.repro.confirmed):
            self.bugs.note(fault)
            if self._cures(fault) or self._course.goes_back(fault, has_no_cure=True):
                return True
        if last_cure and last_cure():
            return True
        return is_placed and not (last_cure and self._course.approximate) and self.goes_on_without(fault, judge)

    def _cures(self, fault: Fault) -> bool:
        if self._course.goes_back(fault, has_no_cure=False):
            return True
        if is_cured := self._course.takes_a_step(fault):
            self.bugs.note(fault)
        return is_cured
