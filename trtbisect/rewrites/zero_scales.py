"""A pruned channel is calibrated to a scale of 0, which TensorRT refuses. Any scale gives its zeros."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes, copied, node_key
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import operand
from trtbisect.rewrites.tools.splice import Declined, Splice, Unneeded


@rewrite(
    "Changed each scale of 0 to 1 around {nodes}. Those weights are 0, and int8 stays.",
    "DequantizeLinear",
    "QuantizeLinear",
)
def replace_zero_scales(splice: Splice, node: NodeProto) -> None:
    scale = splice.value(node.input[1])
    if scale is None or scale.all():
        raise Unneeded("it has no scale of 0.")
    quantize = node if node.op_type == "QuantizeLinear" else splice.producer(node.input[0], "QuantizeLinear")
    readers = splice.readers(quantize.output[0]) if quantize else [node]
    weights = splice.value((quantize or node).input[0])
    zero_point = splice.value(node.input[2]) if operand(node, 2) else np.zeros(1)
    scales = [splice.value(reader.input[1]) if reader.op_type == "DequantizeLinear" else None for reader in readers]
    shares_it = all(other is not None and np.array_equal(other, scale) for other in scales)
    if weights is None or zero_point is None or zero_point.any() or scale.ndim > 1 or not shares_it:
        raise Declined("a scale is 0, and it is not that of symmetric weights.")
    axis = attributes(quantize or node).get("axis", 1) % max(weights.ndim, 1)
    is_zero = (scale == 0).reshape([-1 if at == axis else 1 for at in range(weights.ndim)])
    mended = splice.constant(np.where(scale == 0, np.ones_like(scale), scale))
    for member in map(copied, [quantize, *readers] if quantize else readers):
        member.input[1] = mended
        if node_key(member) == node_key(quantize or node) and (weights * is_zero).any():
            member.input[0] = splice.constant(np.where(is_zero, np.zeros_like(weights), weights))
        splice.nodes.append(member)
        splice.removed.add(node_key(member))
