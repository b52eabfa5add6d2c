"""Where a failure begins: the smallest workspace and the largest sizes that build."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from trtbisect.findings import Threshold
from trtbisect.fixes.probe import Prober
from trtbisect.fixes.setting_changes import default_workspace_mib
from trtbisect.graph.resize import Axis, cap, dynamic_axes, shrink, sizes_in_use
from trtbisect.trials.candidate import Candidate

_MOST_WORKSPACE_MIB = 1 << 18
_SIZE_BOUND_KINDS = ("limit", "workspace", "gpu-memory", "host-memory")
_MOST_AXES = 2


def smallest_workspace(
    prober: Prober, whole: Candidate, parts: Sequence[Candidate], requested_bytes: int | None
) -> Threshold | None:
    """The answer for a part around the fault is cheap to find, and often the full model's too. `parts` grow."""
    given = dict(whole.settings.pools).get("workspace", default_workspace_mib(prober.trials.toolchain))
    if given is None:
        return None

    def sized(case: Candidate, mib: int) -> Candidate:
        return case.with_settings(case.settings.with_pool("workspace", mib))

    def part_builds(part: Candidate, mib: int) -> bool:
        return prober.probe_one(sized(part, mib)).builds

    fails_at = math.floor(given)

    def guesses(guess: int) -> Iterator[int]:
        # The size in the log is the full model's own, but other layers may need more.
        if guess > fails_at + 1 and part_builds(parts[0], guess):
            yield guess
        for part in parts:
            yield (guess := _from_guess(fails_at, guess, partial(part_builds, part)) or guess)

    logged = max(fails_at + 1, math.ceil((requested_bytes or 0) / 2**20))
    for guess in guesses(logged):
        # Side by side, these two are all that a right guess needs.
        at_guess, *below = prober.verify(sized(whole, mib) for mib in (guess, guess - 1) if mib > fails_at)
        if at_guess.builds and (guess == logged or not any(result.builds for result in below)):
            break
    if not at_guess.builds and not prober.verify([sized(whole, _MOST_WORKSPACE_MIB)])[0].builds:
        return None
    found = _from_guess(fails_at, guess, lambda mib: prober.verify([sized(whole, mib)])[0].builds)
    return Threshold("workspace in MiB", found, found - 1, "model") if found else None


def _from_guess(fails_at: int, guess: int, builds: Callable[[int], bool]) -> int | None:
    """The lowest number that builds, by doubling steps away from the guess and then bisecting."""
    step = 1
    if builds(guess):
        while guess - step > fails_at and builds(guess - step):
            guess, step = guess - step, step * 4
        return _boundary(max(fails_at, guess - step), guess, builds)[1]
    while guess < _MOST_WORKSPACE_MIB:
        if builds(guess + step):
            return _boundary(guess, guess + step, builds)[1]
        guess, step = guess + step, step * 4
    return None


def largest_sizes(prober: Prober, part: Candidate, repro: Candidate) -> Iterator[Threshold]:
    """The dynamic axes of the failing part, or else the repro's largest static dimension."""
    found = False
    for axes in dynamic_axes(part.graph)[:_MOST_AXES]:
        name, axis = axes[0]
        label = part.graph.inputs[name].type.tensor_type.shape.dim[axis].dim_param or f"axis {axis} of {name}"
        low, high = part.graph.shapes[name].min[axis], part.graph.shapes[name].max[axis]
        if limit := _largest(prober, f"maximum of {label}", low, high, partial(_capped, part, axes)):
            found = True
            yield limit
    if not found and prober.failure.kind in _SIZE_BOUND_KINDS:
        for size in sizes_in_use(repro.graph)[:1]:
            if limit := _largest(prober, f"the dimension of size {size}", 1, size, partial(_shrunk, repro, size)):
                yield limit


def _largest(
    prober: Prober, quantity: str, low: int, high: int, at: Callable[[int], Candidate | None]
) -> Threshold | None:
    def fails(size: int) -> bool:
        return not prober.probe_one(at(size)).builds

    if low >= high:
        return None
    if not fails(high - 1):
        return Threshold(quantity, high - 1, high, "repro")
    if fails(low):
        return None
    builds_at, fails_at = _boundary(low, high - 1, fails)
    return Threshold(quantity, builds_at, fails_at, "repro") if at(fails_at) else None


def _boundary(low: int, high: int, is_high: Callable[[int], bool]) -> tuple[int, int]:
    """Neighbours between which `is_high` turns true. It must be false at `low` and true at `high`."""
    found = bisect_left(range(high), True, low + 1, key=is_high)
    return found - 1, found


def _capped(case: Candidate, axes: list[Axis], size: int) -> Candidate:
    return case.with_graph(case.graph.derive(case.graph.model, cap(case.graph, axes, size)))


def _shrunk(case: Candidate, old: int, new: int) -> Candidate | None:
    graph = shrink(case.graph, old, new)
    return case.with_graph(graph) if graph else None
