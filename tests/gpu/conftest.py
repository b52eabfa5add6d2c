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


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not gpus():
        pytest.skip("there is no usable NVIDIA GPU")


@pytest.fixture(scope="session")
def gpu_python():
    if "TRTBISECT_GPU_PYTHON" not in os.environ:
        pytest.skip("set TRTBISECT_GPU_PYTHON to an interpreter that has classic TensorRT")
    return Path(os.environ["TRTBISECT_GPU_PYTHON"])


@pytest.fixture(scope="session")
def gpu_flags():
    return shlex.split(os.environ.get("TRTBISECT_GPU_FLAGS", ""))


@pytest.fixture(scope="session")
def gpu_trtexec():
    if "TRTBISECT_GPU_TRTEXEC" not in os.environ:
        pytest.skip("set TRTBISECT_GPU_TRTEXEC to the trtexec of the same release")
    return Path(os.environ["TRTBISECT_GPU_TRTEXEC"])


@pytest.fixture(scope="session")
def on_8_5(gpu_python):
    version = subprocess.check_output([gpu_python, "-c", "import tensorrt; print(tensorrt.__version__)"], text=True)
    if not version.startswith("8.5."):
        pytest.skip("these models fail on TensorRT 8.5")
