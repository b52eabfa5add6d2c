"""`fix --fp16` delivers the fastest candidate that is right, and has one early. Engines that run are stand-ins."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import trtbisect as package
from tests.accuracy.support import error_of, given
from tests.accuracy.test_half_precision import INPUTS, NORM, OTHERS, network
from tests.diagnosis.test_workarounds import builds
from tests.hard_models import normal, parsed
from tests.standin_runtime import OnnxRuntimeBuilder, run_model
from trtbisect.accuracy.near_inputs import near
from trtbisect.builders.base import Ending, Outcome, ParsedTensor
from trtbisect.jobs import api
from trtbisect.trials.meter import Meter, OutOfTime

HEALTHY = "unit = Relu(h)"


@pytest.fixture
def fixed(tmp_path, monkeypatch):
    """The part `fix` of the report."""
    monkeypatch.chdir(tmp_path)

    def start(proto, builder, *sets, flags=("--fp16",), **options):
        onnx.save(proto, "model.onnx")
        (tmp_path / "inputs").mkdir(exist_ok=True)
        for number, inputs in enumerate(sets or [INPUTS]):
            np.savez(f"inputs/{number}.npz", **inputs)
        monkeypatch.setattr(api, "_builder_for", lambda _: builder)
        return package.fix("model.onnx", flags, output="out", load_inputs="inputs", **options).report["fix"]

    return start


def chosen(report):
    (row,) = (row for row in report["candidates"] if row["chosen"])
    return row


class Timed(OnnxRuntimeBuilder):
    def __init__(self, fp32, tf32, half):
        super().__init__()
        self._times = fp32, tf32, half

    def time(self, model, settings):
        return self._times[2 if settings.fp16 else 0 if settings.no_tf32 else 1]


class Drifting(Timed):
    def __init__(self, is_off, *times):
        super().__init__(*times)
        self._is_off = is_off

    def compute(self, proto, inputs, settings):
        factor = np.float32(1.05 if self._is_off(settings) else 1)
        return {name: it * factor for name, it in run_model(proto, inputs).items()}


@pytest.mark.parametrize(
    ("middle", "times", "name", "flags"),
    [
        ([HEALTHY], (1, 0.9, 0.5), "fp16", ["--fp16"]),
        ([HEALTHY], (1, 0.98, 0.96), "fp32", ["--noTF32"]),
        ([], (1, 0.7, 0.9), "tf32", []),
        ([], (1, 1.1, 1.4), "fp32", ["--noTF32"]),
    ],
)
def test_the_fastest_that_is_right_wins_and_within_5_percent_the_wider(middle, times, name, flags, fixed):
    report = fixed(network(*middle), Timed(*times))
    assert (chosen(report)["name"], report["stages"][0]["flags"]) == (name, flags)
    assert chosen(report)["milliseconds"] == report["milliseconds"] <= times[0]
    assert all(row["bytes"] for row in report["candidates"] if row["milliseconds"])
    assert {row["name"]: row["right"] for row in report["candidates"]}["fp16"] is bool(middle)


def test_without_a_gpu_a_healthy_model_takes_one_build_and_a_choice_is_an_estimate(fix):
    assert [row["name"] for row in fix(network(HEALTHY), "--fp16").report["fix"]["candidates"]] == ["fp16"]
    ran = fix(network(), "--fp16", *given(INPUTS), output="other")
    assert (chosen(ran.report["fix"])["name"], "by an estimate" in ran.summary) == ("mixed", True)
    assert "<h2>Candidates</h2>" in (ran.folder / "report.html").read_text()


def test_on_weak_typing_a_result_without_an_engine_is_a_prediction(fixed):
    checked = fixed(network(HEALTHY), OnnxRuntimeBuilder(), run=False)["checked"]
    assert (checked["passed"], checked["prediction"], "prediction" in checked["summary"]) == (True, True, True)
    assert fixed(network(HEALTHY), OnnxRuntimeBuilder())["checked"]["prediction"] is False


def test_a_prediction_needs_a_margin_that_an_engine_does_not(fixed):
    """Plain fp16 takes about a third of this tolerance on the CPU."""
    tolerance = 3 * chosen(fixed(network(HEALTHY), OnnxRuntimeBuilder(), run=False))["deviation"]
    assert chosen(fixed(network(HEALTHY), OnnxRuntimeBuilder(), tolerance=tolerance))["name"] == "fp16"
    predicted = fixed(network(HEALTHY), OnnxRuntimeBuilder(), tolerance=tolerance, run=False)
    assert {row["name"]: row["remark"] for row in predicted["candidates"]}["fp16"] == "too near the limit"
    assert not predicted["checked"]["prediction"] or predicted["deviation"] <= tolerance / 4


@pytest.mark.parametrize(("half", "is_tried_again"), [(0.5, True), (0.88, False)])
def test_a_wrong_engine_is_not_cured_if_it_is_too_slow_already(half, is_tried_again, fixed):
    builder = Drifting(lambda settings: settings.fp16, 1, 0.9, half)
    assert chosen(fixed(network(HEALTHY), builder))["name"] == "tf32"
    in_half = [it for it in builder.requests if it.goal == "run" and it.settings.fp16]
    assert in_half and (len(in_half) > 1) == is_tried_again


@pytest.mark.parametrize(("fp32", "is_built"), [(1, True), (10, False)])
def test_a_mix_is_not_built_if_its_part_in_fp32_is_too_slow_alone(fp32, is_built, fixed):
    """The engines drift until a product is in fp32, with TF32 off."""
    builder = Drifting(lambda settings: settings.fp16 and not settings.no_tf32, fp32, 0.9, 0.5)
    report = fixed(network("big = MatMul(h, w) " + NORM.replace("(h", "(big").replace(" h)", " big)")), builder)
    assert chosen(report)["name"].startswith("mixed" if is_built else "tf32")
    assert any(it.settings.fp16 and it.settings.no_tf32 for it in builder.requests if it.goal == "run") == is_built


def test_without_an_engine_borders_between_fused_nodes_do_not_outweigh_the_products(fixed):
    """Each norm overflows, as in T5, whose mix is a third faster than TF32 on 8.5."""
    steps = "".join(
        f"a{n} = Tanh(x{n}) p{n} = MatMul(a{n}, w) h{n} = Relu(p{n}) s{n} = Mul(h{n}, h{n}) "
        f"m{n} = ReduceMean<axes=[1]>(s{n}) r{n} = Sqrt(m{n}) x{n + 1} = Div(h{n}, r{n}) "
        for n in range(3)
    )
    proto = parsed(f"g (float[8,1024] x0) => (float[8,1024] x3) {{ {steps} }}", 17, w=20 * normal(1024, 1024))
    report = fixed(proto, OnnxRuntimeBuilder(), {"x0": normal(8, 1024)}, run=False)
    assert chosen(report)["name"].startswith("mixed")


@pytest.mark.parametrize("cut", [KeyboardInterrupt, OutOfTime, ZeroDivisionError])
def test_a_run_that_is_cut_off_after_the_first_right_candidate_leaves_a_right_model(cut, fix, monkeypatch):
    """At each change of phase in turn, on real TensorRT-RTX. Each kind of cut takes a third of them."""
    switch, seen = Meter._switch, set()

    def cutting(meter, phase):
        if (ran_in / "fixed.onnx").exists() and next(countdown, None) == 0:
            raise cut
        return switch(meter, phase)

    monkeypatch.setattr(Meter, "_switch", cutting)
    for steps in range([KeyboardInterrupt, OutOfTime, ZeroDivisionError].index(cut), 1000, 3):
        countdown, ran_in = iter(range(steps, -1, -1)), Path(f"out{steps}")
        ran = fix(network(), "--fp16", *given(INPUTS), output=ran_in.name)
        if next(countdown, None) is not None:
            break
        (stage,), name = ran.report["fix"]["stages"], chosen(ran.report["fix"])["name"]
        assert (ran.code, "build.py" in ran.summary) == (130 if cut is KeyboardInterrupt else 0, True)
        assert error_of(ran, network(), OTHERS) < 0.005
        assert name in seen or builds(ran.folder / stage["model"], stage["flags"])
        seen.add(name)
    assert "fp32" in seen


def test_a_fault_on_a_set_that_was_kept_back_is_cured_too(fixed):
    small = {"x": INPUTS["x"] / 1000}
    report = fixed(network(), OnnxRuntimeBuilder(), small, {"x": OTHERS["x"] / 1000}, INPUTS)
    assert (chosen(report)["name"].partition(",")[0], report["checked"]["own_inputs"]) == ("mixed", 3)
    assert report["checked"]["held_out"] >= 3


def test_an_engine_that_is_right_only_on_the_given_set_is_not_delivered(fixed):
    class Lucky(OnnxRuntimeBuilder):
        def compute(self, proto, inputs, settings):
            is_off = settings.fp16 and not np.array_equal(inputs.get("x"), INPUTS["x"])
            return {name: it * np.float32(1.05 if is_off else 1) for name, it in run_model(proto, inputs).items()}

    assert chosen(fixed(network(HEALTHY), Lucky()))["name"] == "tf32"


def test_a_set_on_which_fp32_is_unstable_is_not_held_against_a_candidate(fixed):
    proto = parsed("g (float[4,8] x) => (float[4,8] y) { h = Mul(x, k) y = Sin(h) }", k=np.float32(0.7))
    report = fixed(proto, OnnxRuntimeBuilder(), INPUTS, OTHERS, {"x": 1e7 * INPUTS["x"]}, flags=["--bf16"], run=False)
    assert (report["checked"]["own_inputs"], "in fp32 too" in report["checked"]["summary"]) == (2, True)


def test_near_inputs_keep_masks_padding_and_the_range(indexed):
    text = "g (float[64] x, int64[64] ids, float[64] mask) => (float[64] y) { y = Mul(x, mask) }"
    inputs = {"x": normal(64), "ids": np.r_[5:37, [0] * 32], "mask": np.float32([0] * 32 + [-np.inf] * 32)}
    varied = near(indexed(parsed(text)), inputs, 0)
    assert np.array_equal(varied["mask"], inputs["mask"]) and np.array_equal(varied["ids"] == 0, inputs["ids"] == 0)
    for name in ("x", "ids"):
        assert inputs[name].min() <= varied[name].min() <= varied[name].max() <= inputs[name].max()
        assert not np.array_equal(varied[name], inputs[name])


class WithHelperLayers(OnnxRuntimeBuilder):
    """As TensorRT's parser does, it reads each operand through a layer that has no name of the model."""

    def parsed_tensors(self, model, settings):
        tensors = {}
        for node in onnx.load(model).graph.node:
            for name in node.input:
                layer = f"(Unnamed Layer* {len(tensors)}) [Shuffle] for {node.op_type}"
                tensors[f"{node.name} {name}"] = ParsedTensor(1, (), layer, (name,))
            tensors[f"{node.name} result"] = ParsedTensor(
                1, (), node.name, tuple(f"{node.name} {n}" for n in node.input)
            )
            tensors[node.output[0]] = ParsedTensor(1, (), f"{node.name}_1", (f"{node.name} result",))
        return tensors


def test_a_node_in_fp32_means_all_of_its_layers(fixed, monkeypatch):
    monkeypatch.setattr("trtbisect.repair.misread.first_misparsed", lambda *_: None)
    (stage,) = fixed(network(), builder := WithHelperLayers())["stages"]
    (flag,) = (flag for flag in stage["flags"] if flag.startswith("--layerPrecisions="))
    pinned = {entry.removesuffix(":fp32") for entry in flag.partition("=")[2].split(",")}
    assert {"Mul_1", "Mul_1_1"} <= pinned and any(name.endswith("[Shuffle] for Mul") for name in pinned)
    assert not any("MatMul" in name for name in pinned)
    assert any(
        pinned == dict(request.settings.layer_precisions).keys() and request.runs for request in builder.requests
    )


@pytest.mark.parametrize("most", [1, 100])
def test_pins_are_in_a_function_to_copy(most, fixed, monkeypatch, tmp_path):
    monkeypatch.setattr("trtbisect.report.build_script._MOST_PINS", most)
    proto = network()
    for node in proto.graph.node:
        node.name = f"{'/encoder/layer' * 6}/{node.name}"
    (stage,) = fixed(proto, OnnxRuntimeBuilder())["stages"]
    flags, layers = set(), [SimpleNamespace(name=node.name, precision=None) for node in proto.graph.node]
    names = SimpleNamespace(FP16="FP16", OBEY_PRECISION_CONSTRAINTS="OBEY")
    trt = SimpleNamespace(__version__="1.0", float32="fp32", BuilderFlag=names)
    trt.DataType = SimpleNamespace(FLOAT="fp32")
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    function = runpy.run_path(f"out/{stage['script']}")[stage["function"]]
    parsed = SimpleNamespace(get_layer=layers.__getitem__, num_layers=len(layers))
    function(None, parsed, SimpleNamespace(set_flag=flags.add))
    pins = ",".join(f"{layer.name}:{layer.precision}" for layer in layers if layer.precision)
    assert (f"--layerPrecisions={pins}" in stage["flags"], flags) == (True, {"FP16", "OBEY"})
    assert (tmp_path / "out/build.layers.json").exists() == (most == 1)


def test_where_tensorrt_has_strong_typing_the_file_holds_the_precisions(fixed):
    class Ten(OnnxRuntimeBuilder):
        def toolchain(self):
            return replace(super().toolchain(), product="TensorRT", version="10.3.0")

    (stage,) = fixed(network(), Ten())["stages"]
    assert stage["flags"] == ["--stronglyTyped"]
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load("out/fixed.onnx").graph.initializer}
    assert fixed(network(HEALTHY), Ten())["stages"][0]["flags"] == ["--fp16"]


@pytest.mark.parametrize("cache_aborts", [False, True])
def test_the_builds_share_a_timing_cache_unless_that_ends_one(cache_aborts, fixed):
    class Caching(OnnxRuntimeBuilder):
        def shortcuts(self):
            return {"timing cache"}

        def build(self, request, cancel=None):
            if cache_aborts and request.timing_cache:
                return Outcome(
                    Ending.FAILED, "build", "Could not load library libcudnn_ops_infer.so.8.\n", 1, "SIGABRT"
                )
            return super().build(request, cancel)

    report = fixed(network(HEALTHY), builder := Caching())
    caches = [request.timing_cache for request in builder.requests if request.runs]
    assert (report["status"], len(caches), len(set(caches)), caches[0] is None) == ("builds", 3, 1, cache_aborts)


def test_a_fusion_that_only_the_full_model_shows_is_broken_at_one_tensor(fixed):
    class WrongOnce(OnnxRuntimeBuilder):
        """Only with the full model's own file and its many sets, and unless `b` is an output."""

        def build(self, request, cancel=None):
            self._is_whole = len(request.runs) > 1
            return super().build(request, cancel)

        def compute(self, proto, inputs, settings):
            is_fused = self._is_whole and "b" not in {output.name for output in proto.graph.output}
            return {name: -it if is_fused else it for name, it in run_model(proto, inputs).items()}

    text = "g (float[4,8] x) => (float[4,8] y) { a = Neg(x) b = Sin(a) c = Abs(b) d = Cos(c) y = Add(d, x) }"
    report = fixed(parsed(text), WrongOnce(), INPUTS, OTHERS, flags=[], jobs=1)
    assert [(step["cure"], step["nodes"]) for step in report["steps"]] == [("extra_output", ["Sin_1"])]


def test_a_models_own_fp16_gets_the_flag_that_it_needs(fixed):
    class NeedsTheFlag(OnnxRuntimeBuilder):
        def build(self, request, cancel=None):
            casts = any(node.op_type == "Cast" for node in onnx.load(request.model).graph.node)
            if casts and request.goal != "parse" and not request.settings.fp16:
                return Outcome(Ending.FAILED, "build", "[E] Error Code 4: (but fp16 is not configured)\n", 0.1)
            return super().build(request, cancel)

    text = "g (float[8,32] x) => (float[8,32] y) { h = Cast<to=10>(x) f = Cast<to=1>(h) y = OPERATOR(x, f) }"
    inputs = {"x": 1000 * normal(8, 32)}
    report = fixed(parsed(text.replace("OPERATOR", "Add")), NeedsTheFlag(), inputs, flags=[])
    assert report["stages"][0]["flags"] == ["--fp16", "--layerPrecisions=Add_2:fp32", "--precisionConstraints=obey"]
    assert (report["checked"]["by"], report["checked"]["own_inputs"], report["deviation"]) == ("engine", 1, 0)
    report = fixed(parsed(text.replace("OPERATOR", "Sub")), NeedsTheFlag(), inputs, flags=[])
    assert ([it["at_fault"] for it in report["remaining"]], report["bugs"]) == (["unsupported"], [])


@pytest.mark.parametrize(("strongly_typed", "name"), [(False, "tf32"), (True, "mixed")])
def test_on_weak_typing_no_pin_holds_at_the_border_of_a_compiled_region(strongly_typed, name, fixed):
    text = """g (float[1,4,8] x) => (float[1,4,8] y)
        { c = Conv(x, k) s = Mul(c, small) h = MatMul(s, v) y = MatMul(h, v) }"""
    proto = parsed(text, k=1e5 * normal(4, 4, 1), small=np.float32(1e-5), v=normal(8, 8))
    report = fixed(proto, OnnxRuntimeBuilder(strongly_typed), {"x": normal(1, 4, 8)})
    assert chosen(report)["name"] == name


@pytest.mark.parametrize(("strongly_typed", "name"), [(False, "fp32"), (True, "mixed")])
def test_on_weak_typing_no_pin_keeps_the_digits_of_a_product(strongly_typed, name, fixed):
    text = """g (float[4,8] x) => (float[4,8] y)
        { c = Add(x, far) m = MatMul(c, w) s = Sub(m, far) h = MatMul(s, v) y = MatMul(h, v) }"""
    proto = parsed(text, far=np.float32(500), w=np.eye(8, dtype="f"), v=normal(8, 8))
    assert chosen(fixed(proto, OnnxRuntimeBuilder(strongly_typed)))["name"].partition(",")[0] == name
