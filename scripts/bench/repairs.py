"""Times `trtbisect fix`, and checks what it gives with tools that share none of its code."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from scripts.bench.contest import LEAN_CHECK, timed


class Measured(NamedTuple):
    status: str
    steps: int
    builds: int
    seconds: float
    build_seconds: float | None
    """Of the fixed model in a new process. None if there is none, or it does not build."""


def measure_fix(model: Path, arguments: Sequence[str], output: Path) -> Measured:
    seconds, _ = timed([sys.executable, "-m", "trtbisect", "fix", str(model), *arguments, "-o", str(output)])
    report = json.loads((output / "report.json").read_text())
    build_seconds = None
    if report["status"] == "fixed":
        flags = report["fix"]["stages"][0]["flags"]
        took, build = timed([sys.executable, LEAN_CHECK, str(output / "fixed.onnx"), *flags])
        build_seconds = None if build.returncode else took
    return Measured(report["status"], len(report["fix"]["steps"]), report["stats"]["builds"], seconds, build_seconds)


def deviation(original: Path, fixed: Path, sets: Sequence[Mapping[str, Any]]) -> float:
    """Relative to each output's largest value. The fixed model ignores the inputs that were frozen."""
    sessions, gaps = [onnxruntime.InferenceSession(str(path)) for path in (original, fixed)], []
    for inputs in sets:
        expected, got = (one.run(None, {it.name: inputs[it.name] for it in one.get_inputs()}) for one in sessions)
        gaps += [
            np.abs(first - second).max() / np.abs(first).max() if first.shape == second.shape else np.inf
            for first, second in zip(expected, got, strict=True)
        ]
    return float(max(gaps))
