import pytest

from tests.main.conftest import trtbisect  # noqa: F401


@pytest.fixture
def fix(trtbisect):  # noqa: F811
    """The command, on real TensorRT-RTX."""
    return lambda *arguments, **options: trtbisect("fix", *arguments, **options)
