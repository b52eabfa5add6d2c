import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def rtx():
    """Maps an older TensorRT-RTX release, such as "1.6", to an interpreter that holds only that."""

    def interpreter(release):
        python = Path(os.environ.get("TRTBISECT_TEST_ENVS", ROOT / ".envs")) / f"rtx{release}" / "bin" / "python"
        assert python.exists(), f"{python} is missing: run the tests with scripts/test, which installs it"
        return python

    return interpreter
