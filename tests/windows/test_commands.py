"""Each command ends on Windows as it does on Linux."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import models

MODELS = Path(models.__file__).parent
HEAD = '<ir_version: 10, opset_import: ["" : 18]>'


def saved(text, path="model.onnx", **weights):
    proto = onnx.parser.parse_model(HEAD + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.save(proto, path)
    return proto


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


def test_the_demo(trtbisect):
    ran = trtbisect(MODELS / "example.onnx", "--fp16", "-o", "out")
    repro = ran.report["repro"]
    assert (ran.code, repro["nodes"], repro["minimal"], ran.report["at_fault"]) == (0, 4, True, "tensorrt")
    assert [each["model"] for each in ran.report["workarounds"]] == ["private/workarounds/1.onnx", None]
    assert not Path("out/private/work").exists()
    with zipfile.ZipFile("out/bundle.zip") as bundle:
        texts = [bundle.read(name).decode() for name in bundle.namelist() if not name.endswith(".onnx")]
    assert not [text for text in texts if "модели" in text or "café" in text]
    explained = trtbisect("explain", "out/build.log", "--json")
    assert json.loads(explained.text)["cause"] == ran.report["repro"]["failure"]["cause"]


@pytest.mark.short
def test_a_segfault_has_its_code_and_its_module(trtbisect, kernel):
    ran = trtbisect(kernel("reshape_into_loop", "сеть.onnx"), "--no-workarounds", "-o", "out")
    assert (ran.code, ran.report["repro"]["nodes"], ran.report["failure"]["kind"]) == (0, 2, "crash")
    assert ran.report["at_fault"] == "tensorrt"
    cause = ran.report["failure"]["cause"]
    assert re.fullmatch(r"SIGSEGV \(exception 0xC0000005\) at tensorrt_rtx_\w+\.dll\+0x\w+", cause)
    alone = subprocess.run([sys.executable, "out/repro.py"], capture_output=True, text=True)
    assert (alone.returncode, cause.partition(" at ")[2] in alone.stderr) == (0xC0000005, True)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without an NVIDIA driver")
def test_a_crash_that_comes_from_the_missing_driver_is_no_bug_to_report(trtbisect):
    ports = "(float[1,1,8,8] x, float[2,4] boxes, int64[2] at) => (float[2,1,1,1] y)"
    saved(f"g {ports} {{ y = RoiAlign<sampling_ratio=2>(x, boxes, at) }}")
    ran = trtbisect("model.onnx", "--no-workarounds", "-o", "out")
    assert (ran.report["failure"]["kind"], ran.report["at_fault"]) == ("crash", "unknown")
    assert "probably comes from the missing GPU" in ran.report["next_step"]
    assert trtbisect("fix", "model.onnx", "-o", "fixed").code == 0
    assert not Path("fixed/bugs").exists()


@pytest.mark.short
def test_an_error_in_onnxruntime_is_read_although_it_prints_in_utf16(trtbisect):
    saved("g (float[4] x, int64[1] at) => (float[1] y) { y = GatherElements(x, at) }")
    np.savez("in.npz", x=normal(4), at=np.array([9]))
    ran = trtbisect("fix", "model.onnx", "--load-inputs", "in.npz", "-o", "out")
    assert "Out of range value in index tensor" in " ".join(ran.text.split())


def test_a_hang(trtbisect, kernel, new_processes):
    ran = trtbisect(kernel("gru_final_state"), "--timeout=8", "--no-workarounds", "-o", "out")
    assert (ran.code, ran.report["repro"]["nodes"], ran.report["failure"]["kind"]) == (0, 1, "timeout")
    assert subprocess.run([sys.executable, "out/repro.py"], capture_output=True).returncode == 124
    assert new_processes() == []


def test_fix_keeps_an_overflow_in_fp32_and_finds_data_files_of_any_name(trtbisect):
    text = """g (float[4,128] x) => (float[4,128] y) { h = MatMul(x, w) p = Mul(h, h) m = ReduceMean(p, last)
        r = Sqrt(m) y = Div(h, r) }"""
    proto = saved(text, w=60 * normal(128, 128), last=np.array([-1]))
    inputs = {"x": normal(4, 128)}
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    onnx.save(proto, "model.onnx", save_as_external_data=True, location="веса.bin")
    np.savez("входы.npz", **inputs)
    assert trtbisect("model.onnx", "-o", "plain").code == 3
    ran = trtbisect("fix", "model.onnx", "--fp16", "--load-inputs", "входы.npz", "-o", "out")
    assert (ran.code, ran.report["fix"]["checked"]["own_inputs"]) == (0, 1)
    assert "overflow" in [node["reason"] for node in ran.report["fix"]["fp32_nodes"]]
    (got,) = onnxruntime.InferenceSession("out/fixed.onnx").run(None, inputs)
    assert np.abs(got - expected).max() < 0.02 * np.abs(expected).max()
    assert not Path("out/private/work").exists()


def test_the_script_of_a_split_runs_and_builds(trtbisect):
    text = "g (float[N,64] x) => (float[M,64] y) { a = MatMul(x, w) b = Unique<axis=0>(a) y = MatMul(b, w) }"
    proto, inputs = saved(text, w=normal(64, 64)), {"x": normal(3, 64)[[0, 1, 0]]}
    assert trtbisect("fix", "model.onnx", "--dim", "N=1:4:8", "--split", "-o", "out").code == 0
    np.savez("in.npz", **inputs)
    subprocess.run([sys.executable, "out/run.py", "in.npz", "got.npz", "--cpu"], check=True, capture_output=True)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(np.load("got.npz")["y"], expected, atol=1e-3)
    build = """import runpy, tensorrt_rtx as trt
script = runpy.run_path("out/run.py")
assert script["build"](trt, trt.Logger(), script["STAGES"][0]).nbytes"""
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)


def test_a_sweep_finds_a_regression(trtbisect, kernel):
    Path("zoo").mkdir()
    for name in ("good", "turns"):
        saved("g (float[4] x) => (float[4] y) { y = Relu(x) }", f"zoo/{name}.onnx")
    Path("sweep.toml").write_text(r"models = ['zoo\*.onnx']")
    assert trtbisect("sweep", "sweep.toml", "-o", "out").code == 0
    kernel("dilated_deconv", "zoo/turns.onnx")
    assert trtbisect("sweep", "sweep.toml", "-o", "out").code == 1
    cells = json.loads(Path("out/sweep.json").read_bytes())["cells"]
    assert [(cell["model"], cell["status"]) for cell in cells] == [
        ("zoo/good.onnx", "builds"),
        ("zoo/turns.onnx", "fails"),
    ]
    assert len(list(Path("out").rglob("bundle.zip"))) == 1 and not Path("out/scratch").exists()


def test_versions_takes_the_folder_of_an_environment(trtbisect, kernel):
    ran = trtbisect("versions", kernel("dilated_deconv"), "--python", sys.prefix, "--json")
    (release,) = json.loads(ran.out)["releases"]
    assert (release["status"], "Dilated Deconv" in release["cause"]) == ("fails", True)


def test_doctor_names_the_dlls(trtbisect):
    found = json.loads(trtbisect("doctor", "--json").text)
    names = [Path(path).name for path in found["tensorrt"]["libraries"]]
    assert found["healthy"] and any(re.fullmatch(r"tensorrt_rtx_\d+_\d+\.dll", name) for name in names)


BUILD = """import os, sys, tensorrt_rtx as trt
if "--help" in sys.argv:
    sys.exit(print("[TensorRT-RTX v10701] --onnx --skipInference --verbose --memPoolSize"))
folder, name = os.path.split(sys.argv[1].removeprefix("--onnx="))
os.chdir(folder)
builder = trt.Builder(logger := trt.Logger())
network = builder.create_network(0)
parser = trt.OnnxParser(network, logger)
config = builder.create_builder_config()
sys.exit(not (parser.parse_from_file(name) and builder.build_serialized_network(network, config)))
"""


@pytest.mark.parametrize("way", ["--check", "--trtexec"])
def test_another_program_builds_and_crashes(way, trtbisect, kernel, tmp_path):
    """The program is a small one of our own around the real TensorRT-RTX."""
    (script := tmp_path / "build it.py").write_text(BUILD)
    (batch := tmp_path / "tensorrt_rtx.bat").write_text('@"%PYTHON%" "%~dp0build it.py" %*\n@exit /b %errorlevel%\n')
    given = batch.parent if way == "--trtexec" else f'"{sys.executable}" "{script}" {{model}} {{flags}}'
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHON", sys.executable)
        model = kernel("reshape_into_loop", tmp_path / "model.onnx")
        ran = trtbisect(model, way, given, "--no-workarounds", "-o", tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_bytes())
    assert (ran.code, report["repro"]["nodes"], report["failure"]["cause"]) == (0, 2, "SIGSEGV (exception 0xC0000005)")


def test_ssh_is_refused_in_one_line(trtbisect, kernel):
    ran = trtbisect(kernel("nonzero"), "--ssh", "board")
    assert (ran.code, len(ran.text.splitlines()), "does not work from Windows" in ran.text) == (2, 1, True)


def test_bad_input_leaves_no_folder(trtbisect):
    Path("пусто.onnx").touch()
    ran = trtbisect("пусто.onnx", "-o", "out")
    assert (ran.code, "is empty" in ran.text, Path("out").exists()) == (2, True, False)
