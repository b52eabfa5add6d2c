"""Pins dynamic dimensions, and makes dimensions and weights as small as the failure allows."""

from __future__ import annotations

from functools import partial

from trtbisect.bisect.reduction import Reduction
from trtbisect.failure.model import MEMORY_KINDS
from trtbisect.graph.resize import dynamic_axes, pin, shrink, sizes_in_use
from trtbisect.trials.canaries import canary_settings


def _is_about_sizes(reduction: Reduction) -> bool:
    """With other sizes it would be another mistake, and fail where the model works."""
    return reduction.failure is not None and reduction.failure.kind == "shape"


def keep_one_profile(reduction: Reduction) -> None:
    reduction.first(reduction.graph.per_profile)


def pin_all(reduction: Reduction) -> None:
    """Static shapes turn all shape arithmetic into constants, which can then go at once."""
    graph = reduction.graph
    if not _is_about_sizes(reduction) and (axes := [axis for group in dynamic_axes(graph) for axis in group]):
        reduction.first(pin(graph, axes, bound) for bound in ("run", "opt", "max"))


def pin_each(reduction: Reduction) -> None:
    if _is_about_sizes(reduction):
        return
    while reduction.first(pin(reduction.graph, group) for group in dynamic_axes(reduction.graph)) is not None:
        pass


def shrink_all_at_once(reduction: Reduction) -> None:
    """Most failures need no size and no setting, and then one build spares those of the other steps."""
    graph, kind = reduction.graph, reduction.failure.kind if reduction.failure else None
    sizes = sizes_in_use(graph)
    is_one_step = len(sizes) + sum(1 for _ in reduction.best.settings.resets()) < 2
    if not (is_one_step or kind in ("timeout", "limit", "workspace", *MEMORY_KINDS) or _is_about_sizes(reduction)):
        for size in sizes:
            graph = shrink(graph, size, 1) or graph
        smallest = reduction.best.with_graph(graph)
        # Without the flags that choose libraries, a half-installed host builds nothing.
        fewest = (smallest.settings.bare(), canary_settings(smallest.settings))
        reduction.first(map(smallest.with_settings, fewest), must_run=True)


def shrink_sizes(reduction: Reduction) -> None:
    """To a power of two, or exactly where the failure is a limit and the size is the finding."""
    kind = reduction.failure.kind if reduction.failure else None
    # A smaller model is a faster one: for a hang, each step would have to be proved at the full time limit.
    if kind == "timeout" or _is_about_sizes(reduction):
        return
    for size in sizes_in_use(reduction.graph):
        options = range(1, size) if kind == "limit" else [1 << power for power in range((size - 1).bit_length())]
        reduction.lowest(options, partial(shrink, reduction.graph, size))
