"""The one measure of a difference, and what a comparison gives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trtbisect.graph.weights import Array
from trtbisect.text import percent

_LEAST_SCALE = 1e-6
"""Of a piece, relative to the whole. One that holds only zeros and rounding errors has no scale of its own."""


@np.errstate(invalid="ignore")
def deviation(expected: Array, actual: Array | None, pieces: Array | None = None) -> float:
    """The largest difference over the largest expected value. Where NaN or Inf is expected, anything will do.

    `pieces` numbers each element by the piece that it belongs to, and then each piece has its own scale.
    """
    if isinstance(expected, list):
        is_as_long = isinstance(actual, list) and len(expected) == len(actual)
        return max(map(deviation, expected, actual), default=0) if is_as_long else math.inf
    if actual is None or np.shape(expected) != np.shape(actual):
        return math.inf
    expected, actual = np.asarray(expected), np.asarray(actual)
    if np.array_equal(expected, actual):
        return 0
    if expected.dtype.kind in "OSU":
        return math.inf
    finite = np.isfinite(truth := expected.astype(np.float64))
    differences = np.abs(actual.astype(np.float64)[finite] - truth[finite])
    if np.isnan(differences).any():
        return math.inf
    found = max(float(differences[part].max(initial=0) / scale) for part, scale in scales(truth, pieces))
    # Integers beyond 2^53 can differ although their floats do not.
    return max(found, math.ulp(1)) if is_integer(expected) else found


def scales(expected: Array, pieces: Array | None) -> list[tuple[Any, float]]:
    """For each piece, an index into the finite values, and its largest magnitude."""
    finite = np.isfinite(expected)
    sizes = np.abs(expected[finite])
    whole = sizes.max(initial=0) or 1
    parts = [...] if pieces is None or not pieces.size else [pieces[finite] == piece for piece in np.unique(pieces)]
    return [(part, float(max(sizes[part].max(initial=0) or whole, _LEAST_SCALE * whole))) for part in parts]


def is_integer(values: object) -> bool:
    return isinstance(values, np.ndarray | np.generic) and values.dtype.kind in "biu"


@dataclass(frozen=True)
class Gap:
    """The deviation of one tensor."""

    deviation: float
    tolerance: float
    is_output: bool = True

    @property
    def excess(self) -> float:
        """How many times the tolerance it is."""
        return self.deviation / self.tolerance if self.tolerance else math.inf if self.deviation else 0

    def worse(self, other: Gap) -> Gap:
        return max(self, other, key=lambda gap: (gap.excess, gap.deviation, gap.tolerance))


@dataclass(frozen=True)
class Comparison:
    """The largest deviation of each tensor over some sets of inputs, or why there is none."""

    gaps: Mapping[str, Gap] = field(default_factory=dict)
    own_inputs: int = 0
    """How many of the user's sets were used."""
    reason: str = ""
    """Why a set could not be compared, and what would help."""
    runner: Literal["engine", "onnxruntime"] = "onnxruntime"

    def __and__(self, other: Comparison) -> Comparison:
        gaps = dict(self.gaps)
        for name, gap in other.gaps.items():
            gaps[name] = gap.worse(gaps.get(name, gap))
        runner = other.runner if other.gaps else self.runner
        return Comparison(gaps, self.own_inputs + other.own_inputs, self.reason or other.reason, runner)

    @property
    def passed(self) -> bool | None:
        """None if nothing was compared. It is never NumPy's bool, since callers ask with `is`."""
        return bool(self.excess <= 1) if self.gaps else None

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
        """Of the tensor that is furthest from its tolerance."""
        if not self.gaps:
            return f"Not compared: {self.reason}"
        name, gap = max(self.gaps.items(), key=lambda item: (item[1].excess, item[1].deviation))
        subject = f"{'Output' if gap.is_output else 'Tensor'} `{name}`"
        if not gap.deviation:
            return "The results are identical."
        if math.isinf(gap.deviation):
            return f"{subject} has NaN, Inf or a wrong shape."
        if not gap.tolerance:
            return f"{subject} has other integers than your model gives."
        return f"{subject} differs by up to {percent(gap.deviation)} (limit {percent(gap.tolerance)})."
