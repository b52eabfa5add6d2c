"""Ordinary operators on narrow integers, done on their carriers."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbisect.graph.protos import attributes, copied
from trtbisect.graph.work import MOVING
from trtbisect.rewrites.tools.carriers import INT8_ZERO, ONE, RANGES, Carrier, Carriers, real
from trtbisect.rewrites.tools.splice import Declined
from trtbisect.rewrites.tools.tensor_types import FLOATS, type_of

Step = Callable[[Carriers, NodeProto], None]

SELECTING = (
    *("ArgMax", "ArgMin", "Clip", "Concat", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("MaxPool", "Min", "NonZero", "Pad", "ReduceMax", "ReduceMin", "Relu", "Resize", "ScatterElements", "ScatterND"),
    *("Shape", "Sign", "Size", "TopK", "Trilu", "Where"),
)
"""They cannot overflow."""
_ARITHMETIC = ("Abs", "Add", "CumSum", "Div", "Mul", "ReduceSum", "Sub", "BitwiseAnd", "BitwiseOr", "BitwiseXor")


def _same_operator(carriers: Carriers, node: NodeProto) -> None:
    splice, settings, operator = carriers.splice, attributes(node), node.op_type
    if (operator == "Resize" and settings.get("mode", b"nearest") != b"nearest") or settings.get("extrapolation_value"):
        raise Declined("runtimes round differently when they interpolate integers.")
    if settings.get("reduction") in (b"add", b"mul"):
        raise Declined("a scatter that sums or multiplies narrow integers may overflow.")
    twin, source = copied(node), Carrier("")
    narrow = [slot for slot, name in enumerate(node.input) if name and type_of(splice, name) in RANGES]
    first = carriers.carrier(node.input[0]) if narrow == [0] else None
    if first and (operator in MOVING or (operator == "MaxPool" and not first.is_unrounded)):
        source = first
        twin.input[0] = carriers.read(node.input[0], real(first.offset)) if first.is_int8 else first.name
    else:
        for slot in narrow:
            held = carriers.carrier(node.input[slot])
            is_measured = operator in ("Shape", "Size")
            twin.input[slot] = held.name if held and is_measured else carriers.read(node.input[slot])
            if held and held.is_int8 and not is_measured:
                splice.remarks.append(f"{operator} of int8 is done in float32, so the layer after it loses int8.")
    twin.name = splice.name(f"{node.name or operator}/wide")
    splice.nodes.append(twin)
    for slot, name in enumerate(node.output):
        if name and type_of(splice, name) in RANGES:
            wide = twin.output[slot] = splice.name(f"{name}_wide")
            wide = splice.op("QuantizeLinear", wide, ONE, INT8_ZERO) if source.is_int8 else wide
            carriers.write(name, source._replace(name=wide))


def _cast(carriers: Carriers, node: NodeProto) -> None:
    splice, source, result = carriers.splice, node.input[0], node.output[0]
    before, after = type_of(splice, source), type_of(splice, result)
    if after not in RANGES:
        splice.op("Cast", carriers.read(source), into=result, to=after)
        return
    wide, (low, high) = carriers.wide_type(result), RANGES[after]
    values = carriers.read(source) if before in RANGES else source
    least, most = (0, 1) if before == TensorProto.BOOL else RANGES.get(before, (low - 1, high + 1))
    if low <= least and most <= high:
        carriers.write(result, Carrier(splice.op("Cast", values, to=wide)))
    elif before in FLOATS and before != TensorProto.DOUBLE and wide == TensorProto.FLOAT and high > 15:
        carriers.write(result, Carrier(carriers.cast(source, wide), is_unrounded=True))
    elif before in FLOATS and high <= 15:
        raise Declined("runtimes round differently when they cast to 4 bits.")
    else:
        is_long = before in (TensorProto.INT64, TensorProto.UINT32) or after == TensorProto.UINT32
        whole = TensorProto.INT64 if is_long else TensorProto.INT32
        carriers.write(result, carriers.wrapped(splice.op("Cast", values, to=whole), whole, like=result))


def _arithmetic(carriers: Carriers, node: NodeProto) -> None:
    splice, settings, operator, result = carriers.splice, attributes(node), node.op_type, node.output[0]
    op, (low, high) = splice.op, RANGES[type_of(splice, result)]
    whole = TensorProto.INT64 if high > 2**15 else TensorProto.INT32
    dtype = helper.tensor_dtype_to_np_dtype(whole)
    first, *rest = (
        op("Cast", carriers.read(name), to=whole) if name and type_of(splice, name) in RANGES else name
        for name in node.input
    )
    if operator in ("Neg", "BitwiseNot"):
        found = op("Sub", np.array(0 if operator == "Neg" else -1, dtype), first)
    elif operator == "Mod":
        found = op("Sub", first, op("Mul", op("Div", first, rest[0]), rest[0]))
        if low and not settings.get("fmod"):  # The result takes the divisor's sign.
            is_opposed = op("Less", op("Mul", found, rest[0]), np.array(0, dtype))
            found = op("Where", is_opposed, op("Add", found, rest[0]), found)
    elif operator == "BitShift":
        if low:
            raise Declined("only unsigned integers are shifted.")
        bits = high.bit_length()
        factor = op("Gather", 2 ** np.arange(bits + 1, dtype=dtype), op("Min", rest[0], np.array(bits, dtype)))
        found = op("Mul" if settings["direction"] == b"LEFT" else "Div", first, factor)
    else:
        found = op(operator, first, *rest, **settings)
    carriers.write(result, carriers.wrapped(found, whole, like=result))


def _filled(carriers: Carriers, node: NodeProto) -> None:
    splice, result = carriers.splice, node.output[0]
    wide = carriers.wide_type(result)
    fill = helper.make_tensor("value", wide, [1], splice.graph.store.array(attributes(node)["value"]).ravel().tolist())
    carriers.write(result, Carrier(splice.op("ConstantOfShape", node.input[0], value=fill)))


INTEGER_STEPS: dict[str, Step] = {
    **dict.fromkeys((*MOVING, *SELECTING), _same_operator),
    **dict.fromkeys((*_ARITHMETIC, "BitShift", "BitwiseNot", "Mod", "Neg"), _arithmetic),
    "Cast": _cast,
    "CastLike": _cast,
    "ConstantOfShape": _filled,
}
