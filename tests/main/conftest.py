import json
import re
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from models.cases import CASES
from models.haystack import haystack, shape_flags
from models.kernels import KERNELS
from trtbisect.cli.app import run


@dataclass
class Ran:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def summary(self):
        return re.sub(r"\s+", " ", self.out)


@pytest.fixture
def trtbisect(tmp_path, capsys, monkeypatch):
    """Runs the command line in a scratch folder. A ModelProto among the arguments is saved as model.onnx."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, output="out"):
        words = []
        for argument in arguments:
            if isinstance(argument, onnx.ModelProto):
                onnx.save(argument, argument := "model.onnx")
            words.append(str(argument))
        code = run([*words, "-o", output])
        return Ran(code, *capsys.readouterr(), tmp_path / output)

    return command


@pytest.fixture
def planted(rtx):
    """A case's model and arguments, in a haystack of so many blocks or alone."""

    def arguments(name, blocks):
        case = CASES[name]
        model = haystack([name], blocks, seed=3) if blocks and not case.alone else KERNELS[name]()
        python = [] if case.release == "1.7" else ["--python", rtx(case.release)]
        return [model, *case.flags, *shape_flags(model), *python]

    return arguments
