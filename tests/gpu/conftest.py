"""These tests need an NVIDIA GPU, and most need classic TensorRT.

TRTBISECT_GPU_PYTHON names the interpreter that has it, and TRTBISECT_GPU_TRTEXEC its trtexec.
TRTBISECT_GPU_FLAGS adds flags to every build.
"""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from trtbisect.builders.worker.facts import gpus


def named_by(variable, what):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not gpus():
        pytest.skip("there is no usable NVIDIA GPU")


@pytest.fixture(scope="session")
def gpu_python():
    return named_by("TRTBISECT_GPU_PYTHON", "an interpreter that has classic TensorRT")


@pytest.fixture(scope="session")
def gpu_flags():
    return shlex.split(os.environ.get("TRTBISECT_GPU_FLAGS", ""))


@pytest.fixture(scope="session")
def gpu_trtexec():
    return named_by("TRTBISECT_GPU_TRTEXEC", "the trtexec of the same release")


@pytest.fixture(scope="session")
def on_8_5(gpu_python):
    version = subprocess.check_output([gpu_python, "-c", "import tensorrt; print(tensorrt.__version__)"], text=True)
    if not version.startswith("8.5."):
        pytest.skip("these models fail on TensorRT 8.5")
