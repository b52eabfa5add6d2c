"""One failing model, reduced by trtbisect and by Polygraphy."""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from models.cases import Case
from models.haystack import shape_flags
from trtbisect.graph.protos import count_nodes

LEAN_CHECK = str(Path(__file__).with_name("lean_check.py"))
_POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"
_SIGNALS = {"SIGSEGV": -signal.SIGSEGV, "TIMEOUT": -signal.SIGALRM}


@dataclass(frozen=True)
class Score:
    nodes: int | None
    """None when there is no file that fails for the case's cause."""
    builds: int
    seconds: float

    def __str__(self) -> str:
        return f"{'none' if self.nodes is None else self.nodes} | {self.builds} | {self.seconds:.1f}"


@dataclass(frozen=True)
class Contest:
    model: Path
    case: Case
    python: str
    folder: Path

    def floor(self) -> float:
        """One failing build of the whole model in a new process, which no reducer can go without."""
        seconds, result = timed(self._check(self.model))
        if not self._shows_cause(result):
            raise RuntimeError(f"{self.model} does not fail for its cause:\n{result.stdout[-2000:]}")
        return seconds

    def trtbisect(self, *extra: str, shapes: bool = True) -> Score:
        flags = [*self.case.flags, *(shape_flags(onnx.load(self.model, load_external_data=False)) if shapes else [])]
        output = Path(tempfile.mkdtemp(dir=self.folder))
        builder = [] if any(flag.startswith("--trtexec=") for flag in extra) else [f"--python={self.python}"]
        command = [sys.executable, "-m", "trtbisect", str(self.model), *flags, *builder]
        seconds, result = timed([*command, "-o", str(output), *extra])
        if result.returncode:
            print(result.stdout, file=sys.stderr)
            return Score(None, 0, seconds)
        report = json.loads((output / "report.json").read_text())
        _, replay = timed([self.python, str(output / "repro.py")])
        reproduces = "timed out" in replay.stdout if self.case.cause == "TIMEOUT" else self._shows_cause(replay)
        return Score(report["repro"]["nodes"] if reproduces else None, report["stats"]["builds"], seconds)

    def polygraphy(self) -> Score:
        """At its best: bisecting, told the cause, and with the lean check."""
        cause, reduced = self.case.cause, self.folder / "polygraphy.onnx"
        told = [f"--fail-code={_SIGNALS[cause]}"] if cause in _SIGNALS else [f"--fail-regex={cause}"]
        command = [sys.executable, "-c", _POLYGRAPHY, "debug", "reduce", str(self.model), "-o", str(reduced)]
        seconds, result = timed(
            [*command, "--mode=bisect", *told, "--check", *self._check("polygraphy_debug.onnx")], self.folder
        )
        reproduces = reduced.exists() and self._shows_cause(timed(self._check(reduced))[1])
        builds = result.stdout.count("Running check command")
        return Score(count_nodes(onnx.load(reduced)) if reproduces else None, builds, seconds)

    def _check(self, model: Path | str) -> list[str]:
        return [self.python, LEAN_CHECK, str(model), *self.case.flags]

    def _shows_cause(self, result: subprocess.CompletedProcess[str]) -> bool:
        if self.case.cause in _SIGNALS:
            return result.returncode == _SIGNALS[self.case.cause]
        return result.returncode != 0 and re.search(self.case.cause, result.stdout) is not None


def timed(command: Sequence[str], folder: Path | None = None) -> tuple[float, subprocess.CompletedProcess[str]]:
    start = time.perf_counter()
    result = subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    return time.perf_counter() - start, result
