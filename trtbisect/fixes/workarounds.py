"""Diagnosis from start to end: the matrix, thresholds, and workarounds proved on the user's full model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from onnx import TensorProto

from trtbisect.bisect.made_up import INVALID_MODEL_KINDS
from trtbisect.diagnosis.matrix import settings_matrix
from trtbisect.diagnosis.probe import Probed, Prober
from trtbisect.diagnosis.setting_changes import with_ample_workspace
from trtbisect.diagnosis.thresholds import largest_sizes, smallest_workspace
from trtbisect.findings import Diagnosis, Findings, Workaround
from trtbisect.fixes import families
from trtbisect.fixes.default_shapes import MOST_SHAPES, larger_shapes
from trtbisect.fixes.failing_part import FailingPart, smallest_surroundings, source_keys
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.rewriting import rewrites
from trtbisect.graph.bodies import inline_functions
from trtbisect.graph.protos import all_nodes, called_functions, node_key
from trtbisect.isolate.isolation import Isolation
from trtbisect.report.folder import Folder
from trtbisect.report.repro_files import save_model
from trtbisect.results.equivalence import Agreement, Equivalence
from trtbisect.results.varied_inputs import Inputs
from trtbisect.settings import Settings
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Verdict

_FULL_BUILDS_PER_FAMILY = 2


def diagnose(
    findings: Findings, isolation: Isolation, folder: Folder, source: Candidate, given: Sequence[Inputs]
) -> None:
    """Fills the diagnosis as it goes, so that what was found before the budget ran out is kept.

    `source` is the user's model not lowered. `given` are the user's own inputs.
    """
    assert findings.original and findings.repro and findings.failure
    built, repro = findings.original, findings.repro.case
    repeats = max(isolation.repeats, findings.repro.passes_to_trust)
    # The full model's failure has the sizes that the full model asked for.
    prober = Prober(isolation.trials, findings.failure, built.graph.names, repeats)
    meter, toolchain = prober.trials.meter, prober.trials.toolchain
    findings.diagnosis = diagnosis = Diagnosis()
    with meter.during("matrix"):
        matrix = settings_matrix(prober, repro)
        diagnosis.matrix, diagnosis.needs = matrix.rows, matrix.needs
    with meter.during("workarounds"):
        failing = _failing_part(prober, source, built, repro)
        part = prober.trials.lowered(failing.part)
        prover = _Prover(diagnosis, prober, folder, failing, given)
        if prober.failure.kind in INVALID_MODEL_KINDS and prover.give_shapes():
            return
        if fix := families.for_overflow(prober, failing):
            prover.first_of([fix])
        else:
            if any(change.setting == "workspace" for change in matrix.cures):
                prover.raise_workspace(built, part)
            others = [change for change in matrix.cures if change.setting not in ("precision", "workspace")]
            retyping = [
                one for one in others if one.apply(repro.settings).strongly_typed > repro.settings.strongly_typed
            ]
            prover.first_of(families.from_change(change, toolchain) for change in others if change not in retyping)
            prover.first_of(families.in_fp32(prober, failing))
            if prober.failure.stage != "parse" and prober.failure.kind not in ("unsupported", "shape"):
                prover.first_of(families.fusion_breaks(prober, failing))
            prover.first_of(rewrites(failing, declined := list[str]()))
            findings.notes += declined
            # Strong typing forces a precision on every node, where the cures above touch a few.
            prover.first_of(families.from_change(change, toolchain) for change in retyping)
        by_precision = [change for change in matrix.cures if change.setting == "precision"]
        # TF32 is trtexec's default, and placeholder int8 ranges give an engine of no use.
        by_precision.sort(key=lambda change: change.value != "tf32")
        prover.first_of(families.from_change(change, toolchain) for change in by_precision if change.value != "int8")
    with meter.during("thresholds"):
        diagnosis.thresholds += largest_sizes(prober, built, part, repro)


def _failing_part(prober: Prober, source: Candidate, built: Candidate, repro: Candidate) -> FailingPart:
    """A fault in a local function is sought again with the functions inlined, since fixes work on nodes."""
    keys = source_keys(source.graph, built.graph, repro.graph)
    calls = [node for node in all_nodes(source.graph.nodes) if node_key(node) in keys]
    if called_functions(source.graph.model, calls) and (inlined := inline_functions(source.graph)):
        names = {node.name for node in all_nodes(repro.graph.nodes) if node.name}
        if inner := [node_key(node) for node in all_nodes(inlined.nodes) if node.name in names]:
            source, keys = source.with_graph(inlined), inner
    return FailingPart(prober, source, smallest_surroundings(prober, source, keys), keys)


class _Prover:
    def __init__(
        self, diagnosis: Diagnosis, prober: Prober, folder: Folder, failing: FailingPart, given: Sequence[Inputs]
    ) -> None:
        self._diagnosis, self._prober, self._folder, self._failing = diagnosis, prober, folder, failing
        self._lowered, self._given = prober.trials.lowered, given
        self._saved: dict[bytes, str] = {}
        self._seen = {self._lowered(failing.part).digest}

    def give_shapes(self) -> bool:
        for fix in islice(larger_shapes(self._failing.whole), MOST_SHAPES):
            if fix.result and self._prober.verify([fix.result])[0].builds:
                self._diagnosis.cured_by_limits = self._prove(fix.action, self._lowered(fix.result), False)
                return True
        return False

    def raise_workspace(self, whole: Candidate, part: Candidate) -> None:
        parts = (part, self._lowered(self._failing.widened()))
        threshold = smallest_workspace(self._prober, whole, parts, self._prober.failure.requested_bytes)
        if threshold:
            self._diagnosis.thresholds.append(threshold)
            settings = whole.settings.with_pool("workspace", threshold.builds_at)
            description = f"Raise the workspace to {threshold.builds_at} MiB."
        else:
            settings = with_ample_workspace(whole.settings, self._prober.trials.toolchain)
            description = "Lift the workspace limit."
        is_cured = self._prove(description, whole.with_settings(settings), False)
        # A crash is a bug, whatever cures it.
        self._diagnosis.cured_by_limits = is_cured and self._prober.failure.kind not in ("crash", "cuda-fault")

    def first_of(self, family: Iterable[Fix]) -> None:
        """Tries on the full model, in order, the fixes that cure the failing part, until one builds."""
        for fix in islice(filter(self._cures_part, family), _FULL_BUILDS_PER_FAMILY):
            if self._cures_whole(fix):
                return

    def _cures_part(self, fix: Fix) -> bool:
        fixed = self._failing.fixed_part(fix)
        if fixed is None or (case := self._lowered(fixed)).digest in self._seen:
            return False
        self._seen.add(case.digest)
        result = self._prober.probe_one(case)
        if not result.builds:
            description = fix.describe(self._failing.whole.graph)
            self._turn_down(description, "The failing nodes " + _outcome(result, "fail"), bool(fix.nodes))
            self._diagnosis.more_faults |= fix.result is not None and result.verdict is Verdict.FAILS_DIFFERENTLY
        return result.builds

    def _cures_whole(self, fix: Fix) -> bool:
        case = fix.of_whole(self._failing.whole)
        if case and not fix.result and self._prober.verify([case])[0].verdict is Verdict.FAILS:
            fix = replace(fix, nodes=self._failing.in_every_block(fix.nodes))
            case = fix.apply(self._failing.whole)
        if case is None:
            return False
        description = fix.describe(self._failing.whole.graph)
        if agreement := self._measure(fix, case):
            if agreement.same is False or (agreement.same is None and fix.result):
                self._turn_down(description, _doubt(agreement), bool(fix.nodes))
                return False
            description += _assurance(agreement, fix)
        return self._prove(description, self._lowered(case), bool(fix.nodes))

    def _measure(self, fix: Fix, case: Candidate) -> Agreement | None:
        """None for a fix that cannot take the results further from those of the model as it is written."""
        whole, asked = self._failing.whole, case.settings
        equivalence = Equivalence(self._prober.trials.runtime, whole.graph, self._given)
        if fix.result:
            return equivalence.of_rewrite(case.graph)
        is_forced = asked.strongly_typed > whole.settings.strongly_typed and (asked.fp16 or asked.bf16)
        if is_forced or asked.bf16 > whole.settings.bf16 or asked.fp16 > whole.settings.fp16:
            return equivalence.of_precision(TensorProto.FLOAT16 if asked.fp16 else TensorProto.BFLOAT16)
        return None

    def _prove(self, description: str, case: Candidate, names_nodes: bool) -> bool:
        (result,) = self._prober.verify([case])
        if not result.builds:
            self._turn_down(description, "The full model " + _outcome(result, "fails"), names_nodes)
            self._diagnosis.more_faults |= result.verdict is Verdict.FAILS_DIFFERENTLY
            return False
        if not case.graph.file and case.content not in self._saved:
            self._saved[case.content] = f"private/workarounds/{len(self._saved) + 1}.onnx"
            save_model(case, self._folder.root / self._saved[case.content])
        model = None if case.graph.file else self._saved[case.content]
        self._diagnosis.workarounds.append(Workaround(description, case.settings, model, True, names_nodes=names_nodes))
        self._prober.trials.meter.announce(f"Verified a workaround: {description}")
        return True

    def _turn_down(self, description: str, outcome: str, names_nodes: bool) -> None:
        self._diagnosis.tried.append(Workaround(description, Settings(), None, False, outcome, names_nodes))


def _doubt(agreement: Agreement) -> str:
    if agreement.same is None:
        return "onnxruntime cannot run the model, or its results are random, so they could not be compared."
    by = f", by {agreement.deviation:.2g} of the largest value" if 0 < (agreement.deviation or 0) < math.inf else ""
    return f"It changes the results in onnxruntime{by}."


def _assurance(agreement: Agreement, fix: Fix) -> str:
    if agreement.same is None:
        return " What that does to the results could not be measured: check them."
    if fix.result:
        return " The results are the same in onnxruntime."
    return f" In onnxruntime that moves the results by {agreement.deviation:.1g} of their largest value."


def _outcome(result: Probed, fails: str) -> str:
    if result.verdict is Verdict.FAILS_DIFFERENTLY:
        return f"then {fails} for another cause: {result.detail}"
    return f"still {fails}." if result.verdict is Verdict.FAILS else "gave no verdict."
