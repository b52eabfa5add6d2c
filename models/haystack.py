"""Hides failing kernels in the middle of a transformer that builds.

A block is 20 nodes. A kernel's float inputs depend on the stream before it and its outputs feed the
stream after it (BESIDE lists the exceptions). Names say nothing about where it is.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx import TensorProto as T

from models.kernels import KERNELS
from models.parts import const, model, value

TOKENS, HEADS = 8, 4
FLOATS = (T.FLOAT, T.FLOAT16, T.BFLOAT16)
# Planted beside the stream, with their own graph inputs and outputs.
BESIDE = {"if_beside_dynamic_concat", "growing_slice_in_loop", "running_sum_scan"}


def add_prefix(graph: GraphProto, prefix: str) -> None:
    for items in (graph.input, graph.output, graph.initializer, graph.node):
        for item in items:
            item.name = prefix + item.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                add_prefix(attribute.g, prefix)


class Host:
    """A graph under construction that kernels can be planted in."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.constants: list[T] = []
        self.scope = ""

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output_0"], name, **attributes))
        return f"{name}_output_0"

    def constant(self, values: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(values, f"weight_{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.normal(0, 0.1, shape).astype("f"))

    def block(self, x: str, width: int) -> str:
        op, weight = self.op, self.weight
        normed = op("Mul", x, weight(width))
        q, k, v = (
            op("Transpose", op("Reshape", op("MatMul", normed, weight(width, width)), "split"), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = op("MatMul", op("Softmax", op("MatMul", q, k)), v)
        x = op("Add", x, op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), "merge"))
        hidden = op("Relu", op("MatMul", x, weight(width, 2 * width)))
        return op("Add", x, op("MatMul", hidden, weight(2 * width, width)))

    def plant(self, name: str, x: str) -> str:
        """Adds the kernel after the tensor `x`, and returns the tensor that takes its place."""
        graph, beside = KERNELS[name]().graph, name in BESIDE
        add_prefix(graph, f"{self.scope}/")
        self.constants += graph.initializer
        fed = not beside and any(tensor.type.tensor_type.elem_type in FLOATS for tensor in graph.input)
        upstream = self.op("ReduceSum", x, keepdims=0) if fed else ""
        for tensor in graph.input:
            dtype, inner = tensor.type.tensor_type.elem_type, tensor.name
            if fed and dtype in FLOATS:
                tensor.name = f"input_{len(self.inputs)}"
                self.op("Add", tensor.name, self.op("Cast", upstream, to=dtype))
                self.nodes[-1].output[0] = inner
            self.inputs.append(tensor)
        self.nodes += graph.node
        if beside:
            self.outputs += graph.output
            return x
        for tensor in graph.output:
            x = self.op("Add", x, self.op("ReduceSum", self.op("Cast", tensor.name, to=T.FLOAT), keepdims=0))
        return x

    def finish(self, opset: int) -> ModelProto:
        proto = model(self.nodes, self.inputs, self.outputs, self.constants, opset)
        onnx.checker.check_model(proto, full_check=True)
        return proto


def opset_for(names: Sequence[str]) -> int:
    return max((int(KERNELS[name]().opset_import[0].version) for name in names), default=17)


def haystack(names: Sequence[str], blocks: int = 50, seed: int = 0, width: int = 32) -> ModelProto:
    positions = random.Random(f"{seed} {list(names)}").sample(range(blocks // 5, blocks), len(names))
    places = dict(zip(positions, names, strict=True))
    host, x = Host(seed), "tokens"
    host.inputs.append(value(x, "FLOAT", [1, TOKENS, width]))
    host.constants += [const("split", [1, TOKENS, HEADS, width // HEADS]), const("merge", [1, TOKENS, width])]
    for index in range(blocks):
        host.scope = f"/blocks.{index}"
        if index in places:
            x = host.plant(places[index], x)
        x = host.block(x, width)
    host.outputs.insert(0, value(x, "FLOAT", [1, TOKENS, width]))
    return host.finish(opset_for(names))


def shape_flags(proto: ModelProto) -> list[str]:
    """trtexec flags that give every dynamic dimension the range 1, 4, 16."""
    shapes = {tensor.name: [d.dim_value for d in tensor.type.tensor_type.shape.dim] for tensor in proto.graph.input}
    dynamic = {name: dims for name, dims in shapes.items() if 0 in dims}
    return [
        f"--{bound}Shapes="
        + ",".join(f"{name}:" + "x".join(str(d or size) for d in dims) for name, dims in dynamic.items())
        for bound, size in (("min", 1), ("opt", 4), ("max", 16))
        if dynamic
    ]


def shuffled(proto: ModelProto, seed: int = 0) -> ModelProto:
    """The same graph with its nodes in a random topological order."""
    nodes, rng = list(proto.graph.node), random.Random(seed)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producer[name] for name in _names_read(node) if name in producer} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for source in needed:
            users[source].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    result = ModelProto()
    result.CopyFrom(proto)
    del result.graph.node[:]
    while ready:
        index = ready.pop(rng.randrange(len(ready)))
        result.graph.node.append(nodes[index])
        for user in users[index]:
            needs[user].remove(index)
            if not needs[user]:
                ready.append(user)
    return result


def _names_read(node: NodeProto) -> list[str]:
    return [*node.input, *(name for a in node.attribute for inner in a.g.node for name in _names_read(inner))]
