"""Determinants and inverses of small matrices, by cofactors."""

from __future__ import annotations

from functools import cache, reduce
from itertools import product

import numpy as np
from onnx import NodeProto, TensorProto

from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice
from trtbisect.rewrites.tools.tensor_types import MICROSOFT, type_of

_LARGEST = 4
"""The number of nodes grows fast, and so does the rounding error."""


@rewrite("Replaced {nodes} with Mul, Sub and Div of its elements.", "Det", f"{MICROSOFT}.Inverse", fp32=True)
def expand_by_cofactors(splice: Splice, node: NodeProto) -> None:
    op, source, elem_type = splice.op, node.input[0], type_of(splice, node.input[0])
    size = next((size for size in (splice.dims(source) or ())[-2:] if isinstance(size, int)), 0)
    if not 0 < size <= _LARGEST:
        raise Declined(f"its matrices have no fixed size, or more than {_LARGEST} rows.")
    wide = op("Cast", source, to=TensorProto.FLOAT) if elem_type == TensorProto.FLOAT16 else source
    everything = tuple(range(size))

    @cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> str:
        """The determinant of these rows and columns."""
        if len(rows) == 1:
            return op("Gather", op("Gather", wide, np.array(rows[0]), axis=-2), np.array(columns[0]), axis=-1)
        terms = [op("Mul", minor(rows[:1], (at,)), minor(rows[1:], _without(columns, at))) for at in columns]
        return reduce(lambda rest, term: op("Sub", term, rest), reversed(terms))

    def cofactor(row: int, column: int) -> str:
        found = minor(_without(everything, row), _without(everything, column))
        return op("Unsqueeze", op("Neg", found) if (row + column) % 2 else found, axes=[-1])

    result = minor(everything, everything)
    if node.op_type == "Inverse" and size == 1:
        result = op("Reciprocal", wide)
    elif node.op_type == "Inverse":
        adjugate = op("Concat", *(cofactor(column, row) for row, column in product(everything, repeat=2)), axis=-1)
        result = op("Reshape", op("Div", adjugate, op("Unsqueeze", result, axes=[-1])), op("Shape", source))
    op("Cast", result, to=elem_type, into=node.output[0])


def _without(numbers: tuple[int, ...], unwanted: int) -> tuple[int, ...]:
    return tuple(number for number in numbers if number != unwanted)
