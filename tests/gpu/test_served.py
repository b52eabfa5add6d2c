"""Noise, decoders and programs on a real GPU."""

import numpy as np
import onnx

import trtbisect
from tests.accuracy.test_half_precision import INPUTS, NORM, network
from tests.accuracy.test_noise import LARGE, overflowing
from tests.hard_models import normal, parsed
from tests.repair.test_decoders import CACHED, PROMPT, WEIGHTS

CALIBRATING = """
import numpy as np, tensorrt
from polygraphy.backend import trt
batches = [{"x": np.random.default_rng(seed).standard_normal((1, 8, 16, 16), np.float32)} for seed in range(4)]
sources = [source for source in tensorrt.TacticSource.__members__.values() if source.name != "CUDNN"]
config = trt.CreateConfig(int8=True, calibrator=trt.Calibrator(batches), tactic_sources=sources)
trt.engine_bytes_from_network(trt.network_from_onnx_path("model.onnx"), config)
"""


def fixed(proto, inputs, folder, python, flags):
    onnx.save(proto, folder / "model.onnx")
    np.savez(given := folder / "inputs.npz", **inputs)
    return trtbisect.fix(folder / "model.onnx", flags, output=folder / "out", python=python, load_inputs=given).report[
        "fix"
    ]


def test_an_engine_with_noise_is_checked_through_its_twin(tmp_path, gpu_python, gpu_flags):
    checked = fixed(overflowing(), LARGE, tmp_path, gpu_python, ["--fp16", *gpu_flags])["checked"]
    assert (checked["by"], checked["passed"], "through a twin" in checked["summary"]) == ("engine", True, True)


def test_a_decoder_runs_for_several_steps_from_its_prompt(tmp_path, gpu_python, gpu_flags):
    checked = fixed(parsed(CACHED, 17, w=WEIGHTS[0]), {"x": PROMPT["x"]}, tmp_path, gpu_python, gpu_flags)["checked"]
    assert (checked["by"], checked["passed"], "7 steps" in checked["summary"]) == ("engine", True, True)


def test_the_fp32_engine_stands_for_a_model_with_a_plugin(tmp_path, gpu_python, gpu_flags, on_8_5):
    proto = network(f"{NORM.replace('unit', 'scaled')} unit = CustomGeluPluginDynamic<type_id=0>(scaled)")
    report = fixed(proto, INPUTS, tmp_path, gpu_python, ["--fp16", *gpu_flags])
    rows = {row["name"]: row for row in report["candidates"]}
    assert (rows["fp16"]["right"], rows["mixed"]["right"]) == (False, True), rows
    assert rows["mixed"]["deviation"] < 0.02 and rows["mixed"]["milliseconds"]


def test_a_program_with_a_calibrator_is_captured(tmp_path, monkeypatch, gpu_python):
    monkeypatch.chdir(tmp_path)
    text = "g (float[1,8,16,16] x) => (float[1,8,14,14] y) { c = Conv(x, w) y = Relu(c) }"
    onnx.save(parsed(text, 17, w=normal(8, 8, 3, 3)), "model.onnx")
    report = trtbisect.reduce(None, command=[gpu_python, "-c", CALIBRATING], output="out").report
    (cache,) = (flag.partition("=")[2] for flag in report["captured"]["flags"] if flag.startswith("--calib="))
    assert report["status"] == "builds" and "x: " in (tmp_path / cache).read_text()
