"""The axes that an operator works across. Along any other axis, it treats each slice by itself."""

from collections.abc import Iterable

from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.shaping import operand
from trtbisect.rewrites.tools.splice import Splice

ELEMENTWISE = {
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitShift", "BitwiseAnd", "BitwiseNot"),
    *("BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Cosh", "Div", "Elu", "Equal"),
    *("Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf"),
    *("IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not"),
    *("Or", "PRelu", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tan", "Tanh", "ThresholdedRelu", "Where", "Xor"),
}
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "ScatterElements", "Split"), 0),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
}
_PER_SAMPLE = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"),
    *("GroupNormalization", "InstanceNormalization", "MaxPool"),
}


def working_axes(splice: Splice, node: NodeProto, rank: int) -> set[int] | None:
    """Of the first input, which has this rank. None if they are not known."""
    axes = _axes(splice, node, rank)
    return None if axes is None else {int(axis) % rank for axis in axes}


def _axes(splice: Splice, node: NodeProto, rank: int) -> Iterable[int] | None:
    op, settings = node.op_type, attributes(node)
    if op in ELEMENTWISE or op in ("Expand", "Transpose"):
        return ()
    if op.lower().endswith(("softmax", "hardmax")) and splice.graph.opset < 13:
        return range(settings.get("axis", 1) % rank, rank)
    if op in _DEFAULT_AXIS:
        return [settings.get("axis", _DEFAULT_AXIS[op])]
    if op in ("LayerNormalization", "RMSNormalization"):
        return range(settings.get("axis", -1) % rank, rank)
    if op in _PER_SAMPLE and not node.output[1:]:
        return range(1, rank)
    if op in ("Gemm", "MatMul"):
        return [0 if settings.get("transA") else -1]
    if op.startswith("Reduce") or op == "CumSum":
        axes = splice.value(node.input[1]) if operand(node, 1) else settings.get("axes", [])
        if axes is None:
            return None
        listed = axes if isinstance(axes, list) else axes.ravel().tolist()
        return listed if listed or settings.get("noop_with_empty_axes") else range(rank)
    if op == "Slice" and operand(node, 1) and (starts := splice.dims(node.input[1])) and isinstance(starts[0], int):
        return splice.value(node.input[3]) if operand(node, 3) else range(starts[0])
    if op == "Pad" and operand(node, 1) and not operand(node, 3) and (pads := splice.value(node.input[1])) is not None:
        return [axis for axis in range(rank) if pads[axis::rank].any()]
    return None
