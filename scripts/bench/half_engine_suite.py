"""The benchmark's suite for fp16 on a GPU."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import trtbisect
from scripts.bench.engine_suite import GPU_FLAGS, deviation
from scripts.bench.precision_suite import exported
from scripts.bench.setup import Setup
from scripts.bench.table import head, row

_NETWORKS = ("t5", "whisper")
_REBUILDS = 3
_TOLERANCE = 0.02
_MOST_FULL_BUILDS = 5


class Blamed(NamedTuple):
    nodes: list[str]
    build_seconds: float
    """Of the full model, once."""
    cure_seconds: float | None
    """Until the workaround was verified."""
    seconds: float


def half_engines(setup: Setup) -> bool:
    """Pretrained networks whose fp16 engines are wrong: `--accuracy`, and then `fix` with its result built again."""
    columns = ("One build, s", "Workaround after, s", "Whole run, s", "`fix`, s", "Given inputs", "Other inputs")
    head("Network", "The repro", *columns)
    is_right = True
    for name in setup.chosen(_NETWORKS):
        model = exported(setup, name)
        with tempfile.TemporaryDirectory() as folder:
            blame = blamed(model, setup.classic_python, Path(folder, "blamed"))
            seconds, delivered, flags = fixed(model, setup.classic_python, Path(folder, "fixed"))
            given, other = zip(*rebuilt(model, delivered, flags, setup.classic_python), strict=True)
        times = (blame.build_seconds, blame.cure_seconds, blame.seconds, seconds)
        deviations = (", ".join(f"{one:.2%}" for one in column) for column in (given, other))
        row(name, ", ".join(blame.nodes), *(one and round(one) for one in times), *deviations)
        is_quick = blame.cure_seconds is not None and blame.cure_seconds <= _MOST_FULL_BUILDS * blame.build_seconds
        is_right &= is_quick and max(given) <= _TOLERANCE
    return is_right


def blamed(model: Path, python: str, output: Path) -> Blamed:
    cures: list[float] = []

    def note_cure(progress: trtbisect.Progress) -> None:
        if progress.news.startswith("Verified a workaround"):
            cures.append(progress.seconds)

    flags, given = ["--fp16", *GPU_FLAGS], model.with_suffix(".a.npz")
    report = trtbisect.reduce(
        model, flags, output=output, python=python, accuracy=True, load_inputs=given, progress=note_cure
    ).report
    nodes = [node["name"] for node in report["repro"]["node_list"]] if report["repro"] else []
    baseline = report["stats"]["strategies"]["baseline"]
    build_seconds = baseline["build_seconds"] / baseline["builds"]
    return Blamed(nodes, build_seconds, min(cures, default=None), report["stats"]["seconds"])


def fixed(model: Path, python: str, output: Path) -> tuple[float, Path, list[str]]:
    """The seconds that it took, and the file and flags to build."""
    start, given = time.monotonic(), model.with_suffix(".a.npz")
    result = trtbisect.fix(model, ["--fp16", *GPU_FLAGS], output=output, python=python, load_inputs=given)
    (stage,) = result.report["fix"]["stages"]
    return time.monotonic() - start, output / stage["model"], stage["flags"]


def rebuilt(
    model: Path, delivered: Path, flags: Sequence[str], python: str, builds: int = _REBUILDS
) -> list[list[float]]:
    """For each new engine, its deviation on the given inputs and on the others."""
    sets, session = [model.with_suffix(f".{key}.npz") for key in "ab"], onnxruntime.InferenceSession(model)
    expected = {inputs.name: session.run(None, dict(np.load(inputs)))[0] for inputs in sets}
    script, output = Path(__file__).with_name("polygraphy_builder.py"), session.get_outputs()[0].name

    def build(_: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([python, script, delivered, folder, *sets, "--", *flags], check=True, stdout=subprocess.PIPE)
            return [deviation(np.load(Path(folder, name))[output], truth) for name, truth in expected.items()]

    with ThreadPoolExecutor(builds) as pool:
        return list(pool.map(build, range(builds)))
