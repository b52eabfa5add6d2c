"""Running sums of long vectors. Up to TensorRT 10.7, CumSum is a loop with a turn for each element."""

from __future__ import annotations

import numpy as np

from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.shaping import ints, sliced
from trtbisect.rewrites.tools.splice import Splice

_ROW = 128


def sums_before(splice: Splice, counts: str, levels: int = 2) -> str:
    """For each element of an int32 vector, the sum of those before it. A million elements take about 300 turns."""
    op = splice.op
    if not levels:
        return op("CumSum", counts, np.array(0, np.int32), exclusive=1)
    size = Formula(splice, op("Shape", counts), np.dtype(np.int64))
    longer = op("Concat", counts, np.zeros(_ROW, np.int32), axis=0)
    rows = op("Reshape", sliced(splice, longer, 0, 0, ((size / _ROW + 1) * _ROW).operand), ints(-1, _ROW))
    earlier_rows = sums_before(splice, op("ReduceSum", rows, axes=[1], keepdims=0), levels - 1)
    in_row = op("CumSum", rows, np.array(1, np.int32), exclusive=1)
    sums = op("Add", in_row, op("Unsqueeze", earlier_rows, axes=[1]))
    return sliced(splice, op("Reshape", sums, ints(-1)), 0, 0, size.operand)
