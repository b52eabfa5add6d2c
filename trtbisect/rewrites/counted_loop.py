"""A Loop that ends when a counter reaches a bound has a number of turns that is known before it starts."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, helper

from trtbisect.graph.protos import bodies, copied, defined_names, is_op
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice, Unneeded

_NO_COUNTER = "the end of the Loop does not follow from a counter."
_ENDLESS = 2**31 - 1


@rewrite("Gave {nodes} a number of iterations, in the place of its condition.", "Loop")
def count_the_turns(splice: Splice, node: NodeProto) -> None:
    (body,) = bodies(node)
    if not node.input[1] or _source(splice, body.output[0].name) == body.input[1].name:
        raise Unneeded("its condition never changes.")
    turns = _turns_while(splice, node, body, body.output[0].name).apply("Max", 1)
    turns = turns.apply("Min", _scalar(splice, node.input[0])) if node.input[0] else turns
    turns = turns.where(Formula.of(splice, node.input[1]).reshaped(), 0)
    twin, always = copied(node), splice.constant(np.array(True))
    twin.input[:2] = [splice.named(turns.operand), always]
    (new_body,) = bodies(twin)
    new_body.output[0].name = splice.name(f"{body.input[1].name}_again")
    new_body.node.append(helper.make_node("Identity", [body.input[1].name], [new_body.output[0].name]))
    splice.nodes.append(twin)


def _turns_while(splice: Splice, loop: NodeProto, body: GraphProto, condition: str) -> Formula:
    """The number of the first turn after which the condition is false, counted from 1."""
    test = splice.producer(condition := _source(splice, condition))
    if condition == body.input[1].name:
        return Formula.of(splice, np.array(_ENDLESS))
    if test and is_op(test, "And"):
        first, second = (_turns_while(splice, loop, body, name) for name in test.input)
        return first.apply("Min", second)
    if is_negated := bool(test and is_op(test, "Not")):
        test = test and splice.producer(_source(splice, test.input[0]))
    if not (test and is_op(test, "Less", "LessOrEqual", "Greater", "GreaterOrEqual")):
        raise Declined(_NO_COUNTER)
    low, high = test.input if test.op_type.startswith("Less") != is_negated else reversed(test.input)
    (low_start, low_step), (high_start, high_step) = (_counter(splice, loop, body, name) for name in (low, high))
    if (step := low_step - high_step) <= 0:
        raise Declined(_NO_COUNTER)
    may_be_equal = test.op_type.endswith("Equal") != is_negated
    if low_start.dtype.kind == high_start.dtype.kind == "i":
        gap = high_start - low_start
    else:
        distance = (high_start.to(np.float32) - low_start.to(np.float32)).apply("Max", -1).apply("Min", _ENDLESS // 2)
        gap = distance.apply("Floor" if may_be_equal else "Ceil").to(np.int64)
    return ((gap + int(may_be_equal)).apply("Max", 0) + (step - 1)) / step + 1


def _counter(splice: Splice, loop: NodeProto, body: GraphProto, name: str) -> tuple[Formula, int]:
    """Its value in the first turn, and its step."""
    states = [value.name for value in body.input]
    name, added = _less_constants(splice, name)
    if splice.dtype(name).kind not in "if":
        raise Declined(_NO_COUNTER)
    if name == states[0]:
        return Formula.of(splice, np.array(added)), 1
    start, step = name, 0
    if name in states[2:]:
        slot = states.index(name)
        start, (following, step) = loop.input[slot], _less_constants(splice, body.output[slot - 1].name)
        if following != name:
            raise Declined(_NO_COUNTER)
    elif name in defined_names(body) and splice.graph.proof.small_value(name) is None:
        raise Declined(_NO_COUNTER)
    first = _scalar(splice, start) if splice.dtype(start).kind == "i" else Formula.of(splice, start).reshaped()
    return first + added, step


def _less_constants(splice: Splice, name: str) -> tuple[str, int]:
    """The tensor that this one is a whole number more than, and that number."""
    total = 0
    while node := splice.producer(name := _source(splice, name), "Add", "Sub"):
        slots = (1, 0) if node.op_type == "Add" else (1,)
        known = {slot: splice.graph.proof.small_value(node.input[slot]) for slot in slots}
        slot, value = next(((slot, it) for slot, it in known.items() if it is not None and it.size == 1), (0, None))
        if value is None or not float(value.item()).is_integer():
            break
        name, total = node.input[1 - slot], total + int(value.item()) * (1 if node.op_type == "Add" else -1)
    return name, total


def _source(splice: Splice, name: str) -> str:
    """Before the nodes that keep its value. Older tf2onnx casts counters to float to compare them."""
    while node := splice.producer(name, "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        before, after = splice.dtype(node.input[0]).kind, splice.dtype(name).kind
        if before != after and (before, after) != ("i", "f"):
            break
        name = node.input[0]
    return name


def _scalar(splice: Splice, name: str) -> Formula:
    return Formula.of(splice, name).to(np.int64).reshaped()
