"""An engine that is wrong as half precision on the CPU is wrong. That is the model's fault, and no bug of TensorRT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trtbisect.fixes.accuracy import NO_HALF_PRECISION, AccuracyStep, accuracy_step, all_in_fp32, stricter_step
from trtbisect.graph.cut import cut
from trtbisect.graph.locality import Locality
from trtbisect.graph.precision import lowered_keys
from trtbisect.precision.reasons import fp32_groups
from trtbisect.precision.risks import LARGEST_FP16
from trtbisect.results.judge import Judge, rounds
from trtbisect.results.tolerance import tolerance_for, uses_tf32, usual_tolerance
from trtbisect.results.varied_inputs import Inputs
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.lowering import chooses_precisions
from trtbisect.trials.scheduler import Trials

_SAME_ERROR = 1 / 4
"""The CPU shows the engine's error if it shows this much of it."""
_MOST_PLACES = 3
_NEIGHBOURS = 4


@dataclass(frozen=True)
class RoundingFault:
    judge: Judge
    found: AccuracyStep
    deviation: float | None
    """On the CPU."""

    def parts(self, trials: Trials, built: Built) -> Iterator[Candidate]:
        """The places at which it begins, as parts of the lowered model. Those out of range come first."""
        assert self.found.choice
        nodes, graph = self.found.choice.nodes, built.graph
        groups = sorted(fp32_groups(self.found.choice), key=lambda group: (group.reason == "drift", -group.value))
        places = [keys for group in groups for keys in nodes.connected(group.keys)]
        places.sort(key=lambda keys: not self._is_beyond_the_range(keys))
        renamed, locality = lowered_keys(nodes.graph, graph), Locality(graph)
        for keys in places[:_MOST_PLACES]:
            seeds = [index for index, key in enumerate(graph.keys) if renamed.get(key, key) in keys]
            for size in (len(seeds), len(seeds) + _NEIGHBOURS) if seeds else ():
                if part := cut(graph, locality.supported(locality.around(seeds, size)), idle=False):
                    yield _held_to_half(built.with_graph(part), trials)

    def cures(self, trials: Trials) -> Iterator[tuple[str, Candidate]]:
        """The later ones round less, for an engine that rounds more than the CPU foretold."""
        assert self.found.step and self.found.choice
        case, description = self.found.after, " ".join(self.found.step.description.splitlines())
        yield description, case
        suffix = ""
        if uses_tf32(case) and any(map(self.found.choice.nodes.is_product, self.found.choice.keys)):
            case, suffix = case.with_settings(replace(case.settings, no_tf32=True)), " Turned off TF32."
            yield description + suffix, case
        closer = stricter_step(case, self.judge, lambda it: [trials.lowered(it)], trials.toolchain)
        if closer and closer.step:
            yield " ".join([description + suffix, "Besides:", *closer.step.description.splitlines()]), closer.after
        yield NO_HALF_PRECISION, all_in_fp32(self.found.before)

    def _is_beyond_the_range(self, keys: Sequence[str]) -> bool:
        assert self.found.choice
        nodes, peaks = self.found.choice.nodes, self.found.choice.peaks
        computed = (name for key in keys for name in nodes.floats_of(key) if name not in nodes.constants)
        return any(peaks.get(name, 0) > LARGEST_FP16 for name in computed)


def rounding_fault(
    trials: Trials, source: Candidate, sets: Sequence[Inputs], error: float | None
) -> RoundingFault | None:
    """`error` is the engine's deviation, if it was wrong. None if rounding on the CPU does not show it."""
    built = trials.lowered(source)
    if not rounds([built]):
        return None
    usual = max(tolerance_for([built.precision]), usual_tolerance(source.graph))
    least = min(error or 0, 1) * _SAME_ERROR
    judge = Judge(trials.runtime, source, sets, min(usual, least) if least else usual)
    with trials.meter.during("precision"):
        simulated = judge.compare([built], judge.own)
        if simulated.passed is not False or (simulated.deviation or 0) < least:
            return None
        found = accuracy_step(source, judge, lambda case: [trials.lowered(case)], trials.toolchain)
    return RoundingFault(judge, found, simulated.deviation) if found and found.step else None


def _held_to_half(part: Candidate, trials: Trials) -> Candidate:
    """For a few nodes alone, a TensorRT that may choose would take fp32."""
    if not chooses_precisions(part.settings, trials.toolchain):
        return part
    half = (("*", "fp16" if part.settings.fp16 else "bf16"),)
    held = replace(part.settings, layer_precisions=half, layer_output_types=half, precision_constraints="obey")
    return part.with_settings(held)
