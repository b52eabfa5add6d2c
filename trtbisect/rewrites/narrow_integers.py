"""Quantized and other narrow integer tensors that TensorRT refuses.

TensorRT refuses such a tensor wherever it is, so all the nodes that are joined by them change together.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from onnx import NodeProto, TensorProto

from trtbisect.graph.protos import all_graphs, is_op, node_key
from trtbisect.rewrites.tools.carriers import RANGES, Carriers
from trtbisect.rewrites.tools.integer_steps import INTEGER_STEPS
from trtbisect.rewrites.tools.quantized_steps import QUANTIZED_STEPS
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Splice, Unneeded
from trtbisect.rewrites.tools.tensor_types import MICROSOFT, type_of

_QUANTIZED = (*QUANTIZED_STEPS, *(f"{MICROSOFT}.{operator}" for operator in QUANTIZED_STEPS))
_MISREAD = "The other uint8 Q/DQ pairs were replaced too, because TensorRT would read them as int8."


@dataclass
class _Survey:
    """What the edits of one call share."""

    places: dict[str, tuple[int, int]]
    """By key: the number of a node's graph or body, and its position there."""
    unsigned: list[NodeProto]
    """The QuantizeLinear nodes that write uint8."""
    replaced: set[str] = field(default_factory=set)


_surveys: WeakKeyDictionary[Splice, _Survey] = WeakKeyDictionary()


@rewrite("Used a wider type for the small integers around {nodes}.", *INTEGER_STEPS, fp32=True)
def widen_narrow_integers(splice: Splice, node: NodeProto) -> None:
    _replace_region(splice, node, keeps_int8=True)


@rewrite("Replaced the quantized arithmetic around {nodes} with fp32. Symmetric int8 stays.", *_QUANTIZED, fp32=True)
def lower_quantization(splice: Splice, node: NodeProto) -> None:
    if _is_symmetric_int8(splice, node):
        raise Unneeded("it is symmetric int8 already.")
    _replace_region(splice, node, keeps_int8=True)


@rewrite("Replaced all the quantized arithmetic around {nodes} with fp32.", *_QUANTIZED, fp32=True)
def emulate_quantization(splice: Splice, node: NodeProto) -> None:
    _replace_region(splice, node, keeps_int8=False)


@rewrite(
    "Replaced the quantized arithmetic around {nodes} with fp32. A value may round to the next step.",
    *_QUANTIZED,
    exact=False,
    fp32=True,
)
def approximate_quantization(splice: Splice, node: NodeProto) -> None:
    """For when `lower_quantization` fails the comparison: onnxruntime's integer kernels have roundings of their own."""
    lower_quantization.edit(splice, node)


def _is_symmetric_int8(splice: Splice, node: NodeProto) -> bool:
    if not is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return False
    zeros = [splice.value(name) for name in node.input[2:] if name]
    quantized = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
    return type_of(splice, quantized) == TensorProto.INT8 and all(zero is not None and not zero.any() for zero in zeros)


def _replace_region(splice: Splice, node: NodeProto, keeps_int8: bool) -> None:
    if not _has_step(splice, node):
        raise Unneeded("it has no small integers that can be carried.")
    survey = _survey(splice)
    scope = survey.places[node_key(node)][0]
    region = _region(splice, [node], survey, scope)
    is_quantized = any(member.op_type in QUANTIZED_STEPS for member in region.values())
    if is_quantized and (misread := _region(splice, survey.unsigned, survey, scope)).keys() - region.keys():
        splice.remarks.append(_MISREAD)
        region |= misread
    carriers = Carriers(splice, keeps_int8 and is_quantized)
    for key in sorted(region, key=survey.places.__getitem__):
        (QUANTIZED_STEPS | INTEGER_STEPS)[region[key].op_type](carriers, region[key])
    splice.removed.update(region)
    survey.replaced.update(region)


def _survey(splice: Splice) -> _Survey:
    if splice not in _surveys:
        survey = _surveys[splice] = _Survey({}, [])
        for number, scope in enumerate(all_graphs(splice.graph.model.graph)):
            for position, node in enumerate(scope.node):
                survey.places[node_key(node)] = (number, position)
                if is_op(node, "QuantizeLinear") and type_of(splice, node.output[0]) == TensorProto.UINT8:
                    survey.unsigned.append(node)
    return _surveys[splice]


def _region(splice: Splice, seeds: Iterable[NodeProto], survey: _Survey, scope: int) -> dict[str, NodeProto]:
    found, waiting = dict[str, NodeProto](), list(seeds)
    while waiting:
        key = node_key(node := waiting.pop())
        if key in found or key in survey.replaced or survey.places[key][0] != scope or not _has_step(splice, node):
            continue
        found[key] = node
        for name in _narrow(splice, node.input):
            if (producer := splice.producer(name)) and name not in splice.graph.proof.constants:
                waiting.append(producer)
        waiting += [reader for name in _narrow(splice, node.output) for reader in splice.readers(name)]
    return found


def _narrow(splice: Splice, names: Iterable[str]) -> list[str]:
    return [name for name in names if name and type_of(splice, name) in RANGES]


def _has_step(splice: Splice, node: NodeProto) -> bool:
    if node.op_type in QUANTIZED_STEPS:
        is_bias = node.op_type == "DequantizeLinear" and type_of(splice, node.input[0]) == TensorProto.INT32
        is_known = node.domain in ("", "ai.onnx", MICROSOFT)
        return is_known and (is_bias or bool(_narrow(splice, [*node.input, *node.output])))
    operands = node.input[:1] if node.op_type == "CastLike" else node.input
    return is_op(node, *INTEGER_STEPS) and bool(_narrow(splice, [*operands, *node.output]))
