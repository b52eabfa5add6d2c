"""Published models from huggingface.co: some that fail as they are, and some to plant kernels in."""

from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import ModelProto, version_converter
from safetensors.numpy import load_file

from models.haystack import Host, opset_for
from models.parts import value

FILES = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "resnet-50": ("microsoft/resnet-50", "model.safetensors"),
}


def download(name: str) -> Path:
    return Path(hf_hub_download(*FILES[name]))


def in_minilm(kernel: str, seed: int = 0) -> ModelProto:
    """The kernel planted after one of the encoder's layers."""
    opset = opset_for([kernel])
    graph = version_converter.convert_version(onnx.load(download("minilm")), opset).graph
    stream = f"/encoder/layer.{1 + seed % 4}/output/LayerNorm/Add_1_output_0"
    host, renames = Host(), dict[str, str]()
    host.scope = "/extra"
    host.inputs += graph.input
    host.outputs += graph.output
    host.constants += graph.initializer
    for node in graph.node:
        node.input[:] = [renames.get(name, name) for name in node.input]
        host.nodes.append(node)
        if stream in node.output:
            renames[stream] = host.plant(kernel, stream)
    return host.finish(opset)


def in_resnet(kernel: str, seed: int = 0) -> ModelProto:
    """ResNet-50 is published without an ONNX file, so its graph is written here around the published weights."""
    weights, host = load_file(download("resnet-50")), Host()

    def convolve(x: str, layer: str, stride: int = 1, activate: bool = True) -> str:
        taps = weights[f"{layer}.convolution.weight"]
        x = host.op("Conv", x, host.constant(taps), strides=[stride] * 2, pads=[taps.shape[-1] // 2] * 4)
        statistics = ("weight", "bias", "running_mean", "running_var")
        x = host.op(
            "BatchNormalization", x, *(host.constant(weights[f"{layer}.normalization.{s}"]) for s in statistics)
        )
        return host.op("Relu", x) if activate else x

    host.inputs.append(value("pixels", "FLOAT", [1, 3, 224, 224]))
    x = convolve("pixels", "resnet.embedder.embedder", stride=2)
    x = host.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    blocks = [(stage, index) for stage, depth in enumerate((3, 4, 6, 3)) for index in range(depth)]
    for number, (stage, index) in enumerate(blocks):
        host.scope, block = f"/stages.{stage}.{index}", f"resnet.encoder.stages.{stage}.layers.{index}"
        if number == 3 + seed % 12:
            x = host.plant(kernel, x)
        stride = 2 if stage and not index else 1
        inner = convolve(convolve(x, f"{block}.layer.0"), f"{block}.layer.1", stride)
        inner = convolve(inner, f"{block}.layer.2", activate=False)
        x = host.op("Relu", host.op("Add", inner, x if index else convolve(x, f"{block}.shortcut", stride, False)))
    head = (host.constant(np.asarray(weights[f"classifier.1.{part}"])) for part in ("weight", "bias"))
    x = host.op("Gemm", host.op("Flatten", host.op("GlobalAveragePool", x)), *head, transB=1)
    host.outputs.insert(0, value(x, "FLOAT", [1, 1000]))
    return host.finish(opset_for([kernel]))
