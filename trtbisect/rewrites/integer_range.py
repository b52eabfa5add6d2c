"""A Range of floats is a Range of integers, converted."""

import numpy as np
from onnx import NodeProto

from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Operand, Splice, Unneeded


@rewrite("Replaced {nodes} with a Range of integers and a Cast.", "Range", fp32=True)
def count_in_integers(splice: Splice, node: NodeProto) -> None:
    dtype = splice.dtype(node.output[0])
    if dtype.kind != "f":
        raise Unneeded("it counts in integers already.")
    whole = [found for name in node.input if (found := _as_integer(splice, name)) is not None]
    if len(whole) == len(node.input):
        splice.op("Cast", splice.op("Range", *whole), to=splice.elem_type(node.output[0]), into=node.output[0])
        return
    start, limit, step = (Formula.of(splice, name) for name in node.input)
    span = limit - start
    if not isinstance(span.operand, str) and not isinstance(step.operand, str):
        span = span.to(np.float64)  # As onnxruntime divides.
    count = (span / step.to(span.dtype)).apply("Ceil").to(np.int64).apply("Max", 0)
    steps = count.holding(splice.op("Range", np.array(0, np.int64), count.operand, np.array(1, np.int64)))
    (steps.to(dtype) * step + start).write(node.output[0])


def _as_integer(splice: Splice, name: str) -> Operand | None:
    if (value := splice.value(name)) is not None:
        return value.astype(np.int64) if abs(value.item()) < 2**24 and value.item().is_integer() else None
    cast = splice.producer(name, "Cast")
    if cast and splice.dtype(cast.input[0]).kind == "i":
        return Formula.of(splice, cast.input[0]).to(np.int64).operand
    return None
