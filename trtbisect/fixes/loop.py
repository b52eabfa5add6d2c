"""Find a fault, cure it everywhere, and go on until the model builds and its results are right."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from trtbisect.diagnosis.attribution import may_need_a_gpu
from trtbisect.diagnosis.model_check import ModelCheck
from trtbisect.findings import FixStep, Obstacle, Repaired
from trtbisect.fixes.accuracy import AccuracyStep, accuracy_step
from trtbisect.fixes.attempt import attempt, compared, is_acceptable
from trtbisect.fixes.bugs import Bugs
from trtbisect.fixes.cure import Cure
from trtbisect.fixes.cures import CURES
from trtbisect.fixes.cures.quantization import int8_remarks, may_lose_int8
from trtbisect.fixes.fault import FailedBuild, Fault, by_reduction, known_fault, named_by_error, unplaced
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.history import StepHistory, Taken
from trtbisect.fixes.misread import FOR_MISREADS, first_misread, reads_rightly
from trtbisect.fixes.obstacles import invalid_model, obstacle
from trtbisect.fixes.staging import Staging
from trtbisect.fixes.wrong_engine import ROUNDING_AT_MOST, EngineVerdict, as_failed_build, engine_verdict, finer_cases
from trtbisect.report.labels import named_nodes
from trtbisect.results.judge import Judge
from trtbisect.results.step_cache import StepComparisons
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Verdict

_MOST_UNWANTED_STAGES = 12
_NAMES_IN_A_STEP = 3
_PAST_THE_FAULT = (Verdict.PASSES, Verdict.FAILS_DIFFERENTLY)


@dataclass
class Repair:
    """Keeps `result` up to date, so that it tells how far things got whenever this is stopped."""

    case: Candidate
    staging: Staging
    comparisons: StepComparisons
    result: Repaired
    approximate: bool = False
    split: bool = False
    accuracy_steps: list[AccuracyStep] = field(default_factory=list)
    """Also those that were taken back, or kept no node."""

    def __post_init__(self) -> None:
        self._isolation, self._trials = self.staging.isolation, self.staging.isolation.trials
        self._history, self.bugs = StepHistory(), Bugs(self._isolation)
        self._judged: Candidate | None = None
        self.failed: FailedBuild | None = None
        """The build that is being looked into."""
        self.verdict: EngineVerdict | None = None
        """On the engines of the case as it is, if they have run."""

    def mend(self) -> ModelCheck | None:
        """Makes the model run at all. None if it is invalid, and nothing mends it."""
        runtime = self._trials.runtime
        while flaw := (check := ModelCheck(runtime, self.case.graph, self.comparisons.given)).flaw:
            fault = known_fault(self._trials, self.case, flaw.failure, flaw.keys)

            def helps(fix: Fix) -> bool:
                after = fix.apply(self.case)
                return bool(after and (after.graph.faults < self.case.graph.faults or runtime.runs(after.graph)))

            if not self._take_first(fault, (cure for cure in CURES if cure.mends), helps):
                if not flaw.is_certain:
                    break
                self.result.first_failure = flaw.failure
                self.result.remaining = [invalid_model(flaw, fault)]
                return None
        return check

    def run(self, judge: Judge) -> bool:
        """Whether everything that is left to TensorRT builds."""
        while self._has_few_stages():
            # Before the parser's errors, since a node that is misread can make a later one fail.
            self.verdict, misread = None, first_misread(self.case, self.staging)
            if misread and self._cure_misread(misread := replace(misread, is_open=self._history.is_open)):
                continue
            build = self.staging.first_unparsed(self.case)
            # An operator that TensorRT lacks can be what stands in the way of the cure.
            if misread and not (build and build.failure.kind == "unsupported"):
                goes_on = self._go_back(misread, has_no_cure=True) or self._set_aside(misread, judge)
            elif build := build or self._first_unbuilt(judge) or self._first_wrong(judge):
                self.failed, self.result.first_failure = build, self.result.first_failure or build.failure
                with self._trials.checking(build.engine_check):
                    goes_on = self._deal_with(build, judge)
                self.failed = None
            else:
                return True
            if not goes_on:
                return self.verdict is not None
        return False

    def _has_few_stages(self) -> bool:
        """Any number will do, if the user has asked for a split."""
        staging = self.staging
        staging.merges |= self.split or len(staging.pieces(self.case)) > _MOST_UNWANTED_STAGES
        return self.split or len(staging.pieces(self.case)) <= _MOST_UNWANTED_STAGES

    def _first_unbuilt(self, judge: Judge) -> FailedBuild | None:
        """The precision is settled first, on the CPU, so that one build may be all that it takes."""
        while self.case != self._judged and (self.split or not self.staging.outside):
            self._keep_accurate(judge)
        return self.staging.first_unbuilt(self.case, judge)

    def _first_wrong(self, judge: Judge) -> FailedBuild | None:
        """The stage whose results TensorRT makes wrong. What is wrong on the CPU too is not its fault."""
        with self._trials.meter.during("comparing"):
            self.verdict = verdict = engine_verdict(self.staging)
            if not verdict or verdict.comparison.passed is not False:
                return None
            if judge.compare(self.staging.stages(self.case)).passed is False:
                return None
        if verdict.comparison.excess <= ROUNDING_AT_MOST and self._rounds_less(judge, verdict):
            return None
        return as_failed_build(self.staging, self.case, verdict)

    def _rounds_less(self, judge: Judge, wrong: EngineVerdict) -> bool:
        """Takes the first finer precision whose engine is right."""
        for finer in finer_cases(self.case, judge, self.staging, wrong.comparison):
            verdict = None if self.staging.first_unbuilt(finer.case, judge) else engine_verdict(self.staging)
            if verdict and verdict.comparison.passed:
                self.accuracy_steps += [finer.search] if finer.search else []
                for step in finer.steps:
                    self._take(finer.case, step)
                self.verdict, self._judged = verdict, finer.case
                return True
        return False

    def _keep_accurate(self, judge: Judge) -> None:
        with self._trials.meter.during("precision"):
            found = accuracy_step(self.case, judge, self.staging.stages, self._trials.toolchain)
        self._judged = self.case
        if found:
            self.accuracy_steps.append(found)
            self.case = found.after
        if found and found.step:
            self._take(found.after, found.step)
            # The search has tried its own nodes, but not together with the author's.
            self._judged = self._judged if "author" in found.reasons.values() else self.case

    def _cure_misread(self, fault: Fault) -> bool:
        self.result.first_failure = self.result.first_failure or fault.failure
        with self._trials.meter.during("cures"):
            return self._take_first(fault, FOR_MISREADS, partial(reads_rightly, fault, self.staging))

    def _deal_with(self, build: FailedBuild, judge: Judge) -> bool:
        """The cures are tried on the node that the error names, and only then is the failure reduced."""
        if fault := named_by_error(build, self._isolation):
            fault = replace(fault, is_open=self._history.is_open)
            if self._cure(fault):
                return True
            # Only a node that fails by itself is given up on at the parser's word.
            culprits, is_final = fault.failing.culprits, build.failure.stage == "parse" and not self.bugs.is_one(fault)
            if is_final and len(culprits) == 1 and fault.failing.places.fail_alone(culprits):
                return self._go_back(fault, has_no_cure=True) or self._set_aside(fault, judge)
        elif build.failure.stage == "build" and self._cure_by_flags(unplaced(build, self._isolation)):
            return True
        fault = replace(by_reduction(build, self._isolation), is_open=self._history.is_open)
        is_wrong = fault.failure.kind == "mismatch"
        if is_wrong and not (fault.repro and fault.repro.confirmed):
            return False
        self.bugs.note(fault)
        if self._cure(fault) or self._go_back(fault, has_no_cure=True):
            return True
        return not (is_wrong and self.approximate) and self._set_aside(fault, judge)

    def _cure_by_flags(self, fault: Fault) -> bool:
        fault = replace(fault, is_open=self._history.is_open)
        cures = (cure for cure in CURES if not cure.needs_nodes)
        with self._trials.meter.during("cures"):
            return self._take_first(
                fault, cures, lambda fix: fix.is_certain or attempt(fault, fix).probed.verdict in _PAST_THE_FAULT
            )

    def _cure(self, fault: Fault) -> bool:
        if self._go_back(fault, has_no_cure=False):
            return True
        # What changes the results comes last, so it has to wait for the cures that need a repro.
        is_last_word = fault.repro is not None or fault.failure.stage == "parse"
        cures = (
            cure
            for cure in CURES
            if (is_last_word or (cure.exact and not cure.needs_repro)) and (cure.exact or self.approximate)
        )
        with self._trials.meter.during("cures"):
            is_cured = self._take_first(fault, cures, lambda fix: fix.only_prepares or attempt(fault, fix).gets_past)
        if is_cured:
            self.bugs.note(fault)
        return is_cured

    def _take_first(self, fault: Fault, cures: Iterable[Cure], helps: Callable[[Fix], bool]) -> bool:
        for fix in (fault.failing.in_every_block(fix) for cure in cures for fix in cure.fixes(fault)):
            after = fix.apply(self.case) if helps(fix) else None
            if after is None or after == self.case or not may_lose_int8(fault, after):
                continue
            if fault.failure.stage != "parse":
                self.staging.start_building(after)
            if step := self._checked(fix, after, fault):
                result = self.result
                self._history.add(Taken(fix, fault, after, self.staging.outside, result.steps, result.remaining))
                self._take(after, step)
                return True
        return False

    def _checked(self, fix: Fix, after: Candidate, fault: Fault) -> FixStep | None:
        description = " ".join([fix.describe(self.case.graph, _NAMES_IN_A_STEP), *int8_remarks(self.case, after)])
        with self._trials.meter.during("comparing"):
            comparison = compared(fix, self.case, after, self.comparisons)
        nodes = named_nodes(self.case.graph, fix.nodes or fault.failing.culprits)
        step = FixStep(description, fault.failure.cause, nodes, fix.exact, cure=fix.cure)
        if comparison is None:
            return step
        if not is_acceptable(fix, comparison):
            tried = replace(fix, remarks=()).describe(self.case.graph, 1)
            fault.decline(f"This was tried, but it changes the results: {tried} {comparison.sentence()}")
            return None
        if comparison.passed is None or not fix.exact:
            step = replace(step, description=f"{description} {comparison.sentence()}", exact=False)
        return replace(step, deviation=comparison.deviation)

    def _take(self, after: Candidate, step: FixStep) -> None:
        self.verdict = None
        self.case, self.result.steps = after, [*self.result.steps, step]
        self._trials.meter.announce(f"Step {len(self.result.steps)}: {step.description}")

    def _go_back(self, fault: Fault, has_no_cure: bool) -> bool:
        if taken := self._history.take_back(fault, has_no_cure):
            self.case, self.staging.outside, self.verdict = taken.fault.failing.whole, taken.outside, None
            self.result.steps, self.result.remaining = taken.steps, taken.remaining
            self._trials.meter.announce(f"Step {len(taken.steps) + 1} did not help, and is taken back.")
        return taken is not None

    def _set_aside(self, fault: Fault, judge: Judge) -> bool:
        """Goes on without the nodes at fault, which shows what else there is. False if there is no way to."""
        with self._trials.meter.during("cures"):
            found: Obstacle = obstacle(fault, None if self.approximate else judge, self.bugs.number_of(fault))
        self.result.remaining = [*self.result.remaining, found]
        self._trials.meter.announce(f"No cure for {found.inventory}.")
        keys = fault.failing.everywhere - self.staging.outside
        self.staging.outside, self.verdict = self.staging.outside | keys, None
        # What follows an error that only this machine has would be as doubtful.
        return bool(keys) and (self.split or not may_need_a_gpu(fault.failure, self._trials.toolchain))
