"""A Reshape in which the export fixed a size, usually the batch, that its input varies."""

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.splice import Splice, rewrite


@rewrite("Let the size that the export fixed follow the input in {nodes}.", "Reshape")
def free_fixed_sizes(splice: Splice, node: NodeProto) -> bool:
    proof, dims = splice.graph.proof, splice.dims(node.input[0])
    held, target = proof.sizes_held.get(node.input[-1]), splice.dims(node.output[0])
    if dims is None or target is None or held is None or -1 in list(held.flat) or 0 in target:
        return False
    lost = [axis for axis, size in enumerate(dims) if isinstance(size, str) and size not in target]
    if len(lost) != 1:
        return False
    before, after = proof.product(*dims[: lost[0]]), proof.product(*dims[lost[0] + 1 :])
    fixed = proof.quotient(proof.product(*target), proof.product(before, after))
    if not isinstance(fixed, int):
        return False
    # The axis that starts where the input's did: it has that size, or others merged into it.
    axes = [
        axis for axis, size in enumerate(target) if proof.product(*target[:axis]) == before and isinstance(size, int)
    ]
    fitting = [axis for axis in axes if int(target[axis]) % fixed == 0]
    if not fitting:
        return False
    is_free = np.arange(len(target)) == fitting[0]
    known = splice.value(node.input[1])
    minus = np.array(-1, np.int64)
    shape = splice.op("Where", is_free, minus, node.input[1]) if known is None else np.where(is_free, minus, known)
    splice.op("Reshape", node.input[0], shape, into=node.output[0], **attributes(node))
    splice.remarks.append(f"The original ran only where that size is {fixed}. Check the results at other sizes.")
    return True
