"""These tests need an NVIDIA GPU, and most need classic TensorRT.

TRTBISECT_GPU_PYTHON names the interpreter that has it, and TRTBISECT_GPU_FLAGS adds flags to every build.
"""

import os
import shlex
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
