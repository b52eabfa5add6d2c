"""What it costs to take a build from a program."""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from scripts.bench.setup import Setup
from scripts.bench.table import head, row
from trtbisect.capture.program import run_program
from trtbisect.capture.record import builds_in

_PROGRAMS = Path(__file__).resolve().parents[2] / "examples/programs"
_WIDTH, _MATRICES, _BLOCKS, _RUNS = 4096, 16, 333, 7
_WARM_BYTES, _SECONDS_TO_COOL = 8 << 30, 5
_HEAVY = f"""
import importlib.util, sys, numpy as np
trt = importlib.import_module("tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx")
builder, is_8 = trt.Builder(logger := trt.Logger()), trt.__version__.startswith("8.")
network, config, how, path = builder.create_network(int(is_8)), builder.create_builder_config(), *sys.argv[1:]
if is_8:
    config.set_tactic_sources(config.get_tactic_sources() & ~(1 << int(trt.TacticSource.CUDNN)))
if how == "layers":
    x, plain = network.add_input("x", trt.float32, (1, {_WIDTH})), trt.MatrixOperation.NONE
    for matrix in (weights := np.fromfile(path + ".data", "f").reshape(-1, {_WIDTH}, {_WIDTH})):
        product = network.add_matrix_multiply(x, plain, network.add_constant(matrix.shape, matrix).get_output(0), plain)
        x = network.add_activation(product.get_output(0), trt.ActivationType.RELU).get_output(0)
    network.mark_output(x)
else:
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(open(path + ".whole", "rb").read()) if how == "bytes" else parser.parse_from_file(path)
assert builder.build_serialized_network(network, config)
"""
_WAYS = {"external": "A file with external weights", "bytes": "A model as bytes", "layers": "Layer by layer"}


def programs(setup: Setup) -> bool:
    """A healthy build with 1 GiB of weights, alone and watched, in --python. Then 1,000 layers beside their ONNX."""
    with tempfile.TemporaryDirectory() as name:
        if ways := setup.chosen(_WAYS):
            _watching(Path(name), ways, setup.classic_python)
        return not setup.chosen(["twins"]) or _twins(Path(name), setup.seed)


def _watching(folder: Path, ways: list[str], python: str) -> None:
    _write_heavy_model(path := folder / "heavy.onnx")
    head("The program's model", "Memory", "Alone, s", "Watched, s", "Added")
    for way, is_warm in itertools.product(ways, (True, False)):
        command, alone, watched = [python, "-c", _HEAVY, way, str(path)], [], []
        for _ in range(_RUNS):
            alone.append(_seconds(partial(subprocess.run, command, check=True), is_warm))
            with tempfile.TemporaryDirectory(dir=folder) as records:
                watched.append(_seconds(partial(_watch, command, Path(records)), is_warm))
        before, after = statistics.median(alone), statistics.median(watched)
        row(_WAYS[way], "Warm" if is_warm else "Cold", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:.0%}")


def _watch(command: list[str], records: Path) -> None:
    assert run_program(command, records, None, None).exit_code == 0
    assert builds_in(records)[0].passed


def _seconds(run: Callable[[], object], is_warm: bool) -> float:
    """A virtual machine may give its free memory back to its host. Its first use is then several times as slow."""
    if is_warm:
        np.ones(_WARM_BYTES, np.uint8)
    else:
        time.sleep(_SECONDS_TO_COOL)
    start = time.monotonic()
    run()
    return time.monotonic() - start


def _write_heavy_model(path: Path) -> None:
    first, nodes, weights = np.random.default_rng(0).normal(0, 0.01, (_WIDTH, _WIDTH)).astype(np.float32), [], []
    for at in range(_MATRICES):
        weights.append(numpy_helper.from_array(first + np.float32(at / 1e4), f"w{at}"))
        nodes += [helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"p{at}"])]
        nodes += [helper.make_node("Relu", [f"p{at}"], [f"x{at + 1}"])]
    model = _model(nodes, weights, [1, _WIDTH], [1, _WIDTH])
    del weights
    Path(f"{path}.whole").write_bytes(model.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def _model(
    nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], first: list[int], last: list[int]
) -> onnx.ModelProto:
    ends = ((nodes[0].input[0], first), (nodes[-1].output[0], last))
    source, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ends)
    graph = helper.make_graph(nodes, "graph", [source], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def _twins(folder: Path, seed: int) -> bool:
    onnx.save(_twin_of_the_layers(seed), folder / "twin.onnx")
    commands: dict[str, list[object]] = {
        "Layer by layer": [_PROGRAMS / "layers.py", "dilated_deconv", _BLOCKS],
        "Its ONNX twin": [_PROGRAMS / "own_builder.py", folder / "twin.onnx"],
    }
    print()
    head("The program's model", "Nodes", "Nodes left", "Builds", "Seconds", "Of them in the program")
    is_exact = True
    for number, (label, command) in enumerate(commands.items()):
        ours = [sys.executable, "-m", "trtbisect", "--no-workarounds", "--json", "-o", folder / str(number), "--"]
        start = time.monotonic()
        ran = subprocess.run([*map(str, ours), sys.executable, *map(str, command)], capture_output=True, check=True)
        seconds, report = time.monotonic() - start, json.loads(ran.stdout)
        left, stats = report["repro"]["nodes"], report["stats"]
        row(
            label,
            report["model"]["nodes"],
            left,
            stats["builds"],
            f"{seconds:.1f}",
            f"{seconds - stats['seconds']:.1f}",
        )
        is_exact &= left == 1
    return is_exact


def _twin_of_the_layers(seed: int) -> onnx.ModelProto:
    random, x = np.random.default_rng(seed), "picture"
    nodes, weights = list[onnx.NodeProto](), list[onnx.TensorProto]()

    def weight(*shape: int) -> str:
        weights.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), f"w{len(weights)}"))
        return str(weights[-1].name)

    def add(operator: str, *inputs: str, **attributes: list[int]) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"t{len(nodes)}"], f"{operator}_{name}", **attributes))  # type: ignore[arg-type]
        return name

    for number in range(_BLOCKS):
        x = add("Add", x, add("Relu", add("Conv", x, weight(8, 8, 3, 3), weight(8), pads=[1] * 4)))
        if number == _BLOCKS * 2 // 3:
            x = add("ConvTranspose", x, weight(8, 8, 3, 3), strides=[2, 2], dilations=[2, 2])
    return _model(nodes, weights, [1, 8, 64, 64], [1, 8, 131, 131])
