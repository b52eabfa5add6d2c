"""Computes ahead of time what depends only on weights and static shapes."""

from onnx import NodeProto

from trtbisect.graph.protos import is_op
from trtbisect.rewrites.tools.splice import Splice, rewrite


@rewrite("Fold the constants among {nodes}.")
def fold_constants(splice: Splice, node: NodeProto) -> bool:
    if is_op(node, "Constant") or any(map(splice.is_result, node.output)):
        return False
    for name in filter(None, node.output):
        if (values := splice.value(name)) is None:
            return False
        splice.weights.append(splice.graph.store.tensor(values, name))
    return True
