"""What a comparison of results gives, as plain values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from trtbisect.logs.model import Failure
from trtbisect.support.text import percent

Difference = Literal["not finite", "shape", "values", "loss", "collapse", "engine loss"]
"""The last three are against a quantized model's float form."""
Runner = Literal["engine", "onnxruntime"]


@dataclass(frozen=True)
class Limits:
    """A value is wrong if it is outside every limit that is set."""

    tolerance: float | None = None
    """Relative to the largest value of the output, or of its piece."""
    atol: float | None = None
    rtol: float | None = None

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}

    def __str__(self) -> str:
        return ", ".join(
            f"limit {percent(limit)}" if name == "tolerance" else f"{name} {limit:g}"
            for name, limit in self.given.items()
        )


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from what it should be."""

    deviation: float
    limits: Limits
    excess: float
    """How many times its limit the worst value is off."""
    kind: Difference = "values"
    is_output: bool = True

    @staticmethod
    def of(deviation: float, tolerance: float, kind: Difference = "values") -> Gap:
        excess = deviation / tolerance if tolerance else math.inf if deviation else 0
        return Gap(deviation, Limits(tolerance), float(excess), kind)

    @property
    def severity(self) -> tuple[float, bool, float, float]:
        """An overflow comes before all that follows from it."""
        return self.excess, self.kind == "not finite", self.deviation, self.limits.tolerance or 0

    def worse(self, other: Gap) -> Gap:
        return max(self, other, key=lambda gap: gap.severity)


@dataclass(frozen=True)
class Mismatch:
    """Wrong results."""

    gaps: Mapping[str, Gap]
    """Of the tensors that are wrong, the worst first."""
    runner: Runner
    set_number: int
    """Of the inputs on which they are furthest off."""

    @property
    def worst(self) -> Gap:
        return next(iter(self.gaps.values()))

    @property
    def is_a_loss(self) -> bool:
        """The model's own quantization causes it, whatever runs the model."""
        return self.worst.kind in ("loss", "collapse")

    @property
    def failure(self) -> Failure:
        name, gap = next(iter(self.gaps.items()))
        if sentence := _of_a_loss(" ".join(name.splitlines()), gap):
            return Failure("accuracy", "mismatch", sentence, code=gap.kind, evidence=(sentence,))
        what = "NaN or Inf" if gap.kind == "not finite" else "shape differs"
        if gap.kind == "values":
            what = f"values differ by up to {percent(gap.deviation)} ({gap.limits})"
        cause = f"Accuracy mismatch: {what} in output {' '.join(name.splitlines())}"
        return Failure("accuracy", "mismatch", cause, code=gap.kind, evidence=(cause,))


@dataclass(frozen=True)
class Comparison:
    """The largest gap of each tensor over some sets of inputs, or why there is none."""

    gaps: Mapping[str, Gap] = field(default_factory=dict)
    own_inputs: int = 0
    """How many of the user's sets were used."""
    reason: str = ""
    """Why a set could not be compared, and what would help."""
    runner: Runner = "onnxruntime"
    worst_set: int = 0
    by_set: Sequence[tuple[int, float]] = ()
    """The number of each set that was compared, and its excess."""
    losses: Mapping[str, Gap] = field(default_factory=dict)
    """Of a quantized model's outputs, over all the user's sets together."""

    def __and__(self, other: Comparison) -> Comparison:
        gaps = dict(self.gaps)
        for name, gap in other.gaps.items():
            gaps[name] = gap.worse(gaps.get(name, gap))
        runner = other.runner if other.gaps else self.runner
        worst_set = other.worst_set if other.excess > self.excess else self.worst_set
        own_inputs, by_set = self.own_inputs + other.own_inputs, [*self.by_set, *other.by_set]
        return Comparison(gaps, own_inputs, self.reason or other.reason, runner, worst_set, by_set)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Comparison:
        """From what `dataclasses.asdict` made of one."""
        gaps, losses = (
            {name: Gap(**gap | {"limits": Limits(**gap["limits"])}) for name, gap in stored.get(key, {}).items()}
            for key in ("gaps", "losses")
        )
        return replace(Comparison(**stored), gaps=gaps, losses=losses)

    @property
    def mismatch(self) -> Mismatch | None:
        wrong = _outside(self.gaps) or _outside(self.losses)
        return Mismatch(wrong, self.runner, self.worst_set) if wrong else None

    @property
    def passed(self) -> bool | None:
        """None if nothing was compared."""
        return self.mismatch is None if self.gaps or self.losses else None

    @property
    def has_room(self) -> bool:
        """Whether other inputs are likely to pass too: the worst set is as far from the limit as from the best."""
        return 2 * self.excess - min((excess for _, excess in self.by_set), default=self.excess) <= 1

    def has_margin(self, margin: float) -> bool:
        """It has room, and would also pass with errors that many times as large."""
        return self.has_room and margin * self.excess <= 1

    @property
    def excess(self) -> float:
        return max((gap.excess for gap in self.gaps.values()), default=0)

    @property
    def outputs(self) -> dict[str, Gap]:
        return {name: gap for name, gap in self.gaps.items() if gap.is_output}

    @property
    def deviation(self) -> float | None:
        """The largest in an output of the model."""
        return max((gap.deviation for gap in self.outputs.values()), default=None)

    def sentence(self) -> str:
        """Of the tensor that is furthest from its limits."""
        if self.passed is None:
            return f"Not compared: {self.reason}"
        name, gap = _worst_first(self.mismatch.gaps if self.mismatch else self.gaps or self.losses)[0]
        if sentence := _of_a_loss(name, gap):
            return sentence
        subject = f"{'Output' if gap.is_output else 'Tensor'} `{name}`"
        if not gap.deviation:
            return "The results are identical."
        if gap.kind != "values":
            return f"{subject} has {'a wrong shape' if gap.kind == 'shape' else 'NaN or Inf'}."
        if gap.limits == Limits(0):
            return f"{subject} has other values than your model gives."
        return f"{subject} differs by up to {percent(gap.deviation)} ({gap.limits})."


def _worst_first(gaps: Mapping[str, Gap]) -> list[tuple[str, Gap]]:
    return sorted(gaps.items(), key=lambda item: item[1].severity, reverse=True)


def _outside(gaps: Mapping[str, Gap]) -> dict[str, Gap]:
    return {name: gap for name, gap in _worst_first(gaps) if gap.excess > 1}


def _of_a_loss(output: str, gap: Gap) -> str | None:
    if gap.kind == "collapse":
        return f"Quantization turns output `{output}`, or a part of it, into a constant."
    if gap.kind not in ("loss", "engine loss"):
        return None
    size = f"a loss of {percent(gap.deviation)}" if math.isfinite(gap.deviation) else "NaN, Inf or a wrong shape"
    where = "On the engine, output" if gap.kind == "engine loss" else "Output"
    return f"{where} `{output}` has {size} against the float model ({gap.limits})."
