"""What an engine's results say: it is right, it rounds too much, or TensorRT computes something else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from trtbisect.errors import InputError
from trtbisect.findings import FixStep
from trtbisect.fixes.accuracy import NO_HALF_PRECISION, AccuracyStep, all_in_fp32, stricter_step
from trtbisect.fixes.fault import FailedBuild
from trtbisect.fixes.staging import Staging
from trtbisect.results.engine_chain import EngineChain
from trtbisect.results.engine_run import EngineRun, Limits
from trtbisect.results.judge import Judge, rounds
from trtbisect.results.measure import Comparison
from trtbisect.results.near_ties import without_near_ties
from trtbisect.results.tolerance import uses_tf32
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import ANY_FAILURE

ROUNDING_AT_MOST = 10
"""Times the tolerance. A larger error is not looked for in the rounding."""


@dataclass(frozen=True)
class EngineVerdict:
    chain: EngineChain
    comparison: Comparison
    worst: int
    """The number of the set on which the results are furthest off."""


@dataclass(frozen=True)
class FinerCase:
    """A model and flags that round less."""

    case: Candidate
    steps: list[FixStep]
    search: AccuracyStep | None = None


def engine_verdict(staging: Staging) -> EngineVerdict | None:
    """On the engines that were built last. None if they did not run."""
    if not (chain := staging.chain):
        return None
    build = partial(staging.isolation.trials.build, attempt="with scores", goal="run")
    verdicts = without_near_ties(chain, lambda stage, runs: build(stage, runs=runs).outcome)
    worst = max(range(len(verdicts)), key=lambda number: verdicts[number].excess)
    return EngineVerdict(chain, reduce(and_, verdicts), worst)


def finer_cases(whole: Candidate, judge: Judge, staging: Staging, wrong: Comparison) -> Iterator[FinerCase]:
    """For an engine that rounds more than the CPU foretold. The faster ones come first."""
    toolchain, stages = staging.isolation.trials.toolchain, staging.stages(whole)
    steps, cause = [], f"On the engine: {wrong.sentence()}"
    if any(map(uses_tf32, stages)):
        whole = whole.with_settings(replace(whole.settings, no_tf32=True))
        description = "Turned off TF32, which rounds the matrix products that are in fp32."
        steps.append(FixStep(description, cause, [], True, cure="no_tf32"))
        yield FinerCase(whole, steps)
    if rounds(stages) and (found := stricter_step(whole, judge, staging.stages, toolchain)) and found.step:
        step = replace(found.step, cause=cause)
        yield FinerCase(found.after, [*steps, step], found)
    if rounds(stages):
        yield FinerCase(all_in_fp32(whole), [FixStep(NO_HALF_PRECISION, cause, [], True, cure="wider_precision")])


def as_failed_build(staging: Staging, whole: Candidate, verdict: EngineVerdict) -> FailedBuild | None:
    """The stage at fault, ready to be reduced. None if no stage shows the error by itself."""
    trials, chain = staging.isolation.trials, verdict.chain
    run = chain.worst_run(verdict.worst)
    limits = Limits(None, deviation=chain.judge.tolerance(chain.stages, on_engine=True))
    try:
        check = EngineRun(trials.builder, run.stage, trials.runtime, run.inputs, limits)
    except InputError:  # The CPU cannot run its parts.
        return None
    trial = check.trial_of(run.stage.graph, run.outputs)
    if not (failure := ANY_FAILURE.met_by(trial)):
        return None
    case = next(piece.case for piece in staging.pieces(whole) if piece.built.digest == run.stage.digest)
    return FailedBuild(whole, case, trial, failure, staging.stage_with, check.for_an_error_of(trial.outcome.deviation))
