"""Reading and writing tensors."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from polygraphy.logger import G_LOGGER

from trtbisect.builders.worker.arrays import ELEMENTS, Tensor, read_tensors, write_tensors
from trtbisect.graph.weights import Array
from trtbisect.support.files import replacing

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


@contextmanager
def quiet_polygraphy() -> Iterator[None]:
    """Polygraphy has one logger, which prints to standard output."""
    with _LOGGER_LOCK, G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        yield


def digest_of(values: Mapping[str, Array], context: str = "") -> str:
    digest = hashlib.sha256(context.encode())
    for name, given in values.items():
        is_a_sequence = isinstance(given, list)
        array = np.asarray(digest_of({str(n): it for n, it in enumerate(given)}) if is_a_sequence else given)
        # An array of objects, such as strings, holds only their addresses.
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        digest.update(repr((name, array.shape, array.dtype.name)).encode() + content)
    return digest.hexdigest()
