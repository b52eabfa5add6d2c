"""Nodes that return their input."""

from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes


@rewrite(
    "Remove what changes nothing among {nodes}.",
    *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose"),
)
def remove_no_ops(splice: Splice, node: NodeProto) -> bool:
    graph, source = splice.graph, node.input[0]
    if node.op_type == "Transpose":
        order = attributes(node).get("perm", [])
        is_idle = bool(order) and order == sorted(order)
    else:
        before, after = graph.facts[source], graph.facts[node.output[0]]
        is_idle = not after.guessed and before.without_value() == after.without_value()
    if not is_idle or node.output[0] in graph.outputs:
        return False
    splice.aliases[node.output[0]] = splice.aliases.get(source, source)
    return True
