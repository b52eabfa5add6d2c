"""The repro under every other setting: which ones does the failure need?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from trtbisect.diagnosis.probe import Probed, Prober
from trtbisect.diagnosis.setting_changes import PRECISIONS, SettingChange, precision_change, setting_changes
from trtbisect.flags import Settings
from trtbisect.flags.other_options import is_for_every_build
from trtbisect.graph.precision import count_typed, widen
from trtbisect.graph.resize import dynamic_axes, pin, unpin
from trtbisect.logs.model import passing_verb
from trtbisect.report.findings import Effect, Variation
from trtbisect.support.errors import InputError
from trtbisect.support.subsets import smallest_subset
from trtbisect.support.system import native
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.lowering import lowered, rewrite_type
from trtbisect.trials.verdict import Verdict


@dataclass(frozen=True)
class Matrix:
    rows: list[Variation]
    cures: list[SettingChange]
    """The changes with which the repro builds for the same target."""
    needs: list[str]


def settings_matrix(prober: Prober, repro: Candidate) -> Matrix:
    changes = [*map(precision_change, PRECISIONS), *setting_changes(repro.settings, prober.trials.toolchain)]
    rows = _built(prober, repro, [*(_planned(prober, repro, change) for change in changes), _shape_row(repro)])
    curing = [change for change, row in zip(changes, rows, strict=False) if row.effect == "builds"]
    if not any(change.keeps_target for change in curing) and (together := _combination(prober, repro, changes, rows)):
        rows += _built(prober, repro, [_planned(prober, repro, together)])
        curing.append(together)
    needs = list(_needs(repro, rows, passing_verb(prober.failure.stage)))
    return Matrix(rows, [change for change in curing if change.keeps_target], needs)


def _planned(prober: Prober, repro: Candidate, change: SettingChange) -> Variation:
    """A row that is still to be built, unless it has no case."""
    toolchain = prober.trials.toolchain

    def row(case: Candidate | None, reason: str = "") -> Variation:
        effect: Effect = "unknown" if case else "not applicable"
        return Variation(change.setting, change.value, effect, reason, case, change.subject)

    wanted = change.apply(repro.settings)
    try:
        settings, notes = prober.trials.builder.accept(wanted)
    except InputError as refusal:
        return row(None, str(refusal))
    if settings != wanted and notes:
        return row(None, notes[0])
    if change.value == "tf32" and toolchain.gpus and all(gpu.compute_capability < 80 for gpu in toolchain.gpus):
        return row(None, "This GPU has no TF32.")
    case = repro.with_settings(settings)
    if change.setting == "precision" and toolchain.types_strongly(settings):
        elem_type = rewrite_type(settings, toolchain)
        if elem_type and count_typed(repro.graph, elem_type):
            return row(repro)
        in_fp32 = case.with_graph(widen(repro.graph, interface=True))
        case = lowered(in_fp32, toolchain, interface=True).case
        if elem_type and case.graph.model == in_fp32.graph.model:
            return row(None, f"No node of the repro can take {change.value}.")
    elif prober.failure.stage == "parse":
        return row(None, "The parser fails before this setting applies.")
    elif change.setting == "workspace" and settings == repro.settings:
        return row(None, "The workspace is not limited.")
    return row(case)


def _shape_row(repro: Candidate) -> Variation:
    axes = [axis for group in dynamic_axes(repro.graph) for axis in group]
    graph = pin(repro.graph, axes) if axes else unpin(repro.graph)
    value = "static" if axes else "dynamic"
    if graph is None:
        return Variation("shapes", value, "not applicable", f"The repro has no valid {value} form.")
    return Variation("shapes", value, "unknown", case=repro.with_graph(graph))


def _built(prober: Prober, repro: Candidate, rows: list[Variation]) -> list[Variation]:
    open_rows = {index: row.case for index, row in enumerate(rows) if row.case and row.case.digest != repro.digest}
    built = dict(zip(open_rows, prober.probe(open_rows.values()), strict=True))

    def filled(row: Variation, result: Probed) -> Variation:
        effect: Effect = "not applicable" if result.is_impossible else result.verdict.value
        return replace(row, effect=effect, detail=result.detail)

    unchanged = Probed(Verdict.FAILS, "the repro as it is")
    return [filled(row, built.get(index, unchanged)) if row.case else row for index, row in enumerate(rows)]


def _combination(
    prober: Prober, repro: Candidate, changes: list[SettingChange], rows: list[Variation]
) -> SettingChange | None:
    """The fewest cautious changes that cure together what none cures alone."""

    def combined(parts: list[SettingChange]) -> SettingChange:
        def apply(settings: Settings) -> Settings:
            return reduce(lambda changed, part: part.apply(changed), parts, settings)

        return SettingChange("together", ", ".join(f"{part.label} {part.value}" for part in parts), apply)

    def cures(parts: list[SettingChange]) -> bool:
        return len(parts) > 1 and prober.probe_one(_planned(prober, repro, combined(parts)).case).builds

    parts = [change for change, row in zip(changes, rows, strict=False) if change.cautious and row.effect == "fails"]
    return combined(smallest_subset(parts, cures)) if cures(parts) else None


def _needs(repro: Candidate, rows: list[Variation], passes: str) -> Iterator[str]:
    """The search has already reset every flag that it could, so the failure or the machine needs those left."""
    untried = {row.subject for row in rows if row.effect == "not applicable"}
    sources = tuple(choice for choice in repro.settings.tactic_sources if choice[0] not in untried)
    settings = replace(repro.settings, shapes=(), tactic_sources=sources)
    settings = settings.passing_on(lambda word: not is_for_every_build(word))
    if flags := settings.flags():
        together = ", all together" if sum(1 for _ in settings.resets()) > 1 else ""
        yield f"It needs {native.quoted(flags)}{together}."
    if profiles := len(repro.graph.per_profile):
        yield f"It needs its {profiles} profiles together."
    fails_when_static = any((row.value, row.effect) == ("static", "fails") for row in rows)
    if repro.settings.shapes and dynamic_axes(repro.graph) and not fails_when_static:
        yield "It needs a dynamic dimension."
    cures: dict[str, list[str]] = {}
    for row in rows:
        if row.effect == "builds":
            cures.setdefault(row.label, []).append(row.value)
    for setting, values in cures.items():
        yield f"The repro {passes} with {setting}: {' or '.join(values)}."
    if not cures:
        yield f"No change of setting makes the repro {'build' if passes == 'builds' else 'pass'}."
