"""Operators that move or pick booleans do the same to 0 and 1."""

import numpy as np
from onnx import NodeProto, TensorProto

from trtbisect.graph.protos import copied
from trtbisect.graph.work import MOVING
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Splice, Unneeded
from trtbisect.rewrites.tools.tensor_types import type_of

_PICKING = ("Concat", "Equal", "Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "Trilu", "Where")


@rewrite("Passed the booleans through {nodes} as int32.", *MOVING, *_PICKING)
def widen_booleans(splice: Splice, node: NodeProto) -> None:
    condition = {"Compress": 1, "Where": 0}.get(node.op_type)
    slots = [slot for slot, name in enumerate(node.input) if name and type_of(splice, name) == TensorProto.BOOL]
    slots = [slot for slot in slots if slot != condition]
    if not slots:
        raise Unneeded("it moves no booleans.")
    twin = copied(node)
    splice.nodes.append(twin)
    for slot in slots:
        twin.input[slot] = splice.op("Cast", node.input[slot], to=TensorProto.INT32)
    for slot, name in enumerate(node.output if node.op_type != "Equal" else ()):
        twin.output[slot] = splice.name(f"{name}_wide")
        # Not a Cast: the maximum of no elements is the lowest integer, which has to be false.
        splice.op("Greater", twin.output[slot], np.array(0, np.int32), into=name)
