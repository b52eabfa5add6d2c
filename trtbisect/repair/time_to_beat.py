"""What the engines that were timed say about one that is not built yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trtbisect.accuracy.precision.speed import share_in_half
from trtbisect.accuracy.quantization.calibration import runs_quantized
from trtbisect.accuracy.tolerance import uses_tf32
from trtbisect.trials.candidate import Built


@dataclass(frozen=True)
class TimeToBeat:
    """In milliseconds."""

    limit: float = math.inf
    in_fp32: float = 0
    in_tf32: float = 0
    """Of the whole model. 0 if that was not timed."""

    def is_out_of_reach_for(self, stages: Sequence[Built]) -> bool:
        """Even if all that is in half precision took no time."""
        whole = self.in_tf32 if any(map(uses_tf32, stages)) else self.in_fp32
        if whole < self.limit or runs_quantized(stages):
            return False
        return (1 - share_in_half(stages)) * whole >= self.limit
