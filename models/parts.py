"""Shorthand for writing small ONNX models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

Shape = Sequence[int | str | None]


def dtype_of(name: str) -> int:
    return int(getattr(TensorProto, name))


def value(name: str, dtype: str, shape: Shape) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype_of(dtype), shape)


def const(name: str, data: ArrayLike, dtype: str = "INT64") -> TensorProto:
    array = np.asarray(data).astype(helper.tensor_dtype_to_np_dtype(dtype_of(dtype)))
    return numpy_helper.from_array(array, name)


def weights(name: str, shape: Sequence[int], dtype: str = "FLOAT") -> TensorProto:
    ramp = (np.arange(np.prod(shape)) % 7 + 1) / 8
    return const(name, ramp.reshape(shape), dtype)


def node(op: str, inputs: str, outputs: str, **attributes: Any) -> NodeProto:
    """Tensor names are space separated; `_` is an omitted optional tensor."""
    reads, writes = ([name if name != "_" else "" for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, reads, writes, name=f"{op}_{next(filter(None, writes))}", **attributes)


def model(
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    initializers: Sequence[TensorProto] = (),
    opset: int = 21,
) -> ModelProto:
    graph = helper.make_graph(nodes, "main", inputs, outputs, initializers)
    ir_version = 8 if opset <= 17 else 11  # TensorRT 8.5 reads nothing newer than 8.
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


def branch(nodes: Sequence[NodeProto], shape: Shape) -> GraphProto:
    result = nodes[-1].output[0]
    return helper.make_graph(nodes, f"{result}_branch", [], [value(result, "FLOAT", shape)])


def loop_body(nodes: Sequence[NodeProto], shape: Shape) -> GraphProto:
    """A Loop body that maps `state` to `next`; `i` is the iteration number."""
    inputs = [value("i", "INT64", []), value("go", "BOOL", []), value("state", "FLOAT", shape)]
    outputs = [value("again", "BOOL", []), value("next", "FLOAT", shape)]
    return helper.make_graph([node("Identity", "go", "again"), *nodes], "body", inputs, outputs)


def loop_constants() -> list[TensorProto]:
    return [const("trips", 3), const("true", True, "BOOL")]


def qdq(source: str, result: str) -> list[NodeProto]:
    return [
        node("QuantizeLinear", f"{source} scale zero", f"{source}_q"),
        node("DequantizeLinear", f"{source}_q scale zero", result),
    ]
