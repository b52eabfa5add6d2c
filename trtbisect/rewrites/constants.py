"""Computes ahead of time what depends only on weights and static shapes."""

from onnx import NodeProto

from trtbisect.graph.protos import is_op
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Splice, Unneeded


@rewrite("Replaced {nodes} with a constant, since the result is always the same.")
def fold_constants(splice: Splice, node: NodeProto) -> None:
    if is_op(node, "Constant") or any(map(splice.is_result, node.output)):
        raise Unneeded("it is a constant already, or an output.")
    for name in filter(None, node.output):
        if (values := splice.value(name)) is None:
            raise Unneeded("its result depends on the inputs.")
        splice.weights.append(splice.graph.store.tensor(values, name))
