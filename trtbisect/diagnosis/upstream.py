"""What to do before the model reaches TensorRT, when that lacks something which no rewrite replaces."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto

from trtbisect.builders.base import Toolchain
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import is_op

_RELEASES = "`trtbisect versions` shows whether another release takes it."


def upstream_advice(graph: Graph, nodes: Sequence[NodeProto], toolchain: Toolchain) -> str:
    if any(node.domain.startswith("com.microsoft") for node in nodes):
        return "onnxruntime's optimizer or quantizer wrote this operator. Start from the file as it was before that."
    if any(graph.schema(node) is None for node in nodes):
        return "This operator needs a plugin: load it with --staticPlugins, or export without the operator."
    if any(is_op(node, "NonZero", "NonMaxSuppression", "Unique", "Compress") for node in nodes):
        classic = any(is_op(node, "NonZero", "NonMaxSuppression") for node in nodes) and toolchain.product != "TensorRT"
        advice = "The size of its result depends on the data. Keep sizes fixed in the source, with a mask or a top-k."
        return advice + " Classic TensorRT has this operator from 8.5 on." * classic
    if graph.model.producer_name == "pytorch":
        is_dynamo = any(entry.key.startswith("pkg.torch") for node in graph.nodes for entry in node.metadata_props)
        other = f"torch.onnx.export(..., dynamo={not is_dynamo})"
        return f"PyTorch's other exporter, {other}, may write this with other operators. {_RELEASES}"
    return f"Write this with other operators where the model is made, or give TensorRT a plugin for it. {_RELEASES}"
