"""A dilated kernel is a larger one with zeros between its taps."""

import numpy as np
from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes


@rewrite("Replace the dilation by zeros in the kernel of {nodes}.", "Conv", "ConvTranspose")
def spread_dilated_kernels(splice: Splice, node: NodeProto) -> bool:
    graph, dilations = splice.graph, attributes(node).get("dilations", [1])
    if max(dilations) == 1 or node.input[1] not in graph.initializers:
        return False
    kernel = graph.store.array(graph.initializers[node.input[1]])
    extent = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilations, strict=True)]
    wide = np.zeros((*kernel.shape[:2], *extent), kernel.dtype)
    wide[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = kernel
    inputs = [node.input[0], splice.constant(wide, f"{node.input[1]}_spread"), *node.input[2:]]
    splice.add(node.op_type, inputs, node.output[0], **attributes(node) | {"dilations": None, "kernel_shape": extent})
    return True
