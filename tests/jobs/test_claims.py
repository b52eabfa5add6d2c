"""Models on which a plausible repro, blame or workaround is wrong, on real TensorRT-RTX."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from models import kernels
from models.parts import const, model, node, value, weights
from tests import traps
from tests.diagnosis.test_workarounds import builds
from tests.fake import ops


def run_on(trtbisect, trap, *more):
    proto, flags = trap
    return trtbisect(proto, *flags, *more)


def results(path, inputs):
    return onnxruntime.InferenceSession(str(path)).run(None, inputs)


@pytest.mark.parametrize(
    ("trap", "inputs"),
    [
        (traps.if_on_a_multiple, {"x": np.ones((9, 4), "f"), "z": np.ones(4, "f")}),
        (traps.pad_to_a_multiple, {"x": np.ones((9, 4), "f")}),
        (traps.guarded_gather, {"x": np.ones((2, 4), "f"), "index": np.array(7), "z": np.ones(4, "f")}),
    ],
)
def test_a_verified_workaround_is_right_between_the_points_of_the_profile(trap, inputs, trtbisect):
    ran = run_on(trtbisect, trap())
    assert (ran.code, bool(ran.report["matrix"])) == (0, True)
    for workaround in filter(lambda each: each["model"], ran.report["workarounds"]):
        pairs = zip(results("model.onnx", inputs), results(ran.folder / workaround["model"], inputs), strict=False)
        assert all(np.array_equal(*pair) for pair in pairs), workaround["description"]


def test_half_precision_is_offered_only_with_the_nodes_that_keep_the_results(trtbisect):
    proto, flags = traps.constant_beyond_fp16()
    ran = run_on(trtbisect, (proto, flags))
    (offered,) = [each for each in ran.report["workarounds"] if "fp16" in each["description"]]
    inputs = {"x": np.random.default_rng(0).standard_normal((16, 64), np.float32)}
    (expected,), (actual,) = (
        ReferenceEvaluator(each).run(None, inputs) for each in (proto, str(ran.folder / offered["model"]))
    )
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize("width", [16, 24])
def test_a_repro_builds_at_the_shapes_at_which_its_model_does(width, trtbisect):
    ran = run_on(trtbisect, traps.baked_batch(width))
    (name,) = [each.name for each in onnx.load(ran.folder / "repro.onnx").graph.input]
    assert builds(ran.folder / "repro.onnx", [f"--{bound}Shapes={name}:1x{width}" for bound in ("min", "opt", "max")])
    assert (ran.report["at_fault"], "send" in ran.summary) == ("model", False)
    assert ran.report["thresholds"] == [{"quantity": "maximum of n", "builds_at": 1, "fails_at": 2, "on": "model"}]


def test_a_repro_is_valid_where_its_model_is(trtbisect):
    ran = run_on(trtbisect, traps.reshape_that_cannot_divide(), "--no-workarounds")
    onnx.checker.check_model(ran.folder / "repro.onnx", full_check=True)
    (name,) = [each.name for each in onnx.load(ran.folder / "repro.onnx").graph.input]
    assert results(ran.folder / "repro.onnx", {name: np.ones((5, 3, 4), "f")})[0].shape == (12, 5)


def test_the_blame_for_a_shape_stays_with_the_node_that_the_error_names(trtbisect):
    nodes = [node("STFT", "x step _ length", "frames"), node("Transpose", "frames", "t", perm=[0, 3, 1, 2])]
    constants = [const("step", 4), const("length", 16), weights("kernel", [2, 2, 3, 3])]
    proto = model(
        [*nodes, node("Conv", "t kernel", "y")],
        [value("x", "FLOAT", [1, "n", 1])],
        [value("y", "FLOAT", [None] * 4)],
        constants,
    )
    report = trtbisect(proto, "--no-workarounds").report
    assert report["failure"]["layer"] in [each["name"] for each in report["repro"]["node_list"]]
    assert report["at_fault"] == "flags"


def test_shapes_left_at_1_get_flags_that_were_built(trtbisect):
    ran = run_on(trtbisect, traps.no_shapes_given())
    (workaround,) = ran.report["workarounds"]
    assert (ran.report["at_fault"], workaround["model"], "send" in ran.summary) == ("flags", None, False)
    assert builds("model.onnx", workaround["flags"])


def lone_div():
    io = [[value(name, "FLOAT", [3, 4])] for name in "xy"]
    return model([node("Div", "x two", "y")], *io, [const("two", [2], "FLOAT")]), ["--refit"]


@pytest.mark.parametrize(
    ("trap", "at_fault", "phrase"),
    [
        (traps.mixed_integer_types(), "model", "invalid ONNX"),
        (lone_div(), "machine", "needs a GPU"),
        ((kernels.nonzero(), []), "unsupported", "trtbisect fix"),
        ((kernels.reshape_into_loop(), []), "tensorrt", "; send "),
        ((kernels.attention_workspace(), ["--workspace=16"]), "flags", "workspace"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_who_is_at_fault(trap, at_fault, phrase, trtbisect, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = run_on(trtbisect, trap, "--no-workarounds")
    assert (ran.report["at_fault"], phrase in ran.summary) == (at_fault, True)
    assert ("; send " in ran.summary) == (at_fault == "tensorrt")


def after_a_fusion(operator):
    """The fusion's first input is an integer, and its output is not."""
    fusion = node(operator, "ids _ words places _ gain gain", "e mask", domain="com.microsoft")
    constants = [weights("words", [9, 4]), weights("places", [9, 4]), weights("gain", [4]), weights("w", [4, 4])]
    nodes = [fusion, node("MatMul", "e w", "m"), node("Relu", "m", "y")]
    proto = model(nodes, [value("ids", "INT32", [1, "n"])], [value("y", "FLOAT", [1, "n", 4])], constants, 17)
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto


@pytest.mark.parametrize("operator", ["EmbedLayerNormalization", "NobodyKnowsThis"])
@pytest.mark.parametrize("flag", ["--noTF32", "--fp16"])
def test_a_cut_invents_no_type_and_no_fault(operator, flag, trtbisect):
    ran = trtbisect(after_a_fusion(operator), "--shapes=ids:1x5", flag, "--all", "--no-workarounds")
    assert (ran.code, ops(onnx.load(ran.folder / "repro.onnx")), ran.report["other_faults"]) == (0, [operator], [])
    assert ("--all stopped" in ran.summary) == (operator == "NobodyKnowsThis")


def test_a_culprit_in_a_function_has_the_name_that_the_model_gives_it(trtbisect):
    ran = run_on(trtbisect, traps.deconv_in_a_function(), "--no-workarounds")
    assert [each["name"] for each in ran.report["repro"]["node_list"]] == ["ConvTranspose_b"]


def test_a_wrong_interpreter_costs_no_finished_bundle(trtbisect):
    trtbisect(kernels.nonzero(), "--no-workarounds")
    before = {name: Path("out", name).read_bytes() for name in ("bundle.zip", "report.json", "repro.onnx")}
    ran = trtbisect(kernels.nonzero(), "--python=/bin/false")
    assert (ran.code, "the run before" in ran.summary) == (4, True)
    assert {name: Path("out", name).read_bytes() for name in before} == before


def test_another_model_that_stops_early_gets_its_own_report_and_loses_nothing(trtbisect):
    first = trtbisect(kernels.nonzero(), "--no-workarounds").report
    ran = trtbisect(kernels.dilated_deconv(), "--budget=0.001")
    assert (ran.code, ran.report["status"], ran.report["repro"]) == (5, "partial", None)
    assert not Path("out/bundle.zip").exists() and Path("out/private/earlier/bundle.zip").exists()
    assert json.loads(Path("out/private/earlier/report.json").read_text()) == first


def packed(ran):
    with zipfile.ZipFile(ran.folder / "bundle.zip") as bundle:
        return b"".join(map(bundle.read, bundle.namelist())).lower()


@pytest.mark.parametrize("domain", ["com.microsoft", "", "trt.plugins"])
def test_a_private_operator_in_a_public_domain_is_anonymous(domain, trtbisect):
    proto, flags = traps.private_operator(domain)
    ran = trtbisect(proto, *flags, "--no-workarounds")
    assert (ran.code, b"acme" in packed(ran)) == (0, False)


@pytest.mark.parametrize(
    "path",
    [
        *("/nfs/team/secret/net.py", r"c:\users\x secret\a.py", r"\\secret\share\a b\m.ipynb", "D:/secret work/a.py"),
        *("/vault/my secret nets/v2/train.py", "/gpfs/secret/runs", "/Volumes/Secret Disk/net.py"),
    ],
)
def test_a_plain_bundle_keeps_no_path_from_a_doc_string(path, trtbisect):
    proto = kernels.dilated_deconv()
    proto.graph.node[0].doc_string = f'File "{path}", line 7\n{path}(12): forward'
    assert b"secret" not in packed(trtbisect(proto, "--no-workarounds"))


def test_a_pasted_command_loses_fp16_beside_strong_typing_as_in_trtexec(trtbisect):
    onnx.save(kernels.fp32_attention_op(), "m.onnx")
    flags = ["--stronglyTyped", "--fp16", "--no-workarounds"]
    pasted = trtbisect("trtexec", "--onnx=m.onnx", *flags)
    assert (pasted.code, pasted.report["precision"], "--fp16 is dropped" in pasted.summary) == (0, None, True)
    banner = "&&&& RUNNING TensorRT.trtexec [TensorRT v100300] # trtexec --onnx=m.onnx --stronglyTyped --fp16"
    Path("log").write_text(banner)
    assert trtbisect("--from-log=log", "--no-workarounds").report["flags"] == []
    assert trtbisect("m.onnx", *flags).code == 3, "typed by hand, it asks for a model in fp16"
