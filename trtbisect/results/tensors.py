"""Reading, writing and comparing tensors, with Polygraphy's files and comparators."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from trtbisect.builders.worker.arrays import ELEMENTS, Tensor, read_tensors, write_tensors
from trtbisect.files import replacing
from trtbisect.graph.weights import Array

_TYPES = {descr: dtype for dtype, (descr, _) in ELEMENTS.items()}
_LOGGER_LOCK = threading.Lock()


def save_npz(path: Path, arrays: Mapping[str, Array], comment: str = "") -> None:
    """Types that NumPy lacks, such as bf16, are stored as fp32. np.savez would take some names for its own options."""
    plain = {name: array if array.dtype.str in _TYPES else array.astype(np.float32) for name, array in arrays.items()}
    with replacing(path) as draft:
        write_tensors(
            str(draft), {name: Tensor(_TYPES[a.dtype.str], a.shape, a.tobytes()) for name, a in plain.items()}, comment
        )


def load_npz(path: Path) -> dict[str, Array]:
    return {
        name: np.frombuffer(tensor.data, ELEMENTS[tensor.dtype][0]).reshape(tensor.shape)
        for name, tensor in read_tensors(str(path)).items()
    }


def mismatches(actual: Mapping[str, Array], expected: Mapping[str, Array], atol: float, rtol: float) -> list[str]:
    """A line for each wrong output. NaN and Inf come first, and read alike: an overflow shows as either."""
    names = sorted((name for name in expected if name in actual), key=lambda name: np.isfinite(actual[name]).all())
    return [
        f"Accuracy mismatch: {difference} in output {' '.join(name.splitlines())}"
        for name in names
        if (difference := _difference(actual[name], expected[name], atol, rtol))
    ]


def _difference(actual: Array, expected: Array, atol: float, rtol: float) -> str | None:
    # Older releases give a scalar the shape [1].
    if np.squeeze(actual).shape != np.squeeze(expected).shape:
        return f"shape {list(actual.shape)} instead of {list(expected.shape)}"
    common = np.result_type(actual, expected, np.float32)
    actual, expected = actual.astype(common).ravel(), expected.astype(common).ravel()
    finite = np.isfinite(actual)
    if count := np.count_nonzero(~finite & np.isfinite(expected)):
        return f"NaN or Inf at {count} of {actual.size} places"
    # Polygraphy's statistics take seconds on a large tensor, so it gets only the values that can be wrong.
    with np.errstate(all="ignore"):
        doubtful = finite & ~(np.abs(actual - expected) <= atol)
    actual, expected = actual[doubtful], expected[doubtful]
    if not actual.size:
        return None
    if np.isfinite(expected).all():
        with quiet_polygraphy(), np.errstate(all="ignore"):
            compare = SimpleCompareFunc(atol=atol, rtol=rtol)
            if compare(IterationResult({"output": actual}), IterationResult({"output": expected}))["output"]:
                return None
    return f"values differ by up to {np.max(np.abs(actual - expected)):.3g} (atol {atol:g}, rtol {rtol:g})"


@contextmanager
def quiet_polygraphy() -> Iterator[None]:
    """Polygraphy has one logger, which prints to standard output."""
    with _LOGGER_LOCK, G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        yield
