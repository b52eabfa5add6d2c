"""Find a fault, cure it everywhere, and go on until the model builds and its results are right."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from trtbisect.accuracy.judge import Judge, rounds
from trtbisect.accuracy.precision.doubt import Doubt
from trtbisect.accuracy.quantization.plan import Int8Plan
from trtbisect.diagnosis.model_check import ModelCheck
from trtbisect.logs.model import Failure
from trtbisect.repair.attempts import step_of
from trtbisect.repair.chain_check import misfits
from trtbisect.repair.course import Course
from trtbisect.repair.failed_builds import FailedBuilds
from trtbisect.repair.fault import (
    Evidence,
    FailedBuild,
    known_fault,
    of_quantization,
    of_results,
)
from trtbisect.repair.fix import Fix
from trtbisect.repair.history import Position
from trtbisect.repair.misread import first_misread
from trtbisect.repair.obstacles import invalid_model
from trtbisect.repair.staging import Piece
from trtbisect.repair.time_to_beat import TimeToBeat
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.mismatch import Comparison, Mismatch

_MOST_UNWANTED_STAGES = 12


class State(enum.Enum):
    """Each step leads back to the first of these."""

    PARSING = enum.auto()
    ROUNDING = enum.auto()
    BUILDING = enum.auto()
    COMPARING = enum.auto()
    BUILT = enum.auto()
    """All that is left to TensorRT builds, and no cure is left for its results."""
    STUCK = enum.auto()


class _Beaten(Exception):
    """An engine rounds too much, and with more nodes in fp32 it would be slower than the best so far."""


@dataclass(frozen=True)
class BuiltPosition:
    """A position whose stages were built."""

    position: Position
    pieces: list[Piece]
    builds: bool
    """All that is left to TensorRT does."""
    is_deliverable: bool
    """The user accepts what is left to onnxruntime."""
    on_engine: Comparison | None
    why_not_run: str
    milliseconds: float | None
    engine_bytes: int | None


class Repair:
    def __init__(self, course: Course, notes: list[str], split: bool = False) -> None:
        self.course, self.staging, self.split = course, course.staging, split
        self.failures = FailedBuilds(course, split)
        self.first_failure: Failure | None = None
        self._notes, self._trials = notes, course.staging.isolation.trials
        self._rounding_is_settled_for: Candidate | None = None
        self._wrong_engines: list[BuiltPosition] = []

    @property
    def position(self) -> Position:
        return self.course.position

    @property
    def case(self) -> Candidate:
        return self.course.case

    def mend(self) -> ModelCheck | None:
        """Makes the model run at all. None if it is invalid, and nothing mends it."""
        runtime = self._trials.runtime

        def mends(fix: Fix) -> bool:
            after = fix.apply(self.case)
            return bool(after and (after.graph.faults < self.case.graph.faults or runtime.runs(after.graph)))

        while flaw := (check := ModelCheck(runtime, self.case.graph, self.course.comparisons.given)).flaw:
            fault = known_fault(self._trials, self.case, flaw.failure, flaw.keys, Evidence.INVALID, mends)
            if not self.course.takes_a_step(fault):
                if not flaw.is_certain:
                    break
                self.first_failure = flaw.failure
                self.course.move(remaining=[invalid_model(flaw, fault)])
                return None
        return check

    def requantize(self, start: Position, plan: Int8Plan, evidence: Evidence) -> bool:
        """Goes on from there with less quantization. It comes before the cures that rewrite the pairs."""
        self.course.start_from(start)
        return self.course.takes_a_step(of_quantization(self._trials, start.case, plan, evidence))

    def parse(self, judge: Judge) -> bool:
        """Whether the parser reads all that is left to it, and rightly."""
        self._judge = judge
        while (state := self._parse()) is State.PARSING:
            pass
        return state is not State.STUCK

    def run_from(self, position: Position, is_rounding_settled: bool, to_beat: TimeToBeat) -> list[BuiltPosition]:
        """The engines that were wrong on the way, and last the one that it ends with."""
        if position is self.position:
            self.course.go_to(position)
        else:
            self.course.start_from(position)
        self._rounding_is_settled_for = position.case if is_rounding_settled else None
        self._wrong_engines, self._to_beat = [], to_beat
        try:
            builds = self._run() and self._stages_fit()
        except _Beaten:
            return self._wrong_engines
        return [*self._wrong_engines, self._result(self.position, builds, self.course.on_engine)]

    def _run(self) -> bool:
        state = State.PARSING
        work = {
            State.PARSING: self._parse,
            State.ROUNDING: self._settle_rounding,
            State.BUILDING: self._build,
            State.COMPARING: self._compare,
        }
        while state in work:
            state = work[state]()
        return state is State.BUILT

    def _stages_fit(self) -> bool:
        """Stages that misjudge a size are made anew."""
        while (layout := self.position.layout).outside:
            pieces, found = self.staging.pieces(self.case), set[str]()
            if layout.merges and not any(piece.in_tensorrt for piece in pieces):
                self._notes.append("No split helps: every node would be left to onnxruntime.")
                return False
            if layout.merges:
                with self._trials.meter.during("comparing"):
                    found = misfits(self._judge.runtime, self.case.graph, pieces, self.course.comparisons.given)
                if not found:
                    break
            self.course.move(layout=replace(layout, merges=True, unbounded=layout.unbounded | found))
            if not self._run():
                return False
        return True

    def _result(self, position: Position, builds: bool, on_engine: Comparison | None) -> BuiltPosition:
        staging, pieces = self.staging, self.staging.pieces(position.case)
        sizes = [staging.builds.engine_bytes.get(it.final.case.digest) for it in pieces if it.in_tensorrt and builds]
        return BuiltPosition(
            position,
            pieces,
            builds,
            builds and (self.split or not position.remaining),
            on_engine,
            staging.builds.why_not_run,
            staging.chain.milliseconds if staging.chain and on_engine else None,
            sum(filter(None, sizes)) or None,
        )

    def _parse(self) -> State:
        if not self._has_few_stages():
            return State.STUCK
        # Before the parser's errors, since a node that is misread can make a later one fail.
        if misread := first_misread(self.case, self.staging):
            self.first_failure = self.first_failure or misread.failure
            if self.course.takes_a_step(misread):
                return State.PARSING
        failed = self.staging.first_unparsed(self.case)
        # An operator that TensorRT lacks can be what stands in the way of the cure.
        if misread and not (failed and failed.failure.kind == "unsupported"):
            return State.PARSING if self.failures.goes_on_without(misread, self._judge) else State.STUCK
        return self._deal_with(failed) if failed else State.ROUNDING

    def _settle_rounding(self) -> State:
        """On the CPU, so that one build may be all that it takes."""
        is_delivered = self.split or not self.position.layout.is_split
        if self.case == self._rounding_is_settled_for or not (is_delivered and rounds(self.staging.stages(self.case))):
            return State.BUILDING
        doubt = self._doubt(None)
        self.course.takes_a_step(of_results(self._trials, doubt))
        # The search has tried its own nodes, but not together with the author's.
        is_untried = doubt.plan and doubt.plan.sentence and "author" in doubt.plan.reasons.values()
        self._rounding_is_settled_for = doubt.case if is_untried else self.case
        return State.ROUNDING

    def _build(self) -> State:
        failed = self.staging.first_unbuilt(self.case, self._judge)
        return self._deal_with(failed) if failed else State.COMPARING

    def _compare(self) -> State:
        """What is wrong on the CPU too is not TensorRT's fault, and the search has already found no cure for it."""
        with self._trials.meter.during("comparing"):
            self.course.on_engine, chain = self._engine_comparison(self.position), self.staging.chain
            mismatch = self.course.on_engine and self.course.on_engine.mismatch
            if not (chain and mismatch) or (doubt := self._doubt(mismatch)).on_cpu.mismatch:
                return State.BUILT
        if self._cures_the_results(doubt, Evidence.WRONG_RESULTS):
            return State.PARSING
        last_cure = partial(self._cures_the_results, doubt, Evidence.UNCURED_RESULTS)
        if failed := self.staging.wrong_stage(self.case, chain, mismatch):
            state = self._deal_with(failed, last_cure)
        else:
            state = State.PARSING if last_cure() else State.STUCK
        return State.BUILT if state is State.STUCK and self.course.on_engine else state

    def _engine_comparison(self, position: Position) -> Comparison | None:
        comparison = self.staging.engine_comparison()
        if comparison and comparison.mismatch:
            self._wrong_engines.append(result := self._result(position, True, comparison))
            is_slow = (result.milliseconds or 0) >= self._to_beat.limit
            if is_slow and self._doubt(comparison.mismatch).may_be_rounding:
                raise _Beaten
        return comparison

    def _doubt(self, mismatch: Mismatch | None) -> Doubt:
        return Doubt(self.case, self._judge, self.staging.stages, self._trials, mismatch)

    def _cures_the_results(self, doubt: Doubt, evidence: Evidence) -> bool:
        """Only the engines of the full model can tell."""

        def gives_right_engines(fix: Fix) -> bool:
            if (after := fix.apply(self.case)) is None:
                return False
            if doubt.may_be_rounding and self._to_beat.is_out_of_reach_for(self.staging.stages(after)):
                raise _Beaten
            if self.staging.first_unbuilt(after, self._judge):
                return False
            tried = replace(self.position, case=after, steps=[*self.position.steps, step_of(fault, fix, after)])
            is_a_candidate = evidence is Evidence.WRONG_RESULTS
            comparison = self._engine_comparison(tried) if is_a_candidate else self.staging.engine_comparison()
            return bool(comparison and comparison.passed)

        fault = replace(of_results(self._trials, doubt, gives_right_engines), evidence=evidence)
        if is_cured := self.course.takes_a_step(fault):
            self._rounding_is_settled_for = self.case
        return is_cured

    def _has_few_stages(self) -> bool:
        """Any number will do, if the user has asked for a split."""
        if self.split or len(self.staging.pieces(self.case)) > _MOST_UNWANTED_STAGES:
            self.course.move(layout=replace(self.position.layout, merges=True))
        return self.split or len(self.staging.pieces(self.case)) <= _MOST_UNWANTED_STAGES

    def _deal_with(self, build: FailedBuild, last_cure: Callable[[], bool] | None = None) -> State:
        self.first_failure = self.first_failure or build.failure
        return State.PARSING if self.failures.gets_past(build, self._judge, last_cure) else State.STUCK
