"""CumProd in steps: after k of them, each element is the product of the 2^k that end with it."""

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.shaping import along
from trtbisect.rewrites.tools.splice import Splice, rewrite


@rewrite("Multiply shifted copies in the place of {nodes}.", "CumProd")
def multiply_in_steps(splice: Splice, node: NodeProto) -> bool:
    settings, dims, given = attributes(node), splice.dims(node.input[0]), splice.value(node.input[1])
    if not dims or given is None or not isinstance(size := dims[axis := given.item() % len(dims)], int):
        return False

    def shifted(values: Formula, by: int) -> Formula:
        sources = np.arange(size, dtype=np.int64) + (by if settings.get("reverse") else -by)
        exists = Formula.of(splice, along(splice, (sources >= 0) & (sources < size), axis, len(dims)))
        return values.holding(splice.op("Gather", values.operand, sources % size, axis=axis)).where(exists, 1)

    product = Formula.of(splice, node.input[0])
    product = shifted(product, 1) if settings.get("exclusive") else product
    for step in range((size - 1).bit_length()):
        product *= shifted(product, 2**step)
    product.write(node.output[0])
    return True
