"""What is recorded, and that the program cannot tell."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.builders.plugin import compile_library, compile_plugin, plugin_model
from tests.capture.conftest import START
from trtbisect.builders.base import Toolchain
from trtbisect.capture.interpreter import interpreter_of
from trtbisect.capture.program import run_program
from trtbisect.capture.record import builds_in
from trtbisect.flags import Settings
from trtbisect.flags.parse import parse_flags
from trtbisect.report.python_calls import python_calls

WEIGHTS = np.arange(128 * 128, dtype="f").reshape(128, 128)


@pytest.fixture
def model(here):
    text = (
        "g (float[n,128] x) => (float[n,128] y) { product = MatMul(x, w) positive = Relu(product) y = Neg(positive) }"
    )
    proto = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(proto, "model.onnx")
    (here / "export").mkdir()
    onnx.save(proto, "export/model.onnx", save_as_external_data=True, location="model.data")


PROFILE = """
profile = builder.create_optimization_profile()
profile.set_shape(network.get_input(0).name, min=(1, 128), max=(8, 128), opt=(2, 128))
config.add_optimization_profile(profile)
"""


@pytest.mark.parametrize(
    "parsing",
    [
        'parser.parse_from_file("export/model.onnx")',
        'parser.parse(bytearray(open("export/model.onnx", "rb").read()), path="export/model.onnx")',
        'os.chdir("export"); parser.parse(open("model.onnx", "rb").read()); os.chdir("..")',
        'w = np.fromfile("export/model.data", "f"); os.remove("export/model.data")\n'
        'parser.load_model_proto(open("export/model.onnx", "rb").read())\n'
        'parser.load_initializer("w", w.ctypes.data, w.nbytes); parser.parse_model_proto()',
    ],
)
def test_external_weights_outlive_the_programs_files(taken, program, model, parsing):
    (one,) = taken(*program(f"import os, shutil\n{parsing}{PROFILE}assert build()\nshutil.rmtree('export')"))
    assert np.array_equal(onnx.numpy_helper.to_array(onnx.load(one.file).graph.initializer[0]), WEIGHTS)
    assert one.settings.flags() == ["--minShapes=x:1x128", "--optShapes=x:2x128", "--maxShapes=x:8x128"]


def test_weights_are_written_once(taken, program, model, here):
    text = """
        for _ in range(2):
            for how in ("bytes", "file", "layers"):
                network = builder.create_network(0)
                parser, w = trt.OnnxParser(network, logger), np.arange(128 * 128, dtype="f")
                if how == "layers":
                    x, w = network.add_input("x", trt.float32, w.shape), network.add_constant(w.shape, w)
                    total = network.add_elementwise(x, w.get_output(0), trt.ElementWiseOperation.SUM)
                    network.mark_output(total.get_output(0))
                elif how == "bytes":
                    parser.parse(open("model.onnx", "rb").read())
                else:
                    parser.parse_from_file("export/model.onnx")
                build()
    """
    assert len(taken(*program(text))) == 6
    copies = [path for path in (here / "records").iterdir() if path.suffix in (".copy", ".weights")]
    assert sum(path.stat().st_size for path in copies) // WEIGHTS.nbytes == 3


def test_what_the_program_changes_after_parsing(taken, program, model):
    text = """
        parser.parse_from_file("model.onnx")
        network.get_input(0).name = "renamed"
        network.get_input(0).shape = (-1, 128)
        network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.LINEAR)
        tensors = {layer.get_output(0).name: layer.get_output(0) for layer in network}
        network.unmark_output(tensors["y"])
        network.mark_output(tensors["positive"])
        network.mark_debug(tensors["product"])
        tensors["positive"].name = "features"
        network[len(network) - 1].set_input(0, tensors["product"])
    """
    python, script = program(text)
    Path(script).write_text(
        Path(script).read_text() + PROFILE + "build()\nnetwork.get_input(0).shape = (3, 128)\nbuild()"
    )
    first, second = taken(python, script)
    (output,) = onnx.load(first.file).graph.output
    assert (output.name, output.type.tensor_type.elem_type) == ("positive", onnx.TensorProto.FLOAT)
    assert {"--maxShapes=x:8x128", "--inputIOFormats=chw", "--markDebug=product"} <= set(first.settings.flags())
    assert first.omissions == ["layer.set_input() (export.py:20)"]
    assert onnx.load(second.file).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert "do not fit its 3x128" in second.omissions[1]


FLAGS = """
    --noTF32 --memPoolSize=workspace:64.5,tacticSharedMem:0.03125 --tacticSources=-JIT_CONVOLUTIONS --refit
    --builderOptimizationLevel=1 --preview=-runtimeActivationResize --sparsity=enable --computeCapabilities=86,89
    --directIO --maxAuxStreams=2 --profilingVerbosity=detailed --maxTactics=5 --tilingOptimizationLevel=1 --avgTiming=3
    --noBuilderCache --noCompilationCache --monitorMemory --stripWeights --pluginInstanceNorm --enablePluginOverride
    --inputIOFormats=chw --outputIOFormats=chw --profile=0 --minShapes=x:1x128 --optShapes=x:2x128 --maxShapes=x:3x128
    --profile=1 --minShapes=x:4x128 --optShapes=x:5x128 --maxShapes=x:6x128
"""


def test_settings_come_back_from_the_lines_that_we_advise(taken, program, model):
    settings = parse_flags(FLAGS.split()).settings
    calls = python_calls(settings, Toolchain("TensorRT-RTX", "1.7", (), strongly_typed=True), ()).values()
    early, late = ([line for it in calls if it.before == when for line in it.lines] for when in ("parse", "build"))
    undoing = [line for call in calls for line in call.undoing]
    lines = [*early, 'parser.parse_from_file("model.onnx")', *late, "build()", *undoing, "build()"]
    given, undone = taken(*program("\n".join(lines)))
    assert (given.settings, given.omissions) == (settings, [])
    plain = undone.settings.only(lambda flag: not flag.names and "IOFormats" not in flag.name)
    assert {word.partition("=")[0] for word in plain.flags()} == {  # Each is back at the value of a new config.
        *("--memPoolSize", "--builderOptimizationLevel", "--preview", "--profilingVerbosity", "--avgTiming"),
        "--tilingOptimizationLevel",
    }
    assert (plain.optimization_level, dict(plain.pools)["workspace"] > 1024) == (3, True)


def test_what_has_no_flag_is_named(taken, program, model):
    text = """
        parser.parse_from_file("model.onnx")
        config.set_flag(trt.BuilderFlag.REFIT_IDENTICAL)
        config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_DRAM, 1 << 30)
        config.builder_optimization_level = 9
        builder.max_threads = 1
        network.mark_weights_refittable("w")
        profile = builder.create_optimization_profile()
        profile.set_shape("x", (9, 128), (2, 128), (8, 128))
        config.add_optimization_profile(profile)
        build()
    """
    (one,) = taken(*program(text))
    named = " ".join(one.omissions)
    for what in ("REFIT_IDENTICAL", "TACTIC_DRAM", "optimization_level", "max_threads", "refittable", "min <= opt"):
        assert what in named
    assert one.settings == Settings()


def test_plugin_libraries(taken, program, here):
    """A library that belongs to a framework is taken only if it names an operator of the model."""
    proto = plugin_model()
    proto.graph.node[1].op_type = "OwnOperator"
    onnx.save(proto, "model.onnx")
    plugin = 'extern "C" { void* getPluginRegistry() { return 0; } } '
    framework = plugin + 'const char* needs = "libtorch.so"; '
    sources = {"plain": plugin, "other": "int x;", "torch": framework, "used": framework + 'auto op = "OwnOperator";'}
    sources["nvparsers"] = plugin  # TensorRT 8 loads it by itself.
    for name, source in sources.items():
        compile_library(source, here / f"lib{name}.so")
    text = f"""
        import ctypes, os
        for name in {list(sources)}:
            ctypes.CDLL(f"./lib{{name}}.so")
        builder.get_plugin_registry().load_library("./{compile_plugin(here, static=False).name}")
        parser.parse_from_file("model.onnx")
        os._exit(0)
    """
    (one,) = taken(*program(text))
    assert [word.replace(f"{here}/", "") for word in one.settings.flags()] == [
        *("--staticPlugins=libplain.so", "--staticPlugins=libused.so", "--dynamicPlugins=libswap_axes.so")
    ]


UNCHANGED = """
    import gc, sitecustomize, sys, weakref
    import numpy as np
    import tensorrt_rtx as trt

    build = lambda: builder.build_serialized_network(network, config)

    class Own(trt.ILogger):
        def log(self, severity, message):
            if severity <= trt.ILogger.ERROR:
                print("logged", message[:60])

    builder = trt.Builder(own := Own())
    network, config = builder.create_network(), builder.create_builder_config()
    print(sitecustomize.MINE, input(), [path for path in sys.path if "trtbisect" in path], network.add_input.__doc__)
    w = np.arange(8, dtype="f")
    x, constant = network.add_input("x", trt.float32, (8,)), network.add_constant((8,), w)
    print(build())
    network.mark_output(network.add_elementwise(x, constant.get_output(0), trt.ElementWiseOperation.PROD).get_output(0))
    engine = bytes(build())
    print(len(engine), w.tobytes() in engine)
    alive = [weakref.ref(it) for it in (network, w)]
    del network, x, constant, w
    gc.collect()
    print([it() for it in alive], flush=True)
    builder.create_network().add_input(1, 2, 3, 4) if sys.argv[1:] else sys.exit(3)
"""


@pytest.mark.parametrize("arguments", [[], ["raise"]])
def test_the_program_cannot_tell(program, here, monkeypatch, capsys, arguments):
    (here / "site").mkdir()
    (here / "site/sitecustomize.py").write_text("MINE = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(here / "site"))
    python, script = program(UNCHANGED, start="")
    command = ["sh", "-c", f"echo typed | {python} {script} {' '.join(arguments)}"]
    alone = subprocess.run(command, capture_output=True, text=True)
    (records := here / "records").mkdir()
    run, (out, err) = run_program(command, records, None, None), capsys.readouterr()
    assert "mine typed []" in out and "logged" in out and "True\n[None, None]" in out
    assert (run.exit_code, out, err.partition("Invoked")[0]) == (
        alone.returncode,
        alone.stdout,
        alone.stderr.partition("Invoked")[0],
    )
    assert [build.passed for build in builds_in(records)] == [False, True]


def test_the_builder_gets_what_the_program_has_changed_in_its_environment(program, bare, here):
    packages = next(Path(bare).parent.parent.glob("lib/*/site-packages"))
    start = f"import os, sys\nsys.path.append({str(packages)!r})\n"
    start += "os.environ.update(CUDA_VISIBLE_DEVICES='3 $x', TOKEN='t')\n"
    _, script = program("build()", start=start + START)
    (records := here / "records").mkdir()
    run_program([os.path.realpath(sys.executable), script], records, None, None)
    launcher = interpreter_of(builds_in(records)[0], here / "python")
    check = "import os, tensorrt_rtx; print(os.environ['CUDA_VISIBLE_DEVICES'], 'TOKEN' in os.environ)"
    assert subprocess.check_output([launcher, "-c", check], text=True) == "3 $x False\n"
