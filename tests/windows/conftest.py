"""These tests use the installed wheel, on Windows or under Wine: `python -m scripts.test_windows`."""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import onnx
import psutil
import pytest

from models.kernels import KERNELS

collect_ignore_glob = [] if sys.platform == "win32" else ["*"]


@dataclass
class Ran:
    code: int
    out: str
    text: str
    """With stderr."""

    @property
    def report(self):
        return json.loads(Path("out/report.json").read_bytes())


@pytest.fixture(autouse=True)
def in_a_folder_of_another_alphabet(tmp_path, monkeypatch):
    (folder := tmp_path / "мои модели & co").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture
def program():
    return str(Path(sys.executable).with_name("trtbisect.exe"))


@pytest.fixture
def trtbisect(program):
    """Its output goes to a pipe, and so is in the system's code page."""

    def run(*arguments):
        ran = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
        assert "Traceback" not in ran.stderr, ran.stderr
        return Ran(ran.returncode, ran.stdout, ran.stdout + ran.stderr)

    return run


@pytest.fixture
def kernel():
    def saved(name, path="model.onnx"):
        onnx.save(KERNELS[name](), path)
        return path

    return saved


@pytest.fixture
def wait_until():
    def wait(condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return found

    return wait


@pytest.fixture
def new_processes():
    """The Python processes that have started since the test did. Wine cannot tell a process's name."""

    def is_python(process):
        try:
            return process.cmdline()[0].endswith("python.exe")
        except (psutil.Error, OSError, IndexError):
            return False

    def running():
        psutil.process_iter.cache_clear()  # Wine soon gives an ended process's number to a new one.
        return set(filter(is_python, psutil.process_iter()))

    before = running()
    yield lambda: list(running() - before)
    for left in running() - before:
        with contextlib.suppress(psutil.NoSuchProcess):
            left.kill()
