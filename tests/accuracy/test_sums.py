"""A matrix product in fp16 may add up in fp16 too. The simulation allows for that where an engine may show it."""

from contextlib import closing

import numpy as np
import onnx
import pytest

import trtbisect
from tests.hard_models import parsed
from tests.standin_runtime import OnnxRuntimeBuilder
from trtbisect.accuracy.rounding import rounded
from trtbisect.graph.loader import load_graph
from trtbisect.graph.weights import WeightStore
from trtbisect.jobs import api
from trtbisect.trials.runtime import Runtime


def summed_in_fp16(left, right):
    total = np.zeros((len(left), right.shape[1]), np.float16)
    for start in range(0, len(right), 16):
        total = (total + left[:, start : start + 16].astype("f") @ right[start : start + 16].astype("f")).astype("e")
    return total.astype("f")


@pytest.mark.parametrize("terms", [16, 256, 1536, 8192])
@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_the_simulated_error_is_that_of_a_running_sum(operator, terms, tmp_path):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype("e") for shape in ((32, terms), (terms, 32)))
    fed, weight, last = (x, w, "") if operator == "MatMul" else (x[..., None], w.T[..., None], ",1")
    text = f"g (float16[32,{terms}{last}] x) => (float16[32,32{last}] y) {{ y = {operator}(x, w) }}"
    onnx.save(parsed(text, 17, w=weight), tmp_path / "model.onnx")
    graph, _ = load_graph(tmp_path / "model.onnx", WeightStore(tmp_path), ())
    with closing(Runtime()) as runtime:
        simulated = runtime.run(rounded(graph, sums_too=True), {"x": fed.astype("f")}).outputs["y"].reshape(32, 32)
    exact = x.astype("d") @ w.astype("d")
    assert 0.6 < np.std(simulated - exact) / np.std(summed_in_fp16(x, w) - exact) < 1.6


class SummingInFp16(OnnxRuntimeBuilder):
    """For the model below only."""

    def compute(self, proto, inputs, settings):
        (product,) = (node for node in proto.graph.node if node.name == "long")
        is_stored_in_fp16 = any(it.name == product.input[1] and it.data_type == 10 for it in proto.graph.initializer)
        is_narrow = is_stored_in_fp16 or (settings.fp16 and ("long", "fp32") not in settings.layer_precisions)
        total = (summed_in_fp16 if is_narrow else np.matmul)(inputs["x"], WEIGHTS["w"])
        return {"y": (total - WEIGHTS["offset"]) @ WEIGHTS["v"]}


WEIGHTS = {
    "w": np.random.default_rng(1).uniform(0, 1.4, (4096, 8)).astype("f"),
    "offset": np.float32(1380),
    "v": np.tile(np.eye(8, dtype="f"), 1024),  # Enough work to gain from fp16.
}


@pytest.mark.parametrize("strongly_typed", [False, True])
def test_a_long_sum_that_matters_stays_in_fp32_and_the_rest_in_fp16(strongly_typed, tmp_path, monkeypatch):
    text = "g (float[4,4096] x) => (float[4,8192] y) { h = MatMul(x, w) rest = Sub(h, offset) y = MatMul(rest, v) }"
    proto = parsed(text, 17, **WEIGHTS)
    for node, name in zip(proto.graph.node, ["long", "difference", "short"], strict=True):
        node.name = name
    onnx.save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=np.random.default_rng(2).random((4, 4096), "f"))
    builder = SummingInFp16(strongly_typed)
    monkeypatch.setattr(api, "_builder_for", lambda _: builder)
    result = trtbisect.fix(
        tmp_path / "model.onnx", ["--fp16"], output=tmp_path / "out", load_inputs=tmp_path / "in.npz"
    )
    report = result.report["fix"]
    assert (report["status"], report["checked"]["by"], report["checked"]["passed"]) == ("fixed", "engine", True)
    assert {node["name"] for node in report["fp32_nodes"]} - {"difference"} == {"long"}
    wrong_engines = [it for it in report["candidates"] if it["milliseconds"] and not it["right"]]
    assert bool(wrong_engines) is strongly_typed, "under the flag, the first choice allows for it"
