"""Whole runs on real TensorRT-RTX, from an interpreter that has nothing of ours."""

import json
import shlex
import subprocess
import zipfile

import onnx
import pytest

from models.haystack import haystack
from models.kernels import KERNELS
from tests.capture.conftest import PROGRAMS
from trtbisect.cli.app import run

LAYERS, OWN_BUILDER = PROGRAMS / "layers.py", PROGRAMS / "own_builder.py"


def saved(name, blocks=0):
    onnx.save(haystack([name], blocks, seed=3) if blocks else KERNELS[name](), f"{name}.onnx")
    return f"{name}.onnx"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def nodes_of(ran):
    assert (ran.code, ran.report["repro"]["confirmed"]) == (0, True), ran.out + ran.err
    return ran.report["repro"]["node_list"]


def test_a_model_that_reaches_the_parser_as_bytes(watch, bare, capsys):
    ran = watch(bare, OWN_BUILDER, model := saved("dilated_deconv", 2))
    assert [node["op"] for node in nodes_of(ran)] == ["ConvTranspose"]
    captured = ran.report["captured"]
    assert [captured[key] for key in ("command", "exit_code", "builds", "chosen", "source", "model")] == [
        *([bare, str(OWN_BUILDER), model], 0, 1, 1, "onnx", "private/captured/1.onnx")
    ]
    assert "--noTF32" in captured["flags"] and ran.report["tensorrt"]["command"] == [bare]
    assert "Export failed." in ran.out
    _, *again = shlex.split(ran.out.partition("Without the program:")[2])
    assert run(again) == 0 and "ConvTranspose" in capsys.readouterr().out
    assert "captured" not in ran.report


def test_layers_through_a_shell_give_a_plain_script(watch, bare, here):
    ran = watch("sh", "-c", f"SECRET_TOKEN=swordfish {bare} {LAYERS} dilated_deconv 6 # hunter2", options=())
    (node,) = nodes_of(ran)
    line = next(at for at, text in enumerate(LAYERS.read_text().splitlines(), 1) if "add_deconvolution_nd" in text)
    assert (node["name"], node["op"]) == ("decoder.up", "DeconvolutionLayer")
    assert node["source"].startswith(f"layers.py:{line}")
    assert (ran.report["captured"]["source"], ran.report["captured"]["exit_code"]) == ("layers", 1)
    assert ran.report["model"]["nodes"] == 19 and ran.report["matrix"] and ran.report["nearest"]
    with zipfile.ZipFile(here / "out/bundle.zip") as bundle:
        bundle.extractall(here / "sent")
        everything = b"".join(map(bundle.read, bundle.namelist()))
    for private in ("swordfish", "hunter2", "SECRET_TOKEN", "up.stride_nd", str(here), str(PROGRAMS), bare):
        assert private.encode() not in everything
    script = (here / "sent/repro.py").read_text()
    assert "network.add_deconvolution_nd(" in script and f"# layers.py:{line}" in script and script.count("\n") < 80
    failing, nearest = (
        subprocess.run([bare, here / "sent" / name], capture_output=True, text=True)
        for name in ("repro.py", "nearest/repro.py")
    )
    assert (failing.returncode, nearest.returncode) == (1, 0) and "Dilated Deconv" in failing.stderr


def test_an_anonymous_network_of_layers_with_its_threshold(watch, bare, here):
    ran = watch(bare, LAYERS, "attention_workspace", 1, options=["--anonymize"])
    assert {node["op"] for node in nodes_of(ran)} == {"MatrixMultiplyLayer", "SoftMaxLayer"}
    assert ran.report["thresholds"][0]["quantity"] == "workspace in MiB"
    assert "config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, " in ran.report["workarounds"][0]["changes"][1]
    with zipfile.ZipFile(here / "out/bundle.zip") as bundle:
        everything = b"".join(map(bundle.read, bundle.namelist()))
    assert [word for word in (b"layers.py", b"block0", b"picture", b"SoftMax_") if word in everything] == []
    assert "OutOfMemory" in output_of(bare, "out/repro.py")


def test_a_spawned_child_after_a_healthy_build(watch, program):
    text = f"""
        import multiprocessing, runpy, sys

        def child(kind):
            sys.argv[1:] = kind, "3"
            runpy.run_path({str(LAYERS)!r})

        if __name__ == "__main__":
            for kind in ("healthy", "dilated_deconv", "healthy"):
                process = multiprocessing.get_context("spawn").Process(target=child, args=[kind])
                process.start()
                process.join()
    """
    ran = watch(*program(text, start=""))
    assert [node["name"] for node in nodes_of(ran)] == ["decoder.up"]
    assert [ran.report["captured"][key] for key in ("builds", "chosen", "exit_code")] == [3, 2, 0]


def test_a_segfault(watch, bare):
    ran = watch(bare, OWN_BUILDER, saved("reshape_into_loop"))
    assert {"Reshape", "Loop"} <= {node["op"] for node in nodes_of(ran)}
    assert (ran.report["failure"]["kind"], ran.report["captured"]["exit_code"]) == ("crash", 139)


def test_a_hang(watch, bare):
    ran = watch(bare, OWN_BUILDER, saved("gru_final_state"), options=["--timeout=1.5", "--no-workarounds"])
    assert [node["op"] for node in nodes_of(ran)] == ["GRU"]
    assert (ran.report["failure"]["kind"], ran.report["captured"]["ending"]) == ("timeout", "timed out")


def test_polygraphys_api(watch, program, monkeypatch, here):
    import polygraphy

    (here / "polygraphy").symlink_to(polygraphy.__path__[0])
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    text = f"""
        from polygraphy.backend.trt import CreateConfig, engine_bytes_from_network, network_from_onnx_path
        network = network_from_onnx_path({saved("dilated_deconv", 2)!r})
        engine_bytes_from_network(network, CreateConfig(max_aux_streams=1))
    """
    ran = watch(*program(text, start=""))
    assert [node["op"] for node in nodes_of(ran)] == ["ConvTranspose"] and "--maxAuxStreams=1" in ran.report[
        "captured"
    ]["flags"]


def test_a_parser_that_fails_is_one_build_even_if_the_program_goes_on(watch, program):
    text = f"""
        parser.parse_from_file({saved("topk_over_limit")!r})
        config.builder_optimization_level = 1
        build()
    """
    ran = watch(*program(text))
    assert [node["op"] for node in nodes_of(ran)] == ["TopK"] and ran.report["captured"]["builds"] == 1
    assert ran.report["captured"]["flags"] == ["--builderOptimizationLevel=1"]


@pytest.mark.parametrize(
    ("model", "added", "left"), [("Relu", True, "DeconvolutionLayer"), ("", False, "ConvTranspose")]
)
def test_layers_that_are_added_after_parsing(watch, program, bare, model, added, left):
    header = '<ir_version: 10, opset_import: ["" : 18]> g (float[1,2,8,8] x) => (float[1,2,8,8] y)'
    if model:
        onnx.save(onnx.parser.parse_model(header + "{ a = Relu(x) y = Sigmoid(a) }"), "model.onnx")
    text = f"""
        parser.parse_from_file({"model.onnx" if model else saved("dilated_deconv")!r})
        network.unmark_output(y := network.get_output(0))
        layer = network.add_unary(y, trt.UnaryOperation.ABS)
        if {added}:
            layer = network.add_deconvolution_nd(layer.get_output(0), 2, (3, 3), kernel := np.ones(36, "f"))
            layer.stride_nd = layer.dilation_nd = (2, 2)
        network.mark_output(layer.get_output(0))
        build()
    """
    ran = watch(*program(text))
    assert [node["op"] for node in nodes_of(ran)] == [left]
    assert "Dilated Deconv" in output_of(bare, "out/repro.py")


def test_a_fault_in_a_loop_with_computed_shapes(watch, program):
    text = """
        kernel, kept = np.ones(36, "f"), [np.array(3, "i"), np.array([2, 8, 8]), np.array([0], "i")]
        trips, sizes, first = (network.add_constant(it.shape, it.reshape(-1)).get_output(0) for it in kept)
        x = network.add_input("x", trt.float32, (-1, 128))
        batch = network.add_gather(network.add_shape(x).get_output(0), first, 0).get_output(0)
        picture = network.add_shuffle(x)
        picture.set_input(1, network.add_concatenation([batch, sizes]).get_output(0))
        loop = network.add_loop()
        loop.add_trip_limit(trips, trt.TripLimit.COUNT)
        state = loop.add_recurrence(picture.get_output(0))
        up = network.add_deconvolution_nd(state.get_output(0), 2, (3, 3), kernel)
        up.stride_nd = up.dilation_nd = (2, 2)
        down = network.add_pooling_nd(up.get_output(0), trt.PoolingType.MAX, (5, 5))
        down.stride_nd = (2, 2)
        state.set_input(1, down.get_output(0))
        network.mark_output(loop.add_loop_output(state.get_output(0), trt.LoopOutput.LAST_VALUE).get_output(0))
        print(down.get_output(0).shape)  # Without this, TensorRT-RTX 1.7 fails to infer the types in the loop.
        profile = builder.create_optimization_profile()
        profile.set_shape("x", (1, 128), (2, 128), (5, 128))
        config.add_optimization_profile(profile)
        build()
    """
    ran = watch(*program(text))
    assert [node["op"] for node in nodes_of(ran)] == ["DeconvolutionLayer"]
    assert (ran.report["model"]["nodes"], ran.report["repro"]["flags"]) == (9, [])


HALVING = """
    kept = []
    def conv(x, inputs, stride):
        kept.append(np.ones(4 * inputs, "f"))
        layer = network.add_convolution_nd(x, 4, (1, 1), kept[-1])
        layer.stride_nd = (stride, stride)
        return layer.get_output(0)
    x = conv(conv(network.add_input("x", trt.float32, (-1, 3, -1, -1)), 3, 2), 4, 2)
    total = network.add_elementwise(x, conv(x, {inputs}, {stride}), trt.ElementWiseOperation.SUM)
    network.mark_output(conv(total.get_output(0), 4, 1))
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1, 3, 32, 32), (1, 3, 64, 64), (4, 3, 256, 256))
    config.add_optimization_profile(profile)
    build()
"""


@pytest.mark.parametrize(
    ("inputs", "stride", "layer", "advice"),
    [(4, 2, "ElementWise_3", "shapes that do not fit"), (5, 1, "Convolution_2", "more or fewer weights")],
)
def test_a_mistake_of_the_program_is_shown_at_the_sizes_that_it_really_has(
    watch, program, inputs, stride, layer, advice
):
    command = program(HALVING.format(inputs=inputs, stride=stride))
    ran = watch(*command)
    assert [node["name"] for node in nodes_of(ran)] == [layer]
    assert "(1, 4, 8, 8), (1, 4, 16, 16), (4, 4, 64, 64)" in (ran.folder / "repro.py").read_text()
    assert (ran.report["at_fault"], advice in ran.report["next_step"]) == ("model", True)
    blocked = watch(*command, options=["fix"])
    assert (blocked.code, advice in blocked.report["next_step"], "ONNX" in blocked.summary) == (5, True, False)


def test_a_mistake_that_static_shapes_have_too_does_not_need_a_dynamic_one(watch, program):
    report = watch(*program(HALVING.format(inputs=5, stride=1)), options=()).report
    assert report["needs"] == ["No change of setting makes the repro build."]


def test_the_cause_is_why_a_layer_has_no_shape(watch, program):
    text = """
        a, b = (network.add_input(name, trt.float32, (4, size)) for name, size in (("a", 16), ("b", 17)))
        product = network.add_matrix_multiply(a, trt.MatrixOperation.NONE, b, trt.MatrixOperation.TRANSPOSE)
        network.mark_output(network.add_softmax(product.get_output(0)).get_output(0))
        build()
    """
    ran = watch(*program(text))
    assert [node["op"] for node in nodes_of(ran)] == ["MatrixMultiplyLayer"]
    assert "but must match" in ran.report["failure"]["cause"]


def test_a_workspace_that_is_too_small_for_any_tactic_is_no_bug(watch, program):
    text = """
        x, how = network.add_input("x", trt.float32, (1, 8, 8)), trt.MatrixOperation
        network.mark_output(network.add_matrix_multiply(x, how.NONE, x, how.TRANSPOSE).get_output(0))
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 3 << 20)
        build()
    """
    report = watch(*program(text)).report
    assert "within workspace limit" in report["failure"]["cause"]
    assert (report["failure"]["kind"], report["at_fault"]) == ("workspace", "flags")


def test_fix_gives_lines_with_which_the_program_builds(watch, program, bare):
    onnx.save(haystack(["dilated_deconv"], 1, seed=3), "model.onnx")
    text = """
        {parse}
        profile = builder.create_optimization_profile()
        for x in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(x.name, *[[abs(size) for size in x.shape]] * 3)
        config.add_optimization_profile(profile)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1)
        {configure}
        sys.exit(build() is None)
    """
    ran = watch(*program(text.format(parse='parser.parse_from_file("model.onnx")', configure="")), options=["fix"])
    assert (ran.code, ran.report["fix"]["status"], ran.report["captured"]["exit_code"]) == (0, "fixed", 1)
    parse, *configure = (line for line in ran.report["fix"]["stages"][0]["changes"] if not line.startswith("#"))
    assert configure and "fixed.onnx" in parse and parse in ran.out
    assert subprocess.run(program(text.format(parse=parse, configure="; ".join(configure)))).returncode == 0


def test_fix_offers_settings_for_layers_and_says_that_it_cannot_rewrite(watch, bare):
    ran = watch(bare, LAYERS, "attention_workspace", 1, options=["fix"])
    assert ran.code == 0 and "config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 129 << 20)" in ran.out
    assert subprocess.run([bare, "out/build.py", "engine"]).returncode == 0
    ran = watch(bare, LAYERS, "dilated_deconv", 1, options=["fix"])
    assert ran.code == 5 and "cannot rewrite" in ran.summary and "--split" not in ran.out


def test_healthy_builds_end_with_3_and_build_chooses_one(watch, program):
    text = """
        x = network.add_input("x", trt.float32, (4,))
        network.mark_output(network.add_unary(x, trt.UnaryOperation.EXP).get_output(0))
        build()
        config.max_aux_streams = 0
        print("built", bool(build()))
        sys.exit(7)
    """
    ran = watch(*program(text), options=["--json"])
    captured = json.loads(ran.out)["captured"]
    assert (ran.code, captured["chosen"], captured["exit_code"], captured["flags"]) == (3, 2, 7, ["--maxAuxStreams=0"])
    assert "built True" in ran.err
    ran = watch(*program(text), options=["--build", "1", "--noTF32"])
    assert (ran.code, ran.report["captured"]["flags"], ran.report["flags"]) == (3, [], ["--noTF32"])
    assert [path.name for path in (ran.folder / "private/captured").iterdir()] == ["1.onnx"]
    ran = watch(*program(text), options=["--build=3"])
    assert ran.code == 2 and "only 2 builds" in ran.err


def test_after_ctrl_c_the_record_is_kept(watch, program, monkeypatch, here):
    def until_it_has_built(_):
        if (here / "built").exists():
            raise KeyboardInterrupt
        return True

    monkeypatch.setattr("trtbisect.capture.program._Supervisor._is_busy", until_it_has_built)
    text = """
        x = network.add_input("x", trt.float32, (4,))
        network.mark_output(network.add_unary(x, trt.UnaryOperation.EXP).get_output(0))
        build()
        open("built", "w")
    """
    ran = watch(*program(text))
    assert ran.code == 130 and "trtbisect out/private/captured/1.onnx" in ran.summary
    assert (here / "out/private/captured/1.onnx").exists()


@pytest.mark.parametrize("job", [[], ["fix"]])
def test_a_failure_that_only_the_program_has(watch, program, job):
    text = """
        x = network.add_input("x", trt.float32, (-1,))
        network.mark_output(network.add_unary(x, trt.UnaryOperation.EXP).get_output(0))
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
        build()
    """
    ran = watch(*program(text), options=job)
    assert (ran.code, ran.report["status"]) == (5, "partial")
    assert "optimization profile" in ran.report["captured"]["cause"]
    assert "BuilderFlag.STRICT_NANS" in ran.out and "no valid profile for x" in ran.out


@pytest.mark.parametrize(
    ("words", "text", "reason"),
    [
        ([], "config.set_flag(trt.BuilderFlag.FP16)", "removed the precision flags"),
        ([], "", "built nothing"),
        (
            [],
            'x = network.add_input("x", trt.float32, (1, 1, 2, 2))\n'
            "y = network.add_pooling_nd(x, trt.PoolingType.MAX, (9, 9))\nprint(y.get_output(0).shape)",
            "makes that layer at export.py:11",
        ),
        (["-I"], "build()", "With -I, -E or -S"),
        ([], "build()", "no outputs"),
        ([], 'parser.parse_from_file("lost.onnx")', "lost.onnx, which is not there"),
        ([], 'parser.parse(b"version https://git-lfs")', "Git LFS pointer"),
    ],
)
def test_without_a_build_to_repeat_it_says_why(watch, program, here, words, text, reason):
    python, script = program(text)
    ran = watch(python, *words, script)
    assert ran.code == 2 and reason in ran.err and not (here / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--"], "no command follows"),
        (["--", "true"], "No Python loaded the recorder"),
        (["--", "export.py"], "-- python export.py"),
        (["--", "python export.py --half"], "without quotes"),
        (["--", "A=1", "python"], "Set variables before"),
        (["model.onnx", "--", "true"], "either a model or"),
        (["model.onnx", "--build=1"], "add -- COMMAND"),
        (["--build=0", "--", "true"], "positive"),
        (["--fp61", "--", "true"], "Unknown flag"),
        (["--", "missing.onnx"], "cannot read missing.onnx"),
    ],
)
def test_bad_usage(here, capsys, arguments, reason):
    assert run(arguments) == 2 and reason in capsys.readouterr().err
