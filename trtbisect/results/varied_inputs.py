"""Inputs on which two models that differ are likely to show it."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper

from trtbisect.graph.facts import MAX, MIN, OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, is_op
from trtbisect.graph.resize import dynamic_axes
from trtbisect.graph.samples import LARGEST_COUNT, moderated, sample_inputs
from trtbisect.graph.weights import Array
from trtbisect.trials.runtime import Runtime

Inputs = dict[str, Array]
STYLES = ("signed", "positive", "large", "halves", "small")
"""Of floats. Halves have the ties and zeros that rounding and comparisons treat in their own ways."""
_MOST_ELEMENTS = 1 << 24
_SLOW_SECONDS = 1.0


def floats(random: np.random.Generator, dims: tuple[int, ...], dtype: np.dtype[np.generic], style: str) -> Array:
    values = random.standard_normal(dims)
    if style == "positive":
        values = random.random(dims)
    elif style == "halves":
        values = np.round(4 * values) / 2
    elif style != "signed":
        values = values * 10 ** (random.uniform(0.5, 2.5) if style == "large" else -2)
    return np.asarray(values).astype(dtype)


class VariedInputs:
    """Seeded. Some sets may be invalid for the model, such as when two of its dimensions have to agree."""

    def __init__(self, graph: Graph, runtime: Runtime, styles: tuple[str, ...] = STYLES) -> None:
        self._graph, self._runtime, self._styles = graph, runtime, styles
        self._random = np.random.default_rng(0)
        self._plain = sample_inputs(graph)
        self._ranges = {
            name: self._valid_range(name)
            for name, values in self._plain.items()
            if values.dtype.kind in "iu" and not graph.facts[name].has_value
        }

    def __iter__(self) -> Iterator[Inputs]:
        facts = {name: self._graph.facts[name] for name in self._plain}
        for number in itertools.count():
            point = {0: OPT, 3: MIN, 6: MAX}.get(number)
            if point is not None and sum(math.prod(f.points[point].dims) for f in facts.values()) <= _MOST_ELEMENTS:
                dims = {name: fact.points[point].dims for name, fact in facts.items()}
            else:
                dims = self._draw_dims(tied=number % 2 == 0, odd=number % 4 != 3)
            style = self._styles[number % len(self._styles)]
            yield {name: self._draw_values(name, dims[name], style, number) for name in facts}

    def _draw_dims(self, tied: bool, odd: bool) -> dict[str, tuple[int, ...]]:
        """Each dimension by itself or, if `tied`, the same for all that have one range."""
        graph, drawn = self._graph, dict[object, int]()
        dims = {name: list(values.shape) for name, values in self._plain.items()}
        for number, group in enumerate(dynamic_axes(graph)):
            low, high = (getattr(graph.shapes[group[0][0]], bound)[group[0][1]] for bound in ("min", "max"))
            # Small sizes are as telling as large ones, and far cheaper.
            size = low - 1 + int(math.exp(self._random.uniform(0, math.log(high - low + 2))))
            size = drawn.setdefault((low, high) if tied else number, min(size | odd, high))
            for name, axis in group:
                if name in dims:
                    dims[name][axis] = size
        return {name: tuple(sizes) for name, sizes in dims.items()}

    def _draw_values(self, name: str, dims: tuple[int, ...], style: str, number: int) -> Array:
        fact, dtype, random = self._graph.facts[name], self._plain[name].dtype, self._random
        if fact.has_value:
            return np.asarray(random.integers(fact.array(MIN), fact.array(MAX), endpoint=True), dtype).reshape(dims)
        if fact.elem_type == TensorProto.BOOL:
            return np.asarray(random.random(dims) < (0.5, 0.1, 0.9, 0.5, 0, 0.5, 1)[number % 7])
        if name not in self._ranges:
            drawn = floats(random, dims, helper.tensor_dtype_to_np_dtype(fact.elem_type), style)
            return moderated(self._graph, name, drawn)
        low, high = self._ranges[name]
        reach = (high, 8, 1, high, 64, 2, 1000)[number % 7]
        lowest = max(low, -reach - 1) if number % 3 == 1 else 0
        return np.asarray(random.integers(lowest, min(high, reach), dims, endpoint=True)).astype(dtype)

    def _valid_range(self, name: str) -> tuple[int, int]:
        """Found by running the model, since an integer may be an index, a count or a plain number."""
        graph, plain = self._graph, sample_inputs(self._graph, at=MIN)
        before = self._runtime.run(graph, plain, anyhow=True)
        is_count = name in graph.shape_tensors or any(
            is_op(node, "Loop") and node.input[0] == name for node in all_nodes(graph.nodes)
        )
        limits = np.iinfo(plain[name].dtype)
        most = min(LARGEST_COUNT if is_count else 2**31 - 1, int(limits.max))

        def is_valid(number: int) -> bool:
            started = time.monotonic()
            run = self._runtime.run(graph, plain | {name: np.full_like(plain[name], number)}, timeout=20, anyhow=True)
            grows = sum(map(np.size, run.outputs.values())) > 2 * sum(map(np.size, before.outputs.values()))
            is_slow = number > 1 << 16 and time.monotonic() - started > _SLOW_SECONDS
            return not (run.error or is_slow or (grows and number > LARGEST_COUNT))

        valid, invalid = 0, 1
        while not before.error and valid < most and is_valid(invalid := min(16 * valid + 1, most)):
            valid = invalid
        # The last valid index matters, but in a large table not at the price of a run for each bit.
        while invalid - valid > max(1, valid >> 7):
            middle = (valid + invalid) // 2
            valid, invalid = (middle, invalid) if is_valid(middle) else (valid, middle)
        is_signed = limits.min < 0 and not is_count and not before.error and is_valid(-valid - 1)
        return -valid - 1 if is_signed else 0, valid
