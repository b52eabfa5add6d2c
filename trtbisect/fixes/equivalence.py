"""Whether a rewritten model gives the original's results in onnxruntime."""

from __future__ import annotations

import numpy as np

from trtbisect.graph.facts import MAX, MIN, OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.samples import sample_inputs
from trtbisect.graph.weights import Array
from trtbisect.trials.runtime import Runtime


def gives_same_results(runtime: Runtime, original: Graph, rewritten: Graph) -> bool | None:
    """On seeded inputs across the shape range. None if onnxruntime cannot run the original, or it is random."""
    verdict = None
    for seed, point in enumerate((OPT, MIN, MAX)):
        inputs = sample_inputs(original, seed, point)
        expected = runtime.run(original, inputs)
        if expected.error:
            continue
        if not _agree(expected.outputs, runtime.run(rewritten, inputs).outputs):
            return False if _agree(expected.outputs, runtime.run(original, inputs).outputs) else None
        verdict = True
    return verdict


def _agree(expected: dict[str, Array], actual: dict[str, Array]) -> bool:
    return all(name in actual and _close(np.asarray(want), np.asarray(actual[name])) for name, want in expected.items())


def _close(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(expected, actual))
    # Sums in another order differ by rounding, in proportion to the largest terms.
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True))
