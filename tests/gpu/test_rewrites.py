"""An engine for each rewrite, run by Polygraphy."""

import numpy as np
import pytest

from scripts.bench.engine_suite import EngineCase, fix_and_judge
from tests.fixes.test_every_rewrite import REWRITES, delivered
from tests.graph.conftest import indexed, runtime  # noqa: F401
from tests.rewrite_examples import EXAMPLES


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_engine_of_a_rewritten_model_is_right(name, gpu_python, gpu_flags, indexed, runtime, tmp_path):  # noqa: F811
    example, path = EXAMPLES[name](np.random.default_rng(0)), tmp_path / "rewritten.onnx"
    delivered(name, indexed(example.model, example.flags), False, runtime, path)
    case = EngineCase(path, example.inputs, [example.expected], [*gpu_flags, *example.flags, "--noTF32"])
    (end,) = fix_and_judge([case], str(gpu_python))
    assert end.status in ("builds", "fixed")
    assert end.deviation <= (1e-3 if REWRITES[name].exact else 0.02)
