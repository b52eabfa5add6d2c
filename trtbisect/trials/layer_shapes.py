"""ONNX cannot infer the outputs of TensorRT's layers, so TensorRT is asked, one layer at a time."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtbisect.builders.base import Builder
from trtbisect.flags import Settings
from trtbisect.graph.cut import describe
from trtbisect.graph.facts import Point, is_tracked, static_fact
from trtbisect.graph.index import Graph
from trtbisect.graph.layers import SHAPE, group_of, weight_slots
from trtbisect.graph.protos import copied
from trtbisect.graph.weights import WeightStore
from trtbisect.support.files import remove

LayerOutput = tuple[int | None, tuple[int | None, ...] | None, bytes | None]
"""Its type, sizes and values, as far as they are known."""
_UNKNOWN: LayerOutput = (None, None, None)
_NEVER_INPUTS = (TensorProto.INT4, TensorProto.FLOAT4E2M1)


class LayerShapes:
    def __init__(self, builder: Builder, settings: Settings, store: WeightStore) -> None:
        self._builder, self._store = builder, store
        self._settings = settings.only(
            lambda flag: flag.names == "files" or flag.name in ("--stronglyTyped", "--device")
        )
        self._answers: dict[bytes, list[LayerOutput] | None] = {}

    def __call__(
        self, source: ModelProto, node: NodeProto, inputs: Sequence[tuple[int, Point] | None]
    ) -> list[LayerOutput] | None:
        """None if the layer is wrong for these inputs. The borders of a loop have no shapes by themselves."""
        if group_of(node) is not None or not node.output:
            return [_UNKNOWN] * len(node.output)
        content = _alone(source, node, inputs).SerializeToString()
        if content not in self._answers:
            has_values = node.op_type == SHAPE or all(given and given[1].value is not None for given in inputs)
            self._answers[content] = self._ask(content, node, has_values)
        return self._answers[content]

    def _ask(self, content: bytes, node: NodeProto, has_values: bool) -> list[LayerOutput] | None:
        (path := self._store.folder / f"layer-{uuid.uuid4().hex}.onnx").write_bytes(content)
        try:
            tensors = self._builder.parsed_tensors(path, self._settings)
        finally:
            remove(path)
        if not tensors:
            return [_UNKNOWN] * len(node.output)
        results: list[LayerOutput] = []
        for name in node.output:
            if name and name not in tensors:
                return None
            if not (tensor := tensors.get(name)):
                results.append(_UNKNOWN)
                continue
            value = None
            if has_values and tensor.values is not None and is_tracked(tensor.elem_type, tensor.dims):
                value = np.array(tensor.values, helper.tensor_dtype_to_np_dtype(tensor.elem_type)).tobytes()
            results.append((tensor.elem_type, tuple(None if dim < 0 else dim for dim in tensor.dims), value))
        return results


def _alone(source: ModelProto, node: NodeProto, inputs: Sequence[tuple[int, Point] | None]) -> ModelProto:
    """Weights whose values do not matter are left without data."""
    model = ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
    model.graph.node.add(op_type=node.op_type, domain=node.domain, name="layer", attribute=node.attribute)
    model.graph.node[0].input.extend(node.input)
    model.graph.node[0].output.extend(node.output)
    weights = weight_slots(node)
    for slot, (name, (elem_type, point)) in enumerate(zip(node.input, filter(None, inputs), strict=True)):
        if point.value is not None:
            values = static_fact(elem_type, point.dims, point.value).array()
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        elif slot in weights or elem_type in _NEVER_INPUTS:
            model.graph.initializer.add(name=name, data_type=elem_type, dims=point.dims)
        else:
            model.graph.input.append(helper.make_tensor_value_info(name, elem_type, point.dims))
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in node.output if name)
    return model


def with_layer_shapes(loaded: Graph, builder: Builder, settings: Settings) -> Graph:
    """What no single layer tells is declared as TensorRT sees it in the whole network. So are the outputs."""
    loaded.store.layer_outputs = LayerShapes(builder, settings, loaded.store)
    graph = Graph(loaded.model, loaded.shapes.values(), loaded.store)  # Without what was inferred so far.
    model = copied(graph.model)
    if loaded.file and (guessed := [name for name in graph.producer if graph.facts[name].guessed]):
        tensors, declared = builder.parsed_tensors(loaded.file, settings), {*graph.declared}
        for name in (name for name in guessed if name in tensors and name not in declared):
            dims = [None if dim < 0 else dim for dim in tensors[name].dims]
            value = helper.make_tensor_value_info(name, tensors[name].elem_type, dims)
            outputs = [output for output in model.graph.output if output.name == name]
            (outputs[0] if outputs else model.graph.value_info.add()).CopyFrom(value)
    facts = graph.derive(copied(model)).facts
    for output in model.graph.output:
        if not output.HasField("type"):
            output.CopyFrom(describe(output.name, facts[output.name]))
    typed = graph.derive(model)
    typed.file = loaded.file
    return typed
