"""TopK for any K. Counting the elements that come before each gives its place in the order."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import ints, operand, sliced
from trtbisect.rewrites.tools.splice import Declined, Splice
from trtbisect.rewrites.tools.tensor_types import rank_of


@rewrite("Replaced {nodes} with a comparison of all pairs, and ScatterElements.", "TopK")
def rank_by_counting(splice: Splice, node: NodeProto) -> None:
    op, source, settings = splice.op, node.input[0], attributes(node)
    if not (rank := rank_of(splice, source)) or splice.graph.opset < 11:
        raise Declined("the rank of its input is not known, or its opset is below 11.")
    axis = settings.get("axis", -1) % rank
    positions = Formula.size(splice, source, axis).counting(axis, rank).operand
    own, other = (op("Unsqueeze", source, axes=[at]) for at in (axis + 1, axis))
    is_earlier = op("Less", *(op("Unsqueeze", positions, axes=[at]) for at in (axis, axis + 1)))
    is_better = op("Greater", *((other, own) if settings.get("largest", 1) else (own, other)))
    # With And and Or in place of this Where, TensorRT 8.5 counts wrongly.
    by_place, by_value = (op("Cast", test, to=TensorProto.INT32) for test in (is_earlier, is_better))
    places = op("ReduceSum", op("Where", op("Equal", own, other), by_place, by_value), axes=[axis + 1], keepdims=0)
    everywhere = op("Expand", positions, op("Shape", source))
    order = op("ScatterElements", everywhere, places, everywhere, axis=axis)
    chosen = sliced(splice, order, axis, 0, operand(node, 1) or ints(settings["k"]))
    op("GatherElements", source, chosen, axis=axis, into=node.output[0] or None)
    op("Identity", chosen, into=node.output[1] or None)
