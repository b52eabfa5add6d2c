"""Diagnosis from start to end: the matrix, thresholds, and workarounds proved on the user's full model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from trtbisect.bisect.candidate import Candidate
from trtbisect.diagnose import remedies
from trtbisect.diagnose.bench import Bench
from trtbisect.diagnose.changes import with_ample_workspace
from trtbisect.diagnose.equivalence import gives_same_results
from trtbisect.diagnose.matrix import settings_matrix
from trtbisect.diagnose.remedies import Remedy
from trtbisect.diagnose.site import Site, find_site
from trtbisect.diagnose.thresholds import largest_sizes, smallest_workspace
from trtbisect.graph.protos import all_names, all_nodes, node_key
from trtbisect.graph.runtime import Runtime
from trtbisect.report.findings import Diagnosis, Findings, Workaround
from trtbisect.report.folder import Folder
from trtbisect.report.repro_files import save_model
from trtbisect.strategies.isolate import Isolation
from trtbisect.strategies.precision import as_built

_FULL_BUILDS_PER_FAMILY = 2
_MOST_NAMES = 6


def diagnose(findings: Findings, isolation: Isolation, folder: Folder, source: Candidate) -> None:
    """Fills the diagnosis as it goes, so that what was found before the budget ran out is kept.

    `source` is the user's model before any precision rewrite.
    """
    assert findings.original and findings.repro and findings.failure
    built, repro, runtime = findings.original, findings.repro.case, isolation.runtime
    repeats = max(isolation.repeats, findings.repro.passes_to_trust)
    # The full model's failure has the sizes that the full model asked for.
    bench = Bench(isolation.lab, findings.failure, all_names(built.graph.model.graph), repeats)
    meter, toolchain = bench.lab.meter, bench.lab.toolchain
    findings.diagnosis = diagnosis = Diagnosis()
    with meter.during("matrix"):
        matrix = settings_matrix(bench, repro)
        diagnosis.matrix, diagnosis.needs = matrix.rows, matrix.needs
    with meter.during("workarounds"):
        site = find_site(bench, source, built.graph, repro.graph)
        part = as_built(site.part, toolchain)
        prover = _Prover(diagnosis, bench, runtime, folder, site)
        if remedy := remedies.for_overflow(bench, site):
            prover.first_of([remedy])
        else:
            if any(change.setting == "workspace" for change in matrix.cures):
                prover.raise_workspace(built, part)
            others = [change for change in matrix.cures if change.setting not in ("precision", "workspace")]
            prover.first_of(remedies.from_change(change, toolchain) for change in others)
            prover.first_of(remedies.in_fp32(bench, site))
            if bench.failure.stage != "parse" and bench.failure.kind not in ("unsupported", "shape"):
                prover.first_of(remedies.fusion_breaks(bench, site))
            prover.first_of(remedies.rewrites(site, toolchain, runtime))
        by_precision = [change for change in matrix.cures if change.setting == "precision"]
        # TF32 is trtexec's default, and placeholder int8 ranges give an engine of no use.
        by_precision.sort(key=lambda change: change.value != "tf32")
        prover.first_of(remedies.from_change(change, toolchain) for change in by_precision if change.value != "int8")
    with meter.during("thresholds"):
        diagnosis.thresholds += largest_sizes(bench, part, repro)


class _Prover:
    def __init__(self, diagnosis: Diagnosis, bench: Bench, runtime: Runtime, folder: Folder, site: Site) -> None:
        self._diagnosis, self._bench, self._runtime, self._folder, self._site = diagnosis, bench, runtime, folder, site
        self._saved: dict[bytes, str] = {}
        self._seen = {as_built(site.part, bench.lab.toolchain).digest}

    def raise_workspace(self, whole: Candidate, part: Candidate) -> None:
        parts = (part, as_built(self._site.widened(), self._bench.lab.toolchain))
        threshold = smallest_workspace(self._bench, whole, parts, self._bench.failure.requested_bytes)
        if threshold:
            self._diagnosis.thresholds.append(threshold)
            settings = whole.settings.with_pool("workspace", threshold.builds_at)
            self._prove(f"Raise the workspace to {threshold.builds_at} MiB.", whole.with_settings(settings), False)
        else:
            settings = with_ample_workspace(whole.settings, self._bench.lab.toolchain)
            self._prove("Lift the workspace limit.", whole.with_settings(settings), False)

    def first_of(self, family: Iterable[Remedy]) -> None:
        """Tries on the full model, in order, the remedies that cure the failing part, until one builds."""
        for remedy in islice(filter(self._cures_part, family), _FULL_BUILDS_PER_FAMILY):
            if self._cures_whole(remedy):
                return

    def _cures_part(self, remedy: Remedy) -> bool:
        case = remedy.apply(self._site.part, set(remedy.keys))
        if case is None or case.digest in self._seen:
            return False
        self._seen.add(case.digest)
        reading = self._bench.probe_one(case)
        if not reading.builds:
            outcome = "The failing nodes " + _outcome(reading.effect, reading.detail, plural=True)
            self._turn_down(self._describe(remedy, set(remedy.keys)), outcome, bool(remedy.keys))
        return reading.builds

    def _cures_whole(self, remedy: Remedy) -> bool:
        keys = set(remedy.keys)
        case = remedy.apply(self._site.whole, keys)
        if case and self._bench.verify([case])[0].effect == "fails" and keys != self._site.everywhere(keys):
            keys = self._site.everywhere(keys)
            case = remedy.apply(self._site.whole, keys)
        if case is None:
            return False
        description = self._describe(remedy, keys)
        if remedy.rewrite:
            if doubt := self._doubt(remedy.rewrite, keys):
                self._turn_down(description, doubt, True)
                return False
            description += " The results are the same in onnxruntime."
        return self._prove(description, case, bool(keys))

    def _doubt(self, rewrite: remedies.Rewrite, keys: set[str]) -> str | None:
        """The part shows small differences that the full model would drown; the full model shows the rest."""
        graphs = {id(case.graph): case.graph for case in (self._site.part, self._site.whole)}.values()
        verdicts = [gives_same_results(self._runtime, graph, rewrite(graph, keys) or graph) for graph in graphs]
        if False in verdicts:
            return "It changes the results in onnxruntime."
        return None if True in verdicts else "onnxruntime cannot run the model, so the results could not be compared."

    def _prove(self, description: str, case: Candidate, names_nodes: bool) -> bool:
        (reading,) = self._bench.verify([case])
        if not reading.builds:
            self._turn_down(description, "The full model " + _outcome(reading.effect, reading.detail), names_nodes)
            return False
        workaround = Workaround(description, tuple(case.settings.flags()), None, True, names_nodes=names_nodes)
        if case.graph is not self._site.whole.graph:
            if case.content not in self._saved:
                self._saved[case.content] = f"private/workarounds/{len(self._saved) + 1}.onnx"
                save_model(case, self._folder.root / self._saved[case.content])
            workaround = replace(workaround, model=self._saved[case.content])
        self._diagnosis.workarounds.append(workaround)
        return True

    def _turn_down(self, description: str, outcome: str, names_nodes: bool) -> None:
        self._diagnosis.tried.append(Workaround(description, (), None, False, outcome, names_nodes))

    def _describe(self, remedy: Remedy, keys: set[str]) -> str:
        names = [
            node.name or node_key(node) for node in all_nodes(self._site.whole.graph.nodes) if node_key(node) in keys
        ]
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        return remedy.action.replace("{nodes}", ", ".join(names[:_MOST_NAMES]) + more)


def _outcome(effect: str, detail: str, plural: bool = False) -> str:
    fails = "fail" if plural else "fails"
    if effect == "fails differently":
        return f"then {fails} for another cause: {detail}"
    return f"still {fails}." if effect == "fails" else "gave no verdict."
