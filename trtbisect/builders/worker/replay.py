"""Runs the engine on inputs.npz, and compares its outputs with expected.npz, whose zip comment has the tolerances."""

from __future__ import annotations

import json
import math
import os
import zipfile

from .arrays import Tensor, read_tensors
from .build import Session, say
from .execute import run_engine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def replay(session: Session, plan: Any, settings: dict[str, Any], folder: str, compare: bool) -> bool:
    """Whether the engine runs and, with `compare`, is right."""
    path = os.path.join(folder, "inputs.npz")
    has_inputs = compare or os.path.exists(path)
    if not has_inputs:
        say("trtbisect: there is no inputs.npz, so the inputs are zeros")
    outputs = run_engine(session, plan, settings, read_tensors(path) if has_inputs else {})
    if outputs is None:
        return False
    say("trtbisect: the engine ran")
    if not compare:
        return True
    session.enter("accuracy")
    matches, path = True, os.path.join(folder, "expected.npz")
    with zipfile.ZipFile(path) as archive:
        tolerance = json.loads(archive.comment)
    for name, expected in read_tensors(path).items():
        difference = difference_of(outputs[name], expected, **tolerance) if name in outputs else None
        if difference:
            say(f"[E] Accuracy mismatch: {difference} in output {name}")
            matches = False
    if matches:
        say("trtbisect: its outputs match")
    return matches


def load_data() -> Iterator[dict[str, Any]]:
    """For `polygraphy run --data-loader-script repro.py`. Polygraphy brings NumPy."""
    import numpy

    yield dict(numpy.load(os.path.join(os.path.dirname(os.path.abspath(__file__)), "inputs.npz")))


def difference_of(actual: Tensor, expected: Tensor, atol: float, rtol: float) -> str | None:
    """Polygraphy's rule: a value is wrong when it is outside both tolerances."""
    if [dim for dim in actual.shape if dim != 1] != [dim for dim in expected.shape if dim != 1]:
        return f"shape {list(actual.shape)} instead of {list(expected.shape)}"
    not_finite = wrong = 0
    for value, truth in zip(actual.values(), expected.values()):
        if not math.isfinite(value):
            not_finite += math.isfinite(truth)
        elif not math.isfinite(truth) or abs(value - truth) > max(atol, rtol * abs(truth)):
            wrong += 1
    places = f"of {math.prod(actual.shape)} places"
    if not_finite:
        return f"NaN or Inf at {not_finite} {places}"
    return f"values differ at {wrong} {places} (atol {atol:g}, rtol {rtol:g})" if wrong else None
