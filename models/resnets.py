"""ResNets with random weights and a kernel planted in them, for the benchmark on a GPU."""

from collections.abc import Callable

import numpy as np
from onnx import ModelProto

from models.haystack import Host
from models.kernels import KERNELS
from models.parts import value


def resnet18_with_a_crash() -> ModelProto:
    """The result of `or_with_constant` is multiplied into the eleventh Relu's output."""

    def plant(host: Host, x: str) -> str:
        graph = KERNELS["or_with_constant"]().graph
        host.inputs += graph.input
        host.constants += graph.initializer
        host.nodes += graph.node
        return host.op("Mul", x, host.op("ReduceMean", graph.output[0].name))

    return _resnet((2, 2, 2, 2), 1, 11, plant)


def resnet50_with_a_late_failure() -> ModelProto:
    return _resnet((3, 4, 6, 3), 4, 46, lambda host, x: host.plant("masked_attention", x))


def _resnet(depths: tuple[int, ...], expansion: int, relu: int, plant: Callable[[Host, str], str]) -> ModelProto:
    """Plants after the Relu of that number."""
    host = Host()

    def convolve(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        taps = host.random.normal(0, (channels * size * size) ** -0.5, (filters, channels, size, size))
        operands = (host.constant(taps.astype(np.float32)), host.weight(filters))
        return host.op("Conv", x, *operands, strides=[stride] * 2, pads=[size // 2] * 4)

    def activate(x: str) -> str:
        x = host.op("Relu", x)
        return plant(host, x) if sum(node.op_type == "Relu" for node in host.nodes) == relu else x

    host.inputs.append(value("pixels", "FLOAT", [1, 3, 224, 224]))
    x, channels = activate(convolve("pixels", 3, 64, 7, 2)), 64
    x = host.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, index in ((stage, index) for stage, depth in enumerate(depths) for index in range(depth)):
        host.scope, width, stride = f"/stages.{stage}.{index}", 64 << stage, 2 if stage and not index else 1
        if expansion == 1:
            inner = convolve(activate(convolve(x, channels, width, 3, stride)), width, width, 3)
        else:
            inner = activate(convolve(activate(convolve(x, channels, width, 1)), width, width, 3, stride))
            inner = convolve(inner, width, width * expansion, 1)
        shortcut = x if channels == width * expansion else convolve(x, channels, width * expansion, 1, stride)
        x, channels = activate(host.op("Add", inner, shortcut)), width * expansion
    x = host.op("Gemm", host.op("Flatten", host.op("GlobalAveragePool", x)), host.weight(channels, 1000))
    host.outputs.insert(0, value(x, "FLOAT", [1, 1000]))
    return host.finish(17)
