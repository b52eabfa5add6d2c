"""A node with very many inputs becomes a tree of narrow ones."""

from itertools import pairwise

from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Splice, Unneeded

_WIDEST = 32


@rewrite("Split the many inputs of {nodes} into groups.", "Concat", "Sum", "Max", "Min")
def split_wide_nodes(splice: Splice, node: NodeProto) -> None:
    settings, inputs = attributes(node), list(node.input)
    if len(inputs) <= _WIDEST:
        raise Unneeded("it has few inputs.")
    while len(inputs) > _WIDEST:
        groups = [inputs[start:end] for start, end in pairwise(range(0, len(inputs) + _WIDEST, _WIDEST))]
        inputs = [splice.op(node.op_type, *group, **settings) for group in groups]
    splice.op(node.op_type, *inputs, into=node.output[0], **settings)
