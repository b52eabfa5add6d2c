"""Whether a changed model gives the original's results in onnxruntime."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from trtbisect.graph.changed_part import changed_part
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import rounded_to
from trtbisect.graph.protos import copied
from trtbisect.graph.samples import sample_inputs
from trtbisect.graph.weights import Array
from trtbisect.results.varied_inputs import STYLES, Inputs, VariedInputs, floats
from trtbisect.trials.runtime import Runtime

_ROUNDING: dict[int, float] = {TensorProto.BFLOAT16: 1e-1, TensorProto.FLOAT16: 2e-2, TensorProto.FLOAT: 1e-4}
"""Relative to an output's largest value, since sums in another order differ in proportion to their largest terms."""
_FEWEST_SETS, _MOST_SETS, _SECONDS = 7, 35, 8
"""Between these numbers of input sets, the comparison ends after so long."""
_NOISE_MARGIN = 8
_ORDINARY = 10
"""What rounding does to the results for drawn inputs larger than this says nothing about real ones."""
_MOST_WATCHED = 16


@dataclass(frozen=True)
class Agreement:
    same: bool | None = None
    """Up to rounding. None if nothing could run the original, or its results are random."""
    deviation: float | None = None
    """The largest difference in an output of the model, relative to that output's largest value."""

    def __and__(self, other: Agreement) -> Agreement:
        same = False if False in (self.same, other.same) else self.same or other.same
        return Agreement(same, max((d for d in (self.deviation, other.deviation) if d is not None), default=None))


class Equivalence:
    """Compares models with one original, on the user's inputs and on varied ones."""

    def __init__(self, runtime: Runtime, original: Graph, given: Sequence[Inputs] = ()) -> None:
        self._runtime, self._original, self._given = runtime, original, given
        self._random = np.random.default_rng(1)

    def of_rewrite(self, changed: Graph, *, to_the_end: bool = False) -> Agreement:
        """Compares the whole, and the changed nodes alone, on values that the nodes before them may never give.

        `to_the_end` goes on after the first difference, to measure it.
        """
        original, part = self._original, changed_part(self._original, changed)
        tolerance = _tolerance(original)
        # What follows could drown a difference, so some of the part's own results are watched.
        watched = part.results[:: 1 + len(part.results) // _MOST_WATCHED] if part else []
        feeds = list(part.before.inputs) if part else []
        before, after = _exposing(original, [*watched, *feeds]), _exposing(changed, watched)
        agreement = Agreement()
        for inputs, style in zip(self._sets(STYLES), itertools.cycle(STYLES)):
            seen = self._run(before, inputs)
            expected = {name: it for name, it in seen.items() if name in original.outputs or name in watched}
            agreement &= self._compare(before, after, inputs, tolerance, expected=expected)
            if part and seen:
                fed = self._scrambled({name: (inputs | seen)[name] for name in feeds}, style)
                agreement &= replace(self._compare(part.before, part.after, fed, tolerance, style), deviation=None)
            if agreement.same is False and not to_the_end:
                return agreement
        if part and agreement.same is None:  # Such as beside a plugin.
            for inputs in itertools.islice(VariedInputs(part.before, self._runtime), _FEWEST_SETS):
                agreement &= replace(self._compare(part.before, part.after, inputs, tolerance), deviation=None)
        return agreement

    def of_precision(self, elem_type: int) -> Agreement:
        """With every tensor rounded to a narrower type, on inputs of ordinary size."""
        narrow, agreement = rounded_to(self._original, elem_type), Agreement()
        for inputs in self._sets(STYLES[:2]):
            agreement &= self._compare(self._original, narrow, inputs, _ROUNDING[elem_type])
        return agreement

    def _sets(self, styles: tuple[str, ...]) -> Iterable[Inputs]:
        yield from self._given
        yield sample_inputs(self._original)
        varied, deadline = VariedInputs(self._original, self._runtime, styles), time.monotonic() + _SECONDS
        for number, inputs in zip(range(_MOST_SETS), varied, strict=False):
            if number >= _FEWEST_SETS and time.monotonic() > deadline:
                return
            yield inputs

    def _scrambled(self, inputs: Inputs, style: str) -> Inputs:
        """Indices, masks, sizes and scales stay real, since they have to fit the shapes and each other."""
        return inputs | {
            name: floats(self._random, values.shape, values.dtype, style)
            for name, values in _floats_among(inputs).items()
            if values.size > 1 and name not in self._original.shape_tensors
        }

    def _run(self, graph: Graph, values: Inputs) -> Inputs:
        wanted = {name: values[name] for name in graph.inputs if name in values}
        return self._runtime.run(graph, wanted, anyhow=True).outputs

    def _compare(
        self,
        before: Graph,
        after: Graph,
        inputs: Inputs,
        tolerance: float,
        style: str = "",
        expected: Inputs | None = None,
    ) -> Agreement:
        """`expected` are the results of `before`, if it has run already."""
        run = self._run
        expected = run(before, inputs) if expected is None else expected
        if not any(map(_is_telling, expected.values())):
            return Agreement()
        if any(np.isnan(values).any() for values in _floats_among(expected).values()):
            # An integer that was cast from NaN can have any value.
            expected = {name: it for name, it in expected.items() if not _is_integer(it)}
        gaps = _gaps(expected, run(after, inputs))
        deviation = max((gap for name, gap in gaps.items() if name in self._original.outputs), default=None)
        if not (beyond := _beyond(gaps, expected, tolerance)):
            return Agreement(True, deviation)
        if max(_gaps(expected, run(before, inputs)).values()) > tolerance:
            return Agreement()
        # Where the original itself magnifies a rounding error, this set proves nothing. A tie is no such place.
        noise = _gaps(expected, run(before, _nudged(inputs, self._random) if style != "halves" else inputs))
        if all(gaps[name] <= _NOISE_MARGIN * noise[name] < math.inf for name in beyond):
            is_ordinary = all(np.abs(values).max(initial=0) <= _ORDINARY for values in _floats_among(inputs).values())
            return Agreement(None, deviation if is_ordinary or any(inputs is it for it in self._given) else None)
        return Agreement(False, deviation)


def agreement_of(graph: Graph, expected: Inputs, actual: Inputs) -> Agreement:
    """Of two sets of the model's outputs."""
    gaps = _gaps(expected, actual)
    return Agreement(not _beyond(gaps, expected, _tolerance(graph)), max(gaps.values()))


def _tolerance(graph: Graph) -> float:
    types = {fact.elem_type for fact in graph.facts.values()}
    return next((limit for kind, limit in _ROUNDING.items() if kind in types), _ROUNDING[TensorProto.FLOAT])


def _beyond(gaps: dict[str, float], expected: Inputs, tolerance: float) -> list[str]:
    return [name for name, gap in gaps.items() if gap > (0 if _is_integer(expected[name]) else tolerance)]


def _exposing(graph: Graph, names: Iterable[str]) -> Graph:
    model = copied(graph.model)
    extra = (name for name in names if name not in graph.outputs and name not in graph.inputs)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, extra))
    return graph.derive(model)


def _nudged(inputs: Inputs, random: np.random.Generator) -> Inputs:
    def nudge(values: Array) -> Array:
        step = 2 * np.finfo(values.dtype).eps * random.choice([-1, 1], values.shape)
        return np.asarray(values * (1 + step), values.dtype)

    return inputs | {name: nudge(values) for name, values in _floats_among(inputs).items()}


def _floats_among(inputs: Inputs) -> Inputs:
    return {name: it for name, it in inputs.items() if isinstance(it, np.ndarray) and it.dtype.kind == "f"}


def _is_integer(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biu"


def _is_telling(values: object) -> bool:
    return not isinstance(values, np.ndarray) or values.dtype.kind != "f" or bool(np.isfinite(values).any())


def _gaps(expected: Inputs, actual: Inputs) -> dict[str, float]:
    return {name: _gap(values, actual[name]) if name in actual else math.inf for name, values in expected.items()}


@np.errstate(invalid="ignore")
def _gap(expected: Array, actual: Array) -> float:
    """Where the original gives NaN or Inf, anything will do."""
    if isinstance(expected, list):
        return max(map(_gap, expected, actual), default=0) if len(expected) == len(actual) else math.inf
    expected, actual = np.asarray(expected), np.asarray(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    if np.array_equal(expected, actual):
        return 0
    if expected.dtype.kind in "OSU":
        return math.inf
    finite = np.isfinite(truth := expected.astype(np.float64))
    difference = np.abs(actual.astype(np.float64)[finite] - truth[finite]).max(initial=0)
    gap = float(difference / (np.abs(truth[finite]).max(initial=0) or 1))
    return math.inf if math.isnan(gap) else gap
