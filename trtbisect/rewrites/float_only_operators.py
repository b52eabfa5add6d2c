"""Operators that TensorRT has for floats alone, on integers."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbisect.graph.facts import INTEGERS
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice, Unneeded
from trtbisect.rewrites.tools.tensor_types import rank_of, type_of


@rewrite("Replaced {nodes} with operators that TensorRT has for integers.", "MatMul", "PRelu", "Relu")
def spell_out_integer_operators(splice: Splice, node: NodeProto) -> None:
    op, source, result = splice.op, node.input[0], node.output[0]
    if (elem_type := type_of(splice, source)) not in INTEGERS:
        raise Unneeded("it does not work on integers.")
    zero = np.array(0, helper.tensor_dtype_to_np_dtype(elem_type))
    if node.op_type == "Relu":
        op("Max", source, zero, into=result)
    elif node.op_type == "PRelu":
        op("Where", op("Less", source, zero), op("Mul", source, node.input[1]), source, into=result)
    else:
        _matmul(splice, node)


def _matmul(splice: Splice, node: NodeProto) -> None:
    op, (left, right) = splice.op, node.input
    if None in (ranks := [rank_of(splice, name) for name in node.input]):
        raise Declined("the rank of an input is not known.")
    if ranks[1] != 1:
        left, right = op("Unsqueeze", left, axes=[-1]), right if ranks[0] == 1 else op("Unsqueeze", right, axes=[-3])
    # onnxruntime's ReduceSum of int32 saturates where its MatMul wraps around.
    terms = op("Cast", op("Mul", left, right), to=TensorProto.INT64)
    total = op("ReduceSum", terms, axes=[-1 if ranks[1] == 1 else -2], keepdims=0)
    op("Cast", total, into=node.output[0], to=type_of(splice, node.input[0]))
