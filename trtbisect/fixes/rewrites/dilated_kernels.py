"""A dilated kernel is a larger one with zeros between its taps."""

import numpy as np
from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes


@rewrite("Replace the dilation by zeros in the kernel of {nodes}.", "Conv", "ConvTranspose")
def spread_dilated_kernels(splice: Splice, node: NodeProto) -> bool:
    dilations = attributes(node).get("dilations", [1])
    if max(dilations) == 1 or (kernel := splice.value(node.input[1])) is None:
        return False
    extent = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilations, strict=True)]
    wide = np.zeros((*kernel.shape[:2], *extent), kernel.dtype)
    wide[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = kernel
    settings = attributes(node) | {"dilations": None, "kernel_shape": extent}
    splice.op(node.op_type, node.input[0], wide, *node.input[2:], into=node.output[0], **settings)
    return True
