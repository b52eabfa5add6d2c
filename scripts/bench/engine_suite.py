"""`trtbisect fix` on a GPU, with its engines judged by Polygraphy on inputs that `fix` has not seen."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from models.vision import NETWORKS
from scripts.bench.fix_conformance import conformance_examples
from scripts.bench.setup import Setup
from scripts.bench.table import head, row

_HERE = Path(__file__).parent
_FLAGS = ["--tacticSources=-CUDNN"]
_RIGHT = 0.02
"""TF32 is on, as it is by default."""


@dataclass(frozen=True)
class EngineCase:
    model: Path
    inputs: Mapping[str, Any]
    expected: Sequence[Any]
    flags: Sequence[str] = ()


class EngineEnd(NamedTuple):
    status: str
    builds: int
    seconds: float
    deviation: float | None
    """None without an engine, or if Polygraphy cannot run it."""


def engines(setup: Setup) -> bool:
    """Models whose engines on TensorRT 8.5 are wrong or missing without `fix`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = [*conformance_cases(folder, setup), *vision_cases(folder, setup)]
        with ThreadPoolExecutor(setup.jobs or 1) as pool:
            ends = list(pool.map(lambda case: fix_and_judge(case, setup.classic_python), cases))
    head("Model", "Ends", "Builds", "Seconds", "Deviation")
    for case, end in zip(cases, ends, strict=True):
        row(case.model.stem, end.status, end.builds, f"{end.seconds:.0f}", end.deviation)
    print(f"\n{dict(Counter(end.status for end in ends))}")
    return not any(end.deviation and end.deviation > _RIGHT for end in ends)


def conformance_cases(folder: Path, setup: Setup) -> list[EngineCase]:
    names = set(setup.chosen((_HERE / "wrong_on_8_5.txt").read_text().split()))
    return [EngineCase(it.path, it.inputs, it.expected) for it in conformance_examples(folder) if it.name in names]


def vision_cases(folder: Path, setup: Setup) -> list[EngineCase]:
    cases, inputs = [], {"x": np.random.default_rng(setup.seed).standard_normal((1, 3, 224, 224), np.float32)}
    for name in setup.chosen(NETWORKS):
        subprocess.run([setup.torch_python, "-m", "models.vision", folder, name], check=True, capture_output=True)
        path = folder / f"{name}.onnx"
        cases.append(EngineCase(path, inputs, onnxruntime.InferenceSession(path).run(None, inputs)))
    return cases


def fix_and_judge(case: EngineCase, python: str) -> EngineEnd:
    folder = case.model.with_suffix("")
    flags = [*_FLAGS, *case.flags, f"--saveEngine={folder / 'model.engine'}", "--python", python, "--jobs=1"]
    command = [sys.executable, "-m", "trtbisect", "fix", str(case.model), *flags, "-o", str(folder), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        return EngineEnd(f"error: {done.stderr[-600:]}", 0, 0, None)
    report, found = json.loads(done.stdout), None
    if report["status"] in ("builds", "fixed"):
        np.savez(folder / "inputs.npz", **case.inputs)
        subprocess.run([python, _HERE / "polygraphy_runner.py", folder], capture_output=True)
    if (folder / "outputs.npz").exists():
        names, actual = onnx.load(case.model, load_external_data=False).graph.output, np.load(folder / "outputs.npz")
        found = max(_deviation(actual[it.name], truth) for it, truth in zip(names, case.expected, strict=True))
    return EngineEnd(report["status"], report["stats"]["builds"], report["stats"]["seconds"], found)


def _deviation(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape and (expected.ndim or actual.size != 1):
        return np.inf
    actual, expected = actual.astype(float).ravel(), expected.astype(float).ravel()
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    return float(np.abs(actual - expected)[finite].max(initial=0) / (np.abs(expected[finite]).max(initial=0) or 1))
