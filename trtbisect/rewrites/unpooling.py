"""MaxUnpool writes each value to the place that MaxPool took it from."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import ints, joined, operand, sizes_of
from trtbisect.rewrites.tools.splice import Splice


@rewrite("Replaced {nodes} with ScatterElements into zeros.", "MaxUnpool")
def scatter_instead_of_unpooling(splice: Splice, node: NodeProto) -> None:
    op, source, settings = splice.op, node.input[0], attributes(node)
    rank = len(settings["kernel_shape"])
    strides, pads = settings.get("strides", [1] * rank), settings.get("pads", [0] * 2 * rank)
    sizes = [
        ((Formula.size(splice, source, axis + 2) - 1) * strides[axis] + (kernel - sum(pads[axis::rank]))).operand
        for axis, kernel in enumerate(settings["kernel_shape"])
    ]
    shape = operand(node, 2) or joined(splice, sizes_of(splice, source, [0, 1]), *sizes)
    zeros = op("Expand", np.zeros((), splice.dtype(source)), shape)
    flat = (op("Reshape", name, ints(-1)) for name in (zeros, node.input[1], source))
    op("Reshape", op("ScatterElements", *flat), shape, into=node.output[0])
