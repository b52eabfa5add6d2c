"""Operators that TensorRT has for floats alone, on integers."""

import math

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbisect.graph.facts import INTEGERS, MAX
from trtbisect.rewrites.tools.splice import Declined, Splice, rewrite
from trtbisect.rewrites.tools.tensor_types import rank_of, type_of

_MOST_PRODUCTS = 1 << 28


@rewrite("Spell out in integer arithmetic {nodes}.", "MatMul", "PRelu", "Relu")
def spell_out_integer_operators(splice: Splice, node: NodeProto) -> bool:
    op, source, result = splice.op, node.input[0], node.output[0]
    if (elem_type := type_of(splice, source)) not in INTEGERS:
        return False
    zero = np.array(0, helper.tensor_dtype_to_np_dtype(elem_type))
    if node.op_type == "Relu":
        op("Max", source, zero, into=result)
    elif node.op_type == "PRelu":
        op("Where", op("Less", source, zero), op("Mul", source, node.input[1]), source, into=result)
    else:
        return _matmul(splice, node)
    return True


def _matmul(splice: Splice, node: NodeProto) -> bool:
    op, (left, right), facts = splice.op, node.input, splice.graph.facts
    if None in (ranks := [rank_of(splice, name) for name in node.input]):
        return False
    depth = facts[left].points[MAX].dims[-1]
    if (products := depth * math.prod(facts[node.output[0]].points[MAX].dims)) > _MOST_PRODUCTS:
        raise Declined(f"an integer MatMul would hold {products:,} products, and the limit is {_MOST_PRODUCTS:,}.")
    if ranks[1] != 1:
        left, right = op("Unsqueeze", left, axes=[-1]), right if ranks[0] == 1 else op("Unsqueeze", right, axes=[-3])
    # onnxruntime's ReduceSum of int32 saturates where its MatMul wraps around.
    terms = op("Cast", op("Mul", left, right), to=TensorProto.INT64)
    total = op("ReduceSum", terms, axes=[-1 if ranks[1] == 1 else -2], keepdims=0)
    op("Cast", total, into=node.output[0], to=type_of(splice, node.input[0]))
    splice.remarks.append(f"An integer MatMul holds all its products, {depth:,} times the size of its result.")
    return True
