"""The repro under every other setting: which ones does the failure need?"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from trtbisect.bisect.candidate import Candidate
from trtbisect.diagnose.bench import Bench
from trtbisect.diagnose.changes import PRECISIONS, Change, precision_change, setting_changes
from trtbisect.errors import InputError
from trtbisect.failure.model import passing_verb
from trtbisect.graph.precision import count_typed, lower, widen
from trtbisect.graph.resize import dynamic_axes, pin, unpin
from trtbisect.report.findings import Variation
from trtbisect.settings import Settings
from trtbisect.strategies.precision import rewrite_type


@dataclass(frozen=True)
class Matrix:
    rows: list[Variation]
    cures: list[Change]
    """The changes with which the repro builds for the same target."""
    needs: list[str]


def settings_matrix(bench: Bench, repro: Candidate) -> Matrix:
    changes = [*map(precision_change, PRECISIONS), *setting_changes(repro.settings, bench.lab.toolchain)]
    rows = _built(bench, repro, [*(_planned(bench, repro, change) for change in changes), _shape_row(repro)])
    curing = [change for change, row in zip(changes, rows, strict=False) if row.effect == "builds"]
    if not any(change.keeps_target for change in curing) and (together := _combination(bench, repro, changes, rows)):
        rows += _built(bench, repro, [_planned(bench, repro, together)])
        curing.append(together)
    needs = list(_needs(repro, rows, passing_verb(bench.failure.stage)))
    return Matrix(rows, [change for change in curing if change.keeps_target], needs)


def _planned(bench: Bench, repro: Candidate, change: Change) -> Variation:
    """A row that is still to be built, unless it has no case."""
    toolchain = bench.lab.toolchain

    def inapplicable(reason: str) -> Variation:
        return Variation(change.setting, change.value, "not applicable", reason)

    wanted = change.apply(repro.settings)
    try:
        settings, notes = bench.lab.builder.accept(wanted)
    except InputError as refusal:
        return inapplicable(str(refusal))
    if settings != wanted and notes:
        return inapplicable(notes[0])
    if change.value == "tf32" and toolchain.gpus and all(gpu.compute_capability < 80 for gpu in toolchain.gpus):
        return inapplicable("This GPU has no TF32.")
    graph = repro.graph
    if change.setting == "precision" and toolchain.types_strongly(settings):
        elem_type = rewrite_type(settings, toolchain)
        if elem_type and count_typed(graph, elem_type):
            return Variation(change.setting, change.value, "unknown", case=repro)
        graph = in_fp32 = widen(graph, interface=True)
        if elem_type:
            graph, settings = lower(graph, elem_type, interface=True), replace(settings, fp16=False, bf16=False)
            if graph.model == in_fp32.model:
                return inapplicable(f"No node of the repro can take {change.value}.")
    elif bench.failure.stage == "parse":
        return inapplicable("The parser fails before this setting applies.")
    elif change.setting == "workspace" and settings == repro.settings:
        return inapplicable("The workspace is not limited.")
    return Variation(change.setting, change.value, "unknown", case=Candidate.of(graph, settings))


def _shape_row(repro: Candidate) -> Variation:
    axes = [axis for group in dynamic_axes(repro.graph) for axis in group]
    graph = pin(repro.graph, axes) if axes else unpin(repro.graph)
    value = "static" if axes else "dynamic"
    if graph is None:
        return Variation("shapes", value, "not applicable", f"The repro has no valid {value} form.")
    return Variation("shapes", value, "unknown", case=repro.with_graph(graph))


def _built(bench: Bench, repro: Candidate, rows: list[Variation]) -> list[Variation]:
    open_rows = {index: row.case for index, row in enumerate(rows) if row.case and row.case.digest != repro.digest}
    readings = dict(zip(open_rows, bench.probe(open_rows.values()), strict=True))
    return [
        replace(row, effect=readings[index].effect, detail=readings[index].detail)
        if index in readings
        else replace(row, effect="fails", detail="the repro as it is")
        if row.case
        else row
        for index, row in enumerate(rows)
    ]


def _combination(bench: Bench, repro: Candidate, changes: list[Change], rows: list[Variation]) -> Change | None:
    """The fewest cautious changes that cure together what none cures alone."""

    def combined(parts: list[Change]) -> Change:
        def apply(settings: Settings) -> Settings:
            return reduce(lambda changed, part: part.apply(changed), parts, settings)

        return Change("together", ", ".join(f"{part.setting} {part.value}" for part in parts), apply)

    def cures(parts: list[Change]) -> bool:
        return len(parts) > 1 and bench.probe_one(_planned(bench, repro, combined(parts)).case).builds

    parts = [change for change, row in zip(changes, rows, strict=False) if change.cautious and row.effect == "fails"]
    if not cures(parts):
        return None
    for part in list(parts):
        if cures(rest := [other for other in parts if other is not part]):
            parts = rest
    return combined(parts)


def _needs(repro: Candidate, rows: list[Variation], passes: str) -> Iterator[str]:
    """The search has already reset every flag that it could, so the failure or the machine needs those left."""
    untried = {row.setting for row in rows if row.effect == "not applicable"}
    sources = tuple(choice for choice in repro.settings.tactic_sources if f"tactic source {choice[0]}" not in untried)
    settings = replace(repro.settings, shapes=(), tactic_sources=sources)
    if flags := settings.flags():
        together = ", all together" if sum(1 for _ in settings.resets()) > 1 else ""
        yield f"It needs {shlex.join(flags)}{together}."
    if repro.settings.shapes and dynamic_axes(repro.graph):
        yield "It needs a dynamic dimension."
    cures: dict[str, list[str]] = {}
    for row in rows:
        if row.effect == "builds":
            cures.setdefault(row.setting, []).append(row.value)
    for setting, values in cures.items():
        yield f"The repro {passes} with {setting}: {' or '.join(values)}."
    if not cures:
        yield f"No change of setting makes the repro {'build' if passes == 'builds' else 'pass'}."
