"""The main command's workarounds: each is a first step of `fix` after which the full model builds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from trtbisect.diagnosis.probe import Probed, Prober
from trtbisect.findings import Diagnosis, Workaround
from trtbisect.fixes.accuracy import accuracy_step
from trtbisect.fixes.attempt import attempt, compared, is_acceptable
from trtbisect.fixes.cures import CURES
from trtbisect.fixes.cures.quantization import int8_remarks
from trtbisect.fixes.fault import Fault
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.misread import without_known_misreads
from trtbisect.report.folder import Folder
from trtbisect.report.repro_files import save_model
from trtbisect.results.judge import Judge, rounds
from trtbisect.results.measure import Comparison
from trtbisect.results.step_cache import StepComparisons
from trtbisect.settings import Settings
from trtbisect.text import percent
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.verdict import Verdict

_FULL_BUILDS_PER_CURE = 2
_LIMITS = ("example_shapes", "larger_workspace")


class Workarounds:
    """Fills the diagnosis as it goes, so that what was found before the budget ran out is kept."""

    def __init__(self, diagnosis: Diagnosis, prober: Prober, folder: Folder, judge: Judge) -> None:
        self._diagnosis, self._prober, self._folder, self._judge = diagnosis, prober, folder, judge
        self._lowered = prober.trials.lowered
        given = [sample.inputs for sample in judge.own]
        self._comparisons = StepComparisons(judge.runtime, given, folder.private / "comparisons.json")
        self._saved: dict[bytes, str] = {}
        self._seen: set[str] = set()

    def find(self, fault: Fault) -> None:
        """One from each cure, but only the first rewrite: the later ones cost more."""
        self._seen.add(self._lowered(fault.failing.part).digest)
        has_rewrite = False
        for cure in CURES:
            if (cure.rewrite and has_rewrite) or not self._first_of(fault, cure.fixes(fault)):
                continue
            has_rewrite |= cure.rewrite is not None
            # A crash is a bug, whatever cures it.
            self._diagnosis.cured_by_limits |= cure.id in _LIMITS and fault.failure.kind not in ("crash", "cuda-fault")
            if cure.id == "example_shapes":  # At the default of 1 the model is not worth curing.
                return

    def verify(self, description: str, case: Built, names_nodes: bool) -> bool:
        """Offers it if the full model builds."""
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

    def _first_of(self, fault: Fault, fixes: Iterable[Fix]) -> bool:
        promising = (fix for fix in fixes if not fix.only_prepares and self._cures_part(fault, fix))
        return any(self._cures_whole(fault, fix) for fix in islice(promising, _FULL_BUILDS_PER_CURE))

    def _cures_part(self, fault: Fault, fix: Fix) -> bool:
        tried = attempt(fault, fix)
        if tried.part is None or (digest := self._lowered(tried.part).digest) in self._seen:
            return False
        self._seen.add(digest)
        if not tried.probed.builds:
            description = fix.describe(fault.failing.whole.graph)
            self._turn_down(description, "The failing nodes " + _outcome(tried.probed, "fail"), bool(fix.nodes))
            self._diagnosis.more_faults |= tried.gets_past
        return tried.probed.builds

    def _cures_whole(self, fault: Fault, fix: Fix) -> bool:
        whole = fault.failing.whole
        case = fix.apply(whole)
        if case and not fix.is_for_whole and self._prober.verify([case])[0].verdict is Verdict.FAILS:
            fix = fault.failing.in_every_block(fix)
            case = fix.apply(whole)
        if case is None:
            return False
        description, names_nodes = " ".join([fix.describe(whole.graph), *int8_remarks(whole, case)]), bool(fix.nodes)
        if case.graph.model is not whole.graph.model:  # A file that we hand out must not be misread.
            if not (mended := without_known_misreads(case, self._prober.trials)):
                self._turn_down(description, "TensorRT would misread another node of the model.", names_nodes)
                return False
            case, description = mended[0], " ".join([description, *mended[1]])
            fix, names_nodes = (
                replace(fix, is_for_whole=fix.is_for_whole or bool(mended[1])),
                names_nodes or bool(mended[1]),
            )
        comparison = compared(fix, whole, case, self._comparisons)
        if is_acceptable(fix, comparison) and self._needs_judging(whole, case, comparison):
            case, added, comparison = self._made_accurate(case)
            description, names_nodes = " ".join([description, *added]), names_nodes or bool(added)
        if comparison and comparison.passed is False:
            self._turn_down(description, comparison.sentence(), True)
            return False
        assurance = f" {_on_the_cpu(comparison)}" if comparison else ""
        return self.verify(description + assurance, self._lowered(case), names_nodes)

    def _needs_judging(self, whole: Candidate, case: Candidate, of_step: Comparison | None) -> bool:
        """Whether we hand out a file in half precision, or advise one. The user's own flags are the user's choice."""
        built, before = self._lowered(case), self._lowered(whole)
        is_ours = of_step is not None or built.content != before.content or built.precision != before.precision
        return is_ours and rounds([built])

    def _made_accurate(self, case: Candidate) -> tuple[Candidate, list[str], Comparison]:
        """With the next step of `fix`, if half precision would make the results wrong."""
        judge = self._judge
        if case.graph.shapes != judge.original.graph.shapes:
            judge = Judge(judge.runtime, judge.original.with_graph(case.graph))
        comparison = judge.compare([self._lowered(case)])
        if comparison.passed is False:
            found = accuracy_step(case, judge, lambda it: [self._lowered(it)], self._prober.trials.toolchain)
            if found and found.step:
                return found.after, found.step.description.splitlines(), judge.compare([self._lowered(found.after)])
        return case, [], comparison

    def _turn_down(self, description: str, outcome: str, names_nodes: bool) -> None:
        self._diagnosis.tried.append(Workaround(description, Settings(), None, False, outcome, names_nodes))


def _on_the_cpu(comparison: Comparison) -> str:
    """Without the names of tensors, which an anonymous report must not show."""
    if comparison.passed is None:
        return "The results could not be compared, so check them."
    if not comparison.deviation:
        return "The results are the same in onnxruntime."
    return f"In onnxruntime the results differ by up to {percent(comparison.deviation)}."


def _outcome(result: Probed, fails: str) -> str:
    if result.verdict is Verdict.FAILS_DIFFERENTLY:
        return f"then {fails} for another cause: {result.detail}"
    if result.deviation and math.isfinite(result.deviation) and result.verdict is Verdict.FAILS:
        return f"still {fails}: its results differ by {percent(result.deviation)}."
    return f"still {fails}." if result.verdict is Verdict.FAILS else "gave no verdict."
