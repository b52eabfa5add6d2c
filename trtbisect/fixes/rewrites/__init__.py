"""Rewrites that compute the same results with other nodes, the least invasive first."""

from trtbisect.fixes.rewrites.both_branches import select_instead_of_branching
from trtbisect.fixes.rewrites.composites import expand_composites
from trtbisect.fixes.rewrites.constants import fold_constants
from trtbisect.fixes.rewrites.dilated_kernels import spread_dilated_kernels
from trtbisect.fixes.rewrites.final_state import take_state_from_sequence
from trtbisect.fixes.rewrites.no_ops import remove_no_ops
from trtbisect.fixes.rewrites.unrolled_loop import unroll_loops
from trtbisect.fixes.rewrites.wide_nodes import split_wide_nodes

REWRITES = (
    *(remove_no_ops, fold_constants, split_wide_nodes, spread_dilated_kernels, take_state_from_sequence),
    *(expand_composites, unroll_loops, select_instead_of_branching),
)
