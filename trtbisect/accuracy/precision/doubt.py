"""A model whose results are wrong or may be, and what the CPU can tell of its rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trtbisect.accuracy.judge import Judge, has_half_flags, rounds
from trtbisect.accuracy.precision.plan import Fp32Plan, plan_fp32
from trtbisect.accuracy.precision.search import Deliver
from trtbisect.builders.base import Toolchain
from trtbisect.support.errors import InputError
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.mismatch import Comparison, Mismatch
from trtbisect.trials.scheduler import Trials

_ROUNDING_AT_MOST = 10
"""Times the limit. A larger error is looked for in the rounding only if the CPU shows it."""
_SAME_ERROR = 1 / 4
"""The CPU shows the engine's error if it shows this much of it."""
_MARGIN = 3
"""After an engine was wrong."""
_MARGIN_OF_A_PREDICTION = 4
"""On 8.5, DINOv2's engines were up to 3.3 times as far off as the CPU predicted."""
_STRONGLY_TYPED = "Added --stronglyTyped, so that the file holds the precisions."


def margin_without_an_engine(stages: Sequence[Built], judge: Judge) -> float:
    """How many times closer than its limits the CPU must be, where TensorRT chooses the precisions by itself.

    The error of a quantized model comes from its steps, and those are predicted well.
    """
    return _MARGIN_OF_A_PREDICTION if has_half_flags(stages) and not judge.float_form else 1


@dataclass
class Doubt:
    case: Candidate
    judge: Judge
    deliver: Deliver
    trials: Trials
    mismatch: Mismatch | None = None
    """None before the first comparison."""
    is_timed: bool = False
    """The engines can be timed, and the fastest precision is wanted."""
    margin: float = 1
    """That the results need under the flags for half precision."""

    @property
    def toolchain(self) -> Toolchain:
        return self.trials.toolchain

    @cached_property
    def stages(self) -> Sequence[Built]:
        return self.deliver(self.case)

    @cached_property
    def on_cpu(self) -> Comparison:
        return Comparison() if self.judge.is_original(self.stages) else self.judge.compare(self.stages)

    @property
    def is_rounding(self) -> bool:
        """Half precision on the CPU shows the error, so it is the model's and no bug of TensorRT."""
        if not (self.mismatch and rounds(self.stages)):
            return False
        return (self.on_cpu.deviation or 0) >= _SAME_ERROR * min(self.mismatch.worst.deviation, 1)

    @property
    def may_be_rounding(self) -> bool:
        return self.mismatch is not None and (self.mismatch.worst.excess <= _ROUNDING_AT_MOST or self.is_rounding)

    @cached_property
    def has_alternatives(self) -> bool:
        """Whether a wider precision is worth a build: the one that was asked for is in doubt, or may be no faster."""
        with self.trials.meter.during("precision"):
            if not any(found.gaps for found in self.judge.each(self.stages, self.judge.samples(self.stages))):
                return self.is_timed and self.judge.fp32_engine is not None
            return self.is_timed or not self._has_room or bool(self.plan and self.plan.sentence)

    @cached_property
    def plan(self) -> Fp32Plan | None:
        with self.trials.meter.during("precision"):
            if self._has_room:
                plan = plan_fp32(self.case, self.judge, self.deliver, self.toolchain, self.margin)
                if not (plan and plan.sentence and self._may_type_strongly):
                    return plan
            return self._portable_plan(self.judge, 1 if self._may_type_strongly else self.margin)

    @cached_property
    def stricter_plan(self) -> Fp32Plan | None:
        with self.trials.meter.during("precision"):
            return self._portable_plan(self.judge.with_sums_in_fp16(), _MARGIN)

    def _portable_plan(self, judge: Judge, margin: float) -> Fp32Plan | None:
        """In the types of the file where TensorRT allows it. Other programs take no list of layers."""
        if not self._may_type_strongly:
            return plan_fp32(self.case, judge, self.deliver, self.toolchain, margin)
        typed = self.case.with_settings(replace(self.case.settings, strongly_typed=True))
        plan = plan_fp32(typed, judge, self.deliver, self.toolchain, margin)
        return None if plan is None else replace(plan, sentence=f"{plan.sentence}\n{_STRONGLY_TYPED}".lstrip())

    @cached_property
    def _has_room(self) -> bool:
        return self.judge.compare(self.stages, stop_above=1 / self.margin).has_margin(self.margin)

    @cached_property
    def _may_type_strongly(self) -> bool:
        """Only if that costs the user no other setting."""
        settings = self.case.settings
        if (
            self.toolchain.product != "TensorRT"
            or self.toolchain.types_strongly(settings)
            or settings.dla_core is not None
        ):
            return False
        try:
            return self.trials.builder.accept(typed := replace(settings, strongly_typed=True))[0] == typed
        except InputError:
            return False
