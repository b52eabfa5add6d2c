"""The candidates for the engine, such as fp32 and a mix, and the choice of the fastest that is right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from trtbisect.accuracy.judge import Judge, rounds
from trtbisect.accuracy.precision.doubt import Doubt, margin_without_an_engine
from trtbisect.accuracy.precision.plan import Fp32Plan, half_name
from trtbisect.accuracy.precision.speed import gpu_seconds, share_in_half
from trtbisect.accuracy.quantization.calibration import runs_quantized
from trtbisect.accuracy.rounding import has_halves
from trtbisect.accuracy.tolerance import uses_tf32
from trtbisect.builders.base import Toolchain
from trtbisect.repair.attempts import attempts, step_of
from trtbisect.repair.fault import Evidence, of_results
from trtbisect.repair.history import Position
from trtbisect.repair.loop import BuiltPosition, Repair
from trtbisect.repair.time_to_beat import TimeToBeat
from trtbisect.report.findings import CandidateRow
from trtbisect.trials.candidate import Built
from trtbisect.trials.lowering import half_type
from trtbisect.trials.mismatch import Comparison

_AS_FAST = 1.05
"""Within this factor of the fastest, the wider candidate wins."""
_ALL_FP32, _ALL_TF32 = (False, 0.0, False), (False, 0.0, True)
"""As values of `Contender.narrowness`."""


@dataclass(eq=False)
class Contender:
    position: Position
    stages: Sequence[Built]
    toolchain: Toolchain
    judge: Judge
    comparison: Comparison
    """The judge's verdict so far."""
    lacks_room: bool = False
    """It passes, but so narrowly that other inputs may not."""
    result: BuiltPosition | None = None
    """None until it is built."""

    @property
    def is_right(self) -> bool:
        builds = self.result is None or self.result.is_deliverable
        return builds and not self.comparison.mismatch and not self.lacks_room

    @property
    def is_unchecked(self) -> bool:
        """Nothing speaks against it, but nothing could be compared."""
        return self.is_right and self.comparison.passed is None and bool(self.comparison.reason)

    @property
    def milliseconds(self) -> float | None:
        return self.result.milliseconds if self.result else None

    @cached_property
    def estimate(self) -> float:
        return gpu_seconds(self.stages, self.toolchain)

    @cached_property
    def narrowness(self) -> tuple[bool, float, bool]:
        return self.is_quantized, share_in_half(self.stages), any(map(uses_tf32, self.stages))

    @property
    def is_quantized(self) -> bool:
        return runs_quantized(self.stages)

    @property
    def loss(self) -> float | None:
        loss = self.judge.loss_of(self.stages)
        return loss.value if loss.by_output else None

    @property
    def name(self) -> str:
        return f"int8 and {self._float_name}" if self.is_quantized else self._float_name

    @property
    def _float_name(self) -> str:
        if not self.narrowness[1]:
            return "tf32" if any(map(uses_tf32, self.stages)) else "fp32"
        cures = {step.cure for step in self.position.steps}
        if "fewer_borders" in cures:
            return "mixed, coarse"
        return "mixed" if "fp32_for_results" in cures else half_name(self.position.case)


class Contest:
    """Where half precision is asked for, the cures name the candidates. Otherwise the model is the only one."""

    def __init__(self, repair: Repair, on_better: Callable[[Contender], None]) -> None:
        self._repair, self._on_better = repair, on_better
        self._trials = repair.staging.isolation.trials
        self._contenders: dict[tuple[str, ...], Contender] = {}
        self.is_open = self._is_timed = False
        self.plan: Fp32Plan | None = None
        """For the precision that was asked for."""
        self.best: Contender | None = None
        """The fastest that has been built and is right."""

    def run(self, judge: Judge) -> Contender | None:
        """Enters the repair's model. Returns the best so far, or else the last that was built.

        None if the parser stops all of this model's candidates.
        """
        repair, self._judge = self._repair, judge
        if not repair.parse(self._judge):
            return None
        start = repair.position
        self.is_open = rounds(repair.staging.stages(start.case)) and (repair.split or not start.layout.is_split)
        if not self.is_open:
            return self._settle(start)
        self._is_timed = bool(half_type(start.case.settings)) and repair.staging.runs_engines(start.case, self._judge)
        doubt, waiting = self._doubt(start), list[Position]()
        if doubt.has_alternatives and (widest := self._on_cpu(next(self._candidates(start, doubt)))).is_right:
            widest = self._settle(widest.position)
            if (cured := _in_half_again(start, widest)) is not start:
                start, doubt = cured, self._doubt(cured)
        for position in self._candidates(start, doubt):
            waiting.append(position)
            if self._is_a_hopeless_mix(position):
                continue
            contender = self._on_cpu(position)
            if self._is_timed and self.best and contender.is_right and not contender.result:
                self._settle(position)
        self.plan = doubt.plan
        self._on_cpu(start, only_if_wrong=True)
        # Without times, only the favourite is worth a build.
        while self.best and not (favourite := self._fastest(list(self._contenders.values()))).result:
            self._settle(favourite.position)
        if self.best:
            return self.best
        asked = next((it for it in waiting if it.plans), start)
        last = self._settle(asked)
        return self.best or last

    def rows(self, chosen: Contender | None) -> list[CandidateRow]:
        """The widest first."""
        contenders = list(self._contenders.values())
        if len(contenders) > 1:
            contenders.sort(key=lambda it: it.narrowness)
        names = [it.name for it in contenders]
        return [
            CandidateRow(
                f"{name} ({names[: number + 1].count(name)})" if names.count(name) > 1 else name,
                it.comparison.deviation,
                it.milliseconds,
                it.result.engine_bytes if it.result else None,
                None if it.is_unchecked else it.is_right,
                it is chosen,
                _remark(it),
                it.loss,
            )
            for number, (name, it) in enumerate(zip(names, contenders, strict=True))
        ]

    def _doubt(self, start: Position) -> Doubt:
        deliver = partial(self._repair.staging.stages, layout=start.layout)
        margin = 1 if self._is_timed else margin_without_an_engine(deliver(start.case), self._judge)
        return Doubt(start.case, self._judge, deliver, self._trials, is_timed=self._is_timed, margin=margin)

    def _candidates(self, start: Position, doubt: Doubt) -> Iterator[Position]:
        fault = replace(of_results(self._trials, doubt), evidence=Evidence.CHOICE_OF_PRECISION)
        for attempt in attempts(fault):
            if (after := attempt.fix.apply(start.case)) is not None:
                steps = [step_of(fault, attempt.fix, after)] if attempt.fix.sentence else []
                plans = [attempt.fix.plan] if attempt.fix.plan else []
                yield replace(start, case=after, steps=[*start.steps, *steps], plans=[*start.plans, *plans])

    def _is_a_hopeless_mix(self, position: Position) -> bool:
        if not (self.best and position.plans):
            return False
        stages = self._repair.staging.stages(position.case, position.layout)
        return not share_in_half(stages) or self._time_to_beat().is_out_of_reach_for(stages)

    def _time_to_beat(self) -> TimeToBeat:
        if not (self.best and self.best.milliseconds):
            return TimeToBeat()
        times = {it.narrowness: it.milliseconds or 0 for it in self._contenders.values()}
        return TimeToBeat(self.best.milliseconds / _AS_FAST, times.get(_ALL_FP32, 0), times.get(_ALL_TF32, 0))

    def _on_cpu(self, position: Position, only_if_wrong: bool = False) -> Contender:
        stages = self._repair.staging.stages(position.case, position.layout)
        if not (contender := self._contenders.get(_key(stages))):
            contender = self._judged(position, stages, None)
            if not (only_if_wrong and contender.is_right):
                self._contenders[_key(stages)] = contender
        return contender

    def _settle(self, position: Position) -> Contender:
        """Builds it, with the cures that it needs. That may make another candidate of it."""
        self._contenders.pop(_key(self._repair.staging.stages(position.case, position.layout)), None)
        for result in self._repair.run_from(position, is_rounding_settled=self.is_open, to_beat=self._time_to_beat()):
            stages = [piece.built for piece in result.pieces]
            contender = self._judged(result.position, stages, result)
            known = self._contenders.get(_key(stages))
            contender = self._contenders[_key(stages)] = known if known and known.result else contender
        built = [it for it in self._contenders.values() if it.result and it.is_right]
        if built and (fastest := self._fastest(built)) is not self.best:
            self.best = fastest
            self._on_better(fastest)
        return contender

    def _judged(self, position: Position, stages: Sequence[Built], result: BuiltPosition | None) -> Contender:
        judge, toolchain = self._judge, self._trials.toolchain
        if result and not result.builds:
            return Contender(position, stages, toolchain, judge, Comparison(), result=result)
        with self._trials.meter.during("comparing"):
            verdict = judge.decide(stages, result.on_engine) if result else judge.decide(stages, stop_above=1)
            has_wider = self.is_open and self.best is not None and (rounds(stages) or any(map(uses_tf32, stages)))
            gets_an_engine = verdict.runner == "engine" if result else self._is_timed
            margin = 1 if gets_an_engine else margin_without_an_engine(stages, judge)
            is_narrow = has_wider and bool(verdict.passed)
            lacks_room = is_narrow and not (verdict.has_margin(margin) and judge.compare(stages).has_room)
        return Contender(position, stages, toolchain, judge, verdict, lacks_room, result)

    @staticmethod
    def _fastest(contenders: Sequence[Contender]) -> Contender:
        """One engine beats a split."""
        right = [it for it in contenders if it.is_right]
        fewest = min(len(it.position.remaining) for it in right)
        first, *others = right = [it for it in right if len(it.position.remaining) == fewest]
        if not others:
            return first
        is_timed = all(it.milliseconds is not None for it in right)
        times = {it: (it.milliseconds or 0) if is_timed else it.estimate for it in right}
        return min((it for it in right if times[it] <= _AS_FAST * min(times.values())), key=lambda it: it.narrowness)


def _in_half_again(start: Position, widest: Contender) -> Position:
    """With the cures that the widest candidate needed, so that no other has to find them again."""
    settled, asked = widest.position, start.case.settings
    cures = settled.steps[len(start.steps) + 1 :]
    if not (cures and widest.is_right and settled.layout.outside == start.layout.outside) or has_halves(
        start.case.graph
    ):
        return start
    settings = replace(settled.case.settings, fp16=asked.fp16, bf16=asked.bf16, no_tf32=asked.no_tf32)
    return replace(settled, case=settled.case.with_settings(settings), steps=[*start.steps, *cures])


def _key(stages: Sequence[Built]) -> tuple[str, ...]:
    return tuple(stage.case.digest for stage in stages)


def _remark(contender: Contender) -> str:
    if contender.result and not contender.result.is_deliverable:
        return "does not build"
    if contender.comparison.mismatch:
        return "wrong"
    if contender.is_unchecked:
        return "not compared"
    return "too near the limit" if contender.lacks_room else ""
