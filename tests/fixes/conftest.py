from tests.graph.conftest import indexed, runtime  # noqa: F401
