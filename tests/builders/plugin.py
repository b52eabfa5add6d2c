"""A real plugin library for TensorRT-RTX 1.7, and a model that needs it."""

import subprocess
from pathlib import Path

from onnx import TensorProto, helper


def compile_library(source: str, target: Path, *options: str) -> Path:
    command = ["g++", "-shared", "-fPIC", *options, "-x", "c++", "-", "-o", target, "-ldl"]
    subprocess.run(command, input=source.encode(), check=True)
    return target


def compile_plugin(folder: Path, static: bool = True) -> Path:
    """A library for --staticPlugins, or else for --dynamicPlugins, with the operator SwapAxes."""
    source = Path(__file__).with_name("swap_axes.cpp").read_text()
    return compile_library(source, folder / "libswap_axes.so", *["-DREGISTERS_ITSELF"] * static)


def plugin_model():
    """x [2, 4] -> Relu -> SwapAxes -> swapped [4, 2] -> Sigmoid. ONNX cannot infer the type of `swapped`."""
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"], name="before"),
        helper.make_node("SwapAxes", ["positive"], ["swapped"], name="swap", domain="trt.plugins"),
        helper.make_node("Sigmoid", ["swapped"], ["y"], name="after"),
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 4])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 2])]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("trt.plugins", 1)]
    return helper.make_model(helper.make_graph(nodes, "plugin", inputs, outputs), opset_imports=opsets, ir_version=8)
