"""Nodes that return their input."""

from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes


@rewrite(
    "Remove what changes nothing among {nodes}.",
    *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose"),
)
def remove_no_ops(splice: Splice, node: NodeProto) -> bool:
    source, result = node.input[0], node.output[0]
    if node.op_type == "Transpose":
        order = attributes(node).get("perm", [])
        is_idle = bool(order) and order == sorted(order)
    else:
        is_alike = splice.elem_type(source) == splice.elem_type(result)
        is_idle = is_alike and (node.op_type in ("Cast", "Identity") or splice.has_dims_of(result, source))
    if not is_idle or splice.is_result(result):
        return False
    splice.alias(result, source)
    return True
