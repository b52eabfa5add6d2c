"""An If whose branches give equal shapes."""

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes, has_nested_bodies
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice

# These can fail on values that the condition was there to keep from them.
_PARTIAL = ("Compress", "Gather", "Mod", "OneHot", "Reshape", "Scatter", "Sequence", "Squeeze", "TopK")


@rewrite("Replaced {nodes} with both branches and a Where.", "If")
def select_instead_of_branching(splice: Splice, node: NodeProto) -> None:
    branches = [attributes(node)[name] for name in ("then_branch", "else_branch")]
    results = zip(*([value.name for value in body.output] for body in branches), strict=True)
    if has_nested_bodies(node) or not all(splice.has_dims_of(*pair) for pair in results):
        raise Declined("its branches may give different shapes, or hold more control flow.")
    if any(_can_fail(splice, inner) for body in branches for inner in body.node):
        raise Declined("a branch could fail on the values that the condition keeps from it.")
    condition = node.input[0]
    if splice.dims(condition) != ():
        condition = splice.op("Reshape", condition, np.zeros(0, np.int64))
    for if_true, if_false, output in zip(*(splice.inline(body, []) for body in branches), node.output, strict=True):
        splice.op("Where", condition, if_true, if_false, into=output)


def _can_fail(splice: Splice, node: NodeProto) -> bool:
    divides_integers = node.op_type == "Div" and splice.dtype(node.output[0]).kind != "f"
    if not (divides_integers or node.op_type.startswith(_PARTIAL)):
        return False
    dims = splice.dims(node.input[0])
    is_static = dims is not None and all(isinstance(size, int) for size in dims)
    return not (is_static and splice.graph.proof.constants.issuperset(filter(None, node.input[1:])))
