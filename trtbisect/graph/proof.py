"""What holds for a tensor at every shape, as opposed to `facts`, which are samples.

A size is a number or a symbol. Two sizes are equal only if they follow from static or identically named dimensions,
and a value is constant only if it follows from those and from weights. Shapes that the model merely declares for its
inner tensors are not believed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trtbisect.graph.facts import INTEGERS, Facts
from trtbisect.graph.inference import is_random
from trtbisect.graph.profile import declared_dims
from trtbisect.graph.protos import all_nodes, attributes, bodies, called_functions, copied, is_op, names_read
from trtbisect.graph.weights import Array

Size = int | str
Sizes = tuple[Size, ...]
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


class Proof:
    def __init__(self, model: ModelProto, facts: Facts) -> None:
        self._model, self._facts = model, facts
        self.dims: dict[str, Sizes] = {}
        """A tensor whose rank is not known is absent."""
        self.constants: set[str] = set()
        self.sizes_held: dict[str, Array] = {}
        """The sizes that short integer tensors hold, as arrays of objects."""
        self._terms: dict[object, str] = {}
        for value in model.graph.input:
            if value.type.tensor_type.HasField("shape"):
                self.dims[value.name] = _sizes_of(value, value.name)
        self._walk(model.graph)

    def small_value(self, name: str) -> Array | None:
        """The value of a constant that is small enough to take part in shape arithmetic."""
        fact = self._facts[name]
        if name not in self.constants:
            return None
        if name in self.sizes_held:
            return self.sizes_held[name].astype(helper.tensor_dtype_to_np_dtype(fact.elem_type))
        return fact.array() if fact.is_constant else None

    def _walk(self, graph: GraphProto) -> None:
        for tensor in graph.initializer:
            self.dims[tensor.name] = tuple(tensor.dims)
            self._add_constant(tensor.name)
        for node in graph.node:
            for body in bodies(node):
                for value in body.input:  # Loop state may change its shape in every round.
                    self.dims[value.name] = _unknown(value.name, len(self._facts[value.name].dims))
                self._walk(body)
            self._follow(node)

    def _follow(self, node: NodeProto) -> None:
        found = self._branch_dims(node) if is_op(node, "If") else [] if bodies(node) else self._output_dims(node)
        self.dims.update((name, dims) for name, dims in zip(node.output, found, strict=False) if dims is not None)
        is_known = onnx.defs.has(node.op_type) and not any(map(is_random, all_nodes([node])))
        if is_known and not node.domain and self.constants.issuperset(names_read(node)):
            for name in filter(None, node.output):
                self._add_constant(name)
        elif is_op(node, node.op_type) and node.output and (held := self._held_by(node)) is not None:
            self.sizes_held[node.output[0]], self.dims[node.output[0]] = held, held.shape
            if all(isinstance(size, int) for size in held.flat):
                self.constants.add(node.output[0])

    def _add_constant(self, name: str) -> None:
        self.constants.add(name)
        if (fact := self._facts[name]).is_constant:
            self.dims[name] = fact.array().shape
            if fact.elem_type in INTEGERS:
                self.sizes_held[name] = fact.array().astype(object)

    def _branch_dims(self, node: NodeProto) -> list[Sizes | None]:
        found: list[Sizes | None] = []
        for name, *results in zip(node.output, *(body.output for body in bodies(node)), strict=False):
            first, second = (self.dims.get(result.name) for result in results)
            if first is None or second is None or len(first) != len(second):
                found.append(None)
            else:
                options = zip(first, second, _unknown(name, len(first)), strict=True)
                found.append(tuple(one if one == other else unknown for one, other, unknown in options))
        return found

    def _output_dims(self, node: NodeProto) -> list[Sizes | None]:
        if is_op(node, "ConstantOfShape", "Expand", "Reshape") and node.input[-1] in self.sizes_held:
            target, source = tuple(self.sizes_held[node.input[-1]].flat), self.dims.get(node.input[0])
            if node.op_type == "ConstantOfShape":
                return [target]
            if node.op_type == "Expand":
                return [None if source is None else _broadcast(node.output[0], source, target)]
            if len(node.input) == 2:
                return [_reshaped(node, source, target)]
        inferred = self._infer(node)
        # Only a Squeeze without axes makes a rank depend on a size.
        keeps_rank = not is_op(node, "Squeeze") and all(name in self.dims for name in node.input if name)
        return [
            inferred.get(name, _unknown(name, len(fact.dims)) if keeps_rank and not fact.guessed else None)
            for name, fact in ((name, self._facts[name]) for name in node.output)
        ]

    def _infer(self, node: NodeProto) -> dict[str, Sizes]:
        model = ModelProto(ir_version=max(self._model.ir_version, 4), opset_import=self._model.opset_import)
        model.functions.extend(called_functions(self._model, [node]))
        model.graph.node.append(copied(node))
        for name in dict.fromkeys(filter(None, node.input)):
            if (value := self.small_value(name)) is not None:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
            elif elem_type := self._facts[name].elem_type:
                model.graph.input.append(helper.make_tensor_value_info(name, elem_type, self.dims.get(name)))
        try:
            inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return {}
        # ONNX numbers the symbols that it makes up from 0 in each call, so only those that it was given count.
        given = {size for name in node.input for size in self.dims.get(name, ())}
        shaped = (value for value in inferred if value.type.tensor_type.HasField("shape"))
        return {value.name: _sizes_of(value, value.name, given) for value in shaped}

    def _held_by(self, node: NodeProto) -> Array | None:
        op, settings = node.op_type, attributes(node) if not bodies(node) else {}
        if op in ("Shape", "Size") and (dims := self.dims.get(node.input[0])) is not None:
            if op == "Shape":
                return np.array(dims, object)[settings.get("start") : settings.get("end")]
            return np.array(self._term("Size", *dims) if _symbols(dims) else math.prod(dims), object)
        if not node.input or not all(name in self.sizes_held for name in node.input):
            return None
        first, *rest = (self.sizes_held[name] for name in node.input)
        if op in ("Add", "Sub", "Mul", "Div", "Mod"):
            return np.asarray(np.frompyfunc(lambda *pair: self._term(op, *pair), 2, 1)(first, rest[0]), object)
        if op == "Concat":
            return np.concatenate([first, *rest], settings["axis"])
        if op == "Identity" or (op == "Cast" and settings["to"] in INTEGERS):
            return first
        shape = self.dims.get(node.output[0])
        if shape is None or _symbols(shape) or not self.constants.issuperset(node.input[1:]):
            return None
        if op in ("Reshape", "Squeeze", "Unsqueeze") and first.size == math.prod(shape):
            return first.reshape(tuple(map(int, shape)))
        if op == "Gather" and first.ndim == 1 and all(-first.size <= index < first.size for index in rest[0].flat):
            return np.asarray(first[rest[0].astype(int)], object)
        if op == "Slice" and first.ndim == 1 and rest:
            return first[rest[0].item() : rest[1].item() : rest[3].item() if rest[3:] else 1]
        return None

    def _term(self, op: str, *operands: Any) -> Size:
        """The same sum on the same sizes gives the same symbol."""
        if op in _ARITHMETIC and not _symbols(operands):
            return _ARITHMETIC[op](*operands)
        return self._terms.setdefault((op, operands), f"term {len(self._terms)}")


def _symbols(sizes: Sizes) -> list[str]:
    return [size for size in sizes if isinstance(size, str)]


def _unknown(name: str, rank: int) -> Sizes:
    return tuple(f"axis {axis} of {name}" for axis in range(rank))


def _sizes_of(value: ValueInfoProto, name: str, symbols: set[Size] | None = None) -> Sizes:
    def is_named(symbol: str) -> bool:
        # Some exporters call every dynamic dimension "?" or "-1".
        return symbol in symbols if symbols is not None else any(map(str.isalpha, symbol))

    dims = value.type.tensor_type.shape.dim
    options = zip(declared_dims(value), dims, _unknown(name, len(dims)), strict=True)
    return tuple(
        size if size is not None else dim.dim_param if is_named(dim.dim_param) else unknown
        for size, dim, unknown in options
    )


def _broadcast(name: str, first: Sizes, second: Sizes) -> Sizes:
    rank = max(len(first), len(second))
    padded = ((1,) * (rank - len(sizes)) + sizes for sizes in (first, second))
    found = []
    for *pair, unknown in zip(*padded, _unknown(name, rank), strict=True):
        sizes = {size for size in pair if size != 1} or {1}
        found.append(sizes.pop() if len(sizes) == 1 else next((s for s in sizes if isinstance(s, int)), unknown))
    return tuple(found)


def _reshaped(node: NodeProto, source: Sizes | None, target: Sizes) -> Sizes:
    unknown = _unknown(node.output[0], len(target))
    copies = not attributes(node).get("allowzero")
    before = source if source is not None else unknown
    # A computed size could be -1 or 0 as well, but then another size would be wrong too.
    sizes = [before[axis] if size == 0 and copies and axis < len(before) else size for axis, size in enumerate(target)]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = _quotient(source, (*sizes[:axis], *sizes[axis + 1 :])) or unknown[axis]
    return tuple(sizes)


def _quotient(dividend: Sizes | None, divisor: Sizes) -> Size | None:
    if dividend is None:
        return None
    left = _symbols(dividend)
    for symbol in _symbols(divisor):
        if symbol not in left:
            return None
        left.remove(symbol)
    above, below = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (dividend, divisor))
    if not below or above % below:
        return None
    return above // below if not left else left[0] if len(left) == 1 and above == below else None
