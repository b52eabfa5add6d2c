"""The benchmark's suite for `fix --fp16` on a GPU. One build runs at a time, since each times its kernels."""

from __future__ import annotations

import filecmp
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import trtbisect
from scripts.bench.engine_suite import GPU_FLAGS, deviation
from scripts.bench.setup import Setup
from scripts.bench.table import head, row

_NETWORKS = ("t5", "flan-t5", "whisper", "dinov2", "resnet-18", "distilbert")
_REBUILDS = 3
_TOLERANCE, _NOISE = 0.02, 1.1
_BUILDS_TO_THE_FIRST, _BUILDS_TO_THE_END = 3, 5
_DELIVERED = ("fixed.onnx", "build.py", "build.layers.json")
_HERE = Path(__file__).parent


def half_engines(setup: Setup) -> bool:
    """`fix --fp16` on pretrained networks. Its result is built again, and run and timed by Polygraphy."""
    is_met = True
    for name in setup.chosen(_NETWORKS):
        with tempfile.TemporaryDirectory() as folder:
            trial = NetworkTrial(setup.network("pretrained", name), setup.classic_python, Path(folder))
            is_met &= trial.is_quick() & trial.is_right()
    return is_met


class NetworkTrial:
    def __init__(self, model: Path, python: str, folder: Path) -> None:
        self._model, self._python, self._folder = model, python, folder

    def is_quick(self) -> bool:
        start, ready = time.monotonic(), list[float]()
        _run(with_polygraphy(self._python, self._model, self._folder / "fp16.engine", "--fp16"))
        build_seconds = time.monotonic() - start

        def note_the_first(progress: trtbisect.Progress) -> None:
            if not ready and (self._folder / "run/report.json").exists():
                ready.append(progress.seconds)

        report = self._fix("run", progress=note_the_first)
        seconds, candidates = report["stats"]["seconds"], "; ".join(map(_described, report["fix"]["candidates"]))
        first = min([*ready, seconds])
        head("Network", "One fp16 build, s", "A right model after, s", "`fix`, s", "Candidates")
        row(self._model.stem, round(build_seconds), round(first), round(seconds), candidates)
        return bool(first <= _BUILDS_TO_THE_FIRST * build_seconds and seconds <= _BUILDS_TO_THE_END * build_seconds)

    def is_right(self) -> bool:
        """After `is_quick`. If both modes deliver the same files, the same engines stand for both."""
        self._fix("no-run", run=False)
        _run(with_polygraphy(self._python, self._model, self._folder / "fp32.engine", "--noTF32"))
        engines = {"run": self._fresh_engines("run")}
        engines["no-run"] = engines["run"] if self._deliver_the_same() else self._fresh_engines("no-run")
        measured = self._measured()
        (_, fp32), plain, is_right = measured["fp32.engine"], measured["fp16.engine"], True
        head("Network", "Mode", "Chosen", "Deviation on other inputs", "ms", "fp32, ms", "Plain fp16")
        for mode, names in engines.items():
            deviations, times = zip(*map(measured.__getitem__, names), strict=True)
            candidates = json.loads((self._folder / mode / "report.json").read_text())["fix"]["candidates"]
            chosen = next(it["name"] for it in candidates if it["chosen"])
            figures = ", ".join(f"{it:.2%}" for it in deviations), ", ".join(f"{it:.2f}" for it in times)
            row(self._model.stem, mode, chosen, *figures, f"{fp32:.2f}", f"{plain[0]:.2%}, {plain[1]:.2f} ms")
            is_right &= all(it <= _TOLERANCE for it in deviations) and max(times) <= _NOISE * fp32
        return is_right

    def _fix(self, mode: str, **options: Any) -> Any:
        options |= {"python": self._python, "load_inputs": self._model.with_suffix(".a.npz")}
        return trtbisect.fix(self._model, ["--fp16", *GPU_FLAGS], output=self._folder / mode, **options).report

    def _deliver_the_same(self) -> bool:
        pairs = ((self._folder / "run" / name, self._folder / "no-run" / name) for name in _DELIVERED)
        return all(a.exists() == b.exists() and (not a.exists() or filecmp.cmp(a, b, shallow=False)) for a, b in pairs)

    def _fresh_engines(self, mode: str) -> list[str]:
        """From the printed command, with no timing cache. Where there are pins, also from the function to copy."""
        script, names = self._folder / mode / "build.py", [f"{mode}.{number}.engine" for number in range(_REBUILDS)]
        for name in names:
            _run([self._python, str(script), str(self._folder / name)])
        if script.with_suffix(".layers.json").exists():
            names.append(f"{mode}.function.engine")
            model, engine = script.with_name("fixed.onnx"), self._folder / names[-1]
            _run(with_polygraphy(self._python, model, engine, f"--function={script}"))
        return names

    def _measured(self) -> dict[str, tuple[float, float]]:
        """The deviation and the milliseconds of each engine, on inputs that `fix` did not get."""
        others, engines = self._model.with_suffix(".b.npz"), list(self._folder.glob("*.engine"))
        _run([self._python, str(_HERE / "polygraphy_timer.py"), str(others), *map(str, engines)])
        session = onnxruntime.InferenceSession(self._model)
        expected, output = session.run(None, dict(np.load(others)))[0], session.get_outputs()[0].name
        results = {engine.name: np.load(f"{engine}.npz") for engine in engines}
        return {name: (deviation(it[output], expected), float(it["milliseconds"])) for name, it in results.items()}


def with_polygraphy(python: str, model: Path, engine: Path, *flags: str) -> list[str]:
    return [python, str(_HERE / "polygraphy_builder.py"), str(model), str(engine), *flags]


def _described(candidate: dict[str, Any]) -> str:
    figure = candidate["remark"] or (
        f"{candidate['milliseconds']:.2f} ms" if candidate["milliseconds"] else "not timed"
    )
    return f"**{candidate['name']}** {figure}" if candidate["chosen"] else f"{candidate['name']} {figure}"


def _run(command: list[str]) -> None:
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        raise RuntimeError(f"{command[:4]} failed:\n{ran.stdout[-2000:]}{ran.stderr[-2000:]}")
