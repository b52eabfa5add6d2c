"""A sequence of known length is so many tensors."""

import numpy as np
from onnx import NodeProto, TensorProto

from trtbisect.graph.protos import attributes, is_op, names_read, node_key
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import ints, operand, scope_of, sliced
from trtbisect.rewrites.tools.splice import Declined, Splice

_WRITERS = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence")
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
_LONGEST = 1024


@rewrite("Replaced the sequence of {nodes} with plain tensors.", *_WRITERS, *_READERS)
def unpack_sequences(splice: Splice, node: NodeProto) -> None:
    known: dict[str, list[str] | None] = {}
    if node.op_type in _READERS:
        _read(splice, node, known)
        return
    sequences = {node.output[0]}
    for other in scope_of(splice, node).node:
        if sequences.isdisjoint(names_read(other)):
            continue
        if is_op(other, "Identity", *_WRITERS):
            sequences.add(other.output[0])
        elif is_op(other, *_READERS):
            _read(splice, other, known)
            splice.removed.add(node_key(other))
        else:
            raise Declined(f"{other.op_type} {other.name or node_key(other)} needs the sequence itself.")
    splice.removed.remove(node_key(node))  # It goes once nothing reads it.
    if not splice.removed or any(map(splice.is_result, sequences)):
        raise Declined("the sequence is an output, and TensorRT has none. Export its items as separate outputs.")


def _read(splice: Splice, node: NodeProto, known: dict[str, list[str] | None]) -> None:
    items, result, settings = _items(splice, node.input[0], known), node.output[0], attributes(node)
    if items is None:
        raise Declined("the length of the sequence is not fixed.")
    if node.op_type == "SequenceLength":
        splice.op("Identity", np.array(len(items), np.int64), into=result)
    elif node.op_type == "SequenceAt":
        if (position := splice.value(node.input[1])) is None or not -len(items) <= position.item() < len(items):
            raise Declined("a position in the sequence is not a constant, or lies outside it.")
        splice.op("Identity", items[position.item()], into=result)
    elif not items:
        raise Declined("the sequence is empty.")
    else:
        axis = settings["axis"]
        parts = [splice.op("Unsqueeze", item, axes=[axis]) for item in items] if settings.get("new_axis") else items
        splice.op("Concat", *parts, axis=axis, into=result)


def _items(splice: Splice, name: str, known: dict[str, list[str] | None]) -> list[str] | None:
    edits = []
    while name not in known and (node := splice.producer(name, "Identity", "SequenceErase", "SequenceInsert")):
        edits.append(node)
        name = node.input[0]
    if name not in known:
        if (node := splice.producer(name, *_WRITERS)) is None:
            return None
        known[name] = _pieces(splice, node) if node.op_type == "SplitToSequence" else list(node.input)
    if (first := known[name]) is None:
        return None
    items = list(first)
    for edit in (edit for edit in reversed(edits) if edit.op_type != "Identity"):
        inserts = edit.op_type == "SequenceInsert"
        given = operand(edit, 1 + inserts)
        position = splice.value(given) if given else np.array(len(items) if inserts else -1)
        if position is None or not -len(items) <= position.item() < len(items) + inserts:
            return None
        if inserts:
            items.insert(position.item(), edit.input[1])
        else:
            del items[position.item()]
    return items


def _pieces(splice: Splice, node: NodeProto) -> list[str] | None:
    settings, source, split = attributes(node), node.input[0], operand(node, 1)
    axis, dims, listed = settings.get("axis", 0), splice.dims(source), splice.dims(split)
    if listed and isinstance(listed[0], int):
        parts = [splice.name(f"{node.output[0]}/{number}") for number in range(listed[0])]
        splice.op("Split", source, splice.op("Cast", split, to=TensorProto.INT64), axis=axis)
        splice.nodes[-1].output[:] = parts
        return parts
    step = splice.value(split) if split else np.array(1)
    if not dims or not isinstance(size := dims[axis], int) or step is None or size > _LONGEST * step.item():
        return None
    if not split and not settings.get("keepdims", 1):
        return [splice.op("Gather", source, np.array(index, np.int64), axis=axis) for index in range(size)]
    return [sliced(splice, source, axis, start, ints(start + step.item())) for start in range(0, size, step.item())]
