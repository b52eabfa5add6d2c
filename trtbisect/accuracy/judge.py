"""The one judge of results: how far the files and flags that the user gets are from the user's own model."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from trtbisect.accuracy.decoder import caches_of
from trtbisect.accuracy.expected import ExpectedResults, why_unusable
from trtbisect.accuracy.fp32_engine import Fp32Engine
from trtbisect.accuracy.input_sets import InputSets, Sample
from trtbisect.accuracy.measure import allowance
from trtbisect.accuracy.picks import Pick, find_picks, with_picks_overruled
from trtbisect.accuracy.quantization.calibration import is_calibrated, with_pairs
from trtbisect.accuracy.quantization.float_form import FloatForm
from trtbisect.accuracy.quantization.loss import Loss
from trtbisect.accuracy.quantization.noise import explained_by_steps
from trtbisect.accuracy.remembered import remembered_comparison
from trtbisect.accuracy.rounding import has_halves, rounded
from trtbisect.accuracy.simulation import Simulation
from trtbisect.accuracy.tolerance import engine_tolerance, is_quantized, tolerance_for, uses_tf32, usual_tolerance
from trtbisect.accuracy.varied_inputs import Inputs, is_affordable
from trtbisect.graph.cut import exposing
from trtbisect.graph.facts import MAX
from trtbisect.graph.index import Graph
from trtbisect.graph.stand_ins import operands_of
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.interface_types import asked_types
from trtbisect.trials.lowering import at_its_narrowest, half_type
from trtbisect.trials.mismatch import Comparison, Gap, Limits
from trtbisect.trials.runtime import Runtime

_NO_LIMITS = Limits()
_ENGINE_LOSS = 4 / 3
"""Times that of its model."""
_INT8 = "the CPU cannot tell what --int8 does to a model without Q/DQ nodes. Quantize the model, or remove --int8."


class Judge:
    def __init__(
        self,
        runtime: Runtime,
        original: Candidate,
        given: Sequence[Inputs] = (),
        limits: Limits = _NO_LIMITS,
        float_form: FloatForm | None = None,
    ) -> None:
        """`limits` are the user's. Without any, each output has the tolerance of its types.

        A quantized model is also judged by its loss against its `float_form`. The tolerance then bounds that loss.
        """
        self.runtime, self.original, self.float_form = runtime, original, float_form
        self.limits = replace(limits, tolerance=None) if float_form and not float_form.why_unmeasured else limits
        self._losses: dict[tuple[str, ...], Loss] = {}
        self.sets = InputSets(
            original.graph, runtime, given, lambda inputs: self._original_results.remembered_run(inputs)
        )
        self.own, self.expected = self.sets.own, self.sets.expected
        self._compared: dict[object, Comparison] = {}
        self._sums_in_fp16 = False
        self.fp32_engine: Fp32Engine | None = None
        self.caveat = ""
        """What the user must know if `original` is not their own model, or runs with stand-ins."""

    def trust_the_fp32_engine(self) -> None:
        self.fp32_engine, self.sets.is_for_engines_alone = Fp32Engine(), True

    def with_sums_in_fp16(self) -> Judge:
        """It takes every matrix product in fp16 to add up in fp16 too. This one does so only under the fp16 flag."""
        judge = copy.copy(self)
        judge._sums_in_fp16 = True
        return judge

    def overall_limits(self, stages: Sequence[Built], on_engine: bool = False) -> Limits:
        """An output that depends on a narrower tensor than most has a larger tolerance."""
        if self.limits.given:
            return self.limits
        return Limits(max(self._asked_tolerance(stages, on_engine), usual_tolerance(self.original.graph)))

    def default_tolerances(self, stages: Sequence[Built], on_engine: bool = False) -> dict[str, float]:
        """For each output, what the rounding of its types explains."""
        asked = self._asked_tolerance(stages, on_engine)
        by_steps = self._explained_by_steps if self.float_form and (on_engine or self.simulates(stages)) else {}
        return {name: max(own, asked, by_steps.get(name, 0)) for name, own in self._original_results.tolerances.items()}

    def limits_by_output(self, stages: Sequence[Built], on_engine: bool = False) -> dict[str, Limits]:
        defaults = self.default_tolerances(stages, on_engine)
        return {name: self.limits if self.limits.given else Limits(own) for name, own in defaults.items()}

    def allowances(self, sample: Sample) -> Inputs:
        """How far each value of each output may be off. Empty if the original does not run."""
        expected = self.expected(sample).outputs
        return {
            name: allowance(values, limits, self._original_results.pieces_of(expected, name))
            for name, limits in self.limits_by_output([]).items()
            if isinstance(values := expected.get(name), np.ndarray) and values.dtype.kind in "biuf"
        }

    def is_original(self, stages: Sequence[Built]) -> bool:
        """Then the CPU could only compare the model with itself."""
        return len(stages) == 1 and not self.simulates(stages) and stages[0].case.content == self.original.content

    def engine_samples(self, stages: Sequence[Built]) -> list[Sample]:
        return self.sets.for_engines(_largest(stages), self._is_narrow(stages))

    def samples(self, stages: Sequence[Built]) -> list[Sample]:
        return (self.sets.realistic if self._is_narrow(stages) else self.sets.varied)(_largest(stages))

    def held_out(self, comparison: Comparison) -> int:
        """How many of its sets no search has seen."""
        return sum(number not in self.sets.searched for number, _ in comparison.by_set)

    def decide(
        self, stages: Sequence[Built], on_engine: Comparison | None = None, stop_above: float = math.inf
    ) -> Comparison:
        """The verdict. `stop_above` is as for `compare`."""
        found = self._on_values(stages, on_engine, stop_above)
        if found.mismatch or not self.float_form:
            return found
        return replace(found, losses=self.loss_of(stages).gaps(self.float_form.accepted))

    def loss_of(self, stages: Sequence[Built]) -> Loss:
        """As the CPU predicts it."""
        form, key = self.float_form, tuple(stage.case.digest for stage in stages)
        if not form:
            return Loss()
        if len(stages) == 1 and not self.simulates(stages) and form.is_unchanged(stages[0].case):
            return form.before
        if key not in self._losses:
            explicit = (replace(it, case=with_pairs(it.case)) if is_calibrated(it.case) else it for it in stages)
            self._losses[key] = form.loss_of(list(map(self._rounded, explicit)))
        return self._losses[key]

    def on_engine_losses(self, stages: Sequence[Built], own_results: Sequence[Inputs]) -> dict[str, Gap]:
        """An engine may lose a little more than its model, since it rounds some values to other steps."""
        if not self.float_form:
            return {}
        limit = max(self.float_form.accepted, _ENGINE_LOSS * self.loss_of(stages).value)
        return self.float_form.loss_of_results(own_results).gaps(limit, "engine loss")

    def _on_values(self, stages: Sequence[Built], on_engine: Comparison | None, stop_above: float) -> Comparison:
        """An engine has the last word, unless the CPU shows an error that its next build may have."""
        if on_engine and (on_engine.mismatch or (on_engine.passed and not self.simulates(stages))):
            return on_engine
        if self.is_original(stages):
            if any(map(self.sets.is_usable, samples := self.own or self.sets.ordinary(stages[0].graph))):
                return Comparison()
            return Comparison(reason=why_unusable(self.expected(samples[0]), self.original.graph.outputs))
        on_cpu = self.compare(stages, stop_above=stop_above)
        return on_engine if on_engine and on_engine.passed and not on_cpu.mismatch else on_cpu

    def compare(
        self, stages: Sequence[Built], samples: Iterable[Sample] | None = None, stop_above: float = math.inf
    ) -> Comparison:
        """Runs the stages one after the other on the CPU, with every narrow tensor rounded.

        It ends at the first set whose deviation is more than `stop_above` times the tolerance.
        """
        found = Comparison()
        for comparison in self.each(stages, self.samples(stages) if samples is None else samples):
            if (found := found & comparison).excess > stop_above:
                break
        return found

    def each(self, stages: Sequence[Built], samples: Iterable[Sample]) -> Iterator[Comparison]:
        if not self.float_form and any(stage.settings.int8 and not is_quantized(stage.graph) for stage in stages):
            yield from (Comparison(reason=_INT8) for _ in samples)
            return
        simulation = cache(partial(self._simulation, stages))
        how = (
            *((stage.case.digest, stage.precision, stage.when) for stage in stages),
            self._sums_in_fp16,
            self.runtime.stand_ins,
        )
        for sample in samples:
            if (key := (how, sample.number)) not in self._compared:
                conditions = (
                    how,
                    self.original.digest,
                    self.limits,
                    bool(self.float_form),
                    sample.digest,
                    sample.is_own,
                )
                found = remembered_comparison(
                    self.runtime, conditions, partial(self._on_cpu, stages, simulation, sample)
                )
                self._compared[key] = replace(found, by_set=[(sample.number, excess) for _, excess in found.by_set])
            yield self._compared[key]

    def _simulation(self, stages: Sequence[Built]) -> Simulation:
        graphs = list(map(self._rounded, stages))
        picks = self.picks_in(graphs) if self.simulates(stages) else []
        graphs = [exposing(it, filter(it.producer.__contains__, self._operands_of_stand_ins)) for it in graphs]
        running = [(stage, with_picks_overruled(graph, picks)) for stage, graph in zip(stages, graphs, strict=True)]
        return Simulation(self.runtime, self.sets, running, picks, caches_of(self.original.graph))

    def _rounded(self, stage: Built) -> Graph:
        graph = at_its_narrowest(stage, borders_too=True)
        return rounded(graph, self._sums_in_fp16 or stage.settings.fp16, self._simulates_tf32(stage))

    def _on_cpu(self, stages: Sequence[Built], simulation: Callable[[], Simulation], sample: Sample) -> Comparison:
        if (run := simulation().run(sample)).lacked_memory:
            return Comparison(reason=why_unusable(run, ()))
        limits = self.limits_by_output(stages)
        limits |= dict.fromkeys(self._operands_of_stand_ins, self.overall_limits(stages))
        return self.verdict(sample, run.outputs, limits, simulation().picks)

    def verdict(
        self, sample: Sample, actual: Inputs, limits: dict[str, Limits], picks: Sequence[Pick] = ()
    ) -> Comparison:
        """On results from anywhere."""
        expected = self.expected(sample)
        found = self._original_results.compare(sample.inputs, expected, actual, limits, is_own=sample.is_own)
        for pick in picks if found.gaps else ():
            tolerance = pick.tolerance(expected.outputs, limits)
            found &= Comparison(dict[str, Gap].fromkeys(pick.outputs, pick.gap(expected.outputs, actual, tolerance)))
        if not found.gaps:
            return found
        return replace(found, own_inputs=int(sample.is_own), by_set=[(sample.number, found.excess)])

    def picks_in(self, graphs: Sequence[Graph]) -> list[Pick]:
        """Those of the original whose tensors these stages still have."""
        return [pick for pick in self.picks_scored_in(graphs) if any(pick.result in graph.producer for graph in graphs)]

    def picks_scored_in(self, graphs: Sequence[Graph]) -> list[Pick]:
        known = {name for graph in graphs for name in graph.producer}
        known.update(self.original.graph.inputs, self.original.graph.initializers)
        return [pick for pick in self._picks if known.issuperset(pick.scores)]

    @cached_property
    def _operands_of_stand_ins(self) -> list[str]:
        return operands_of(self.original.graph, self.runtime.stand_ins)

    @cached_property
    def _picks(self) -> list[Pick]:
        return find_picks(self.original.graph)

    @cached_property
    def _explained_by_steps(self) -> dict[str, float]:
        sample = (self.own or self.sets.ordinary(self.original.graph))[0]
        found = explained_by_steps(self.runtime, self.original, sample.inputs, self.expected(sample).outputs)
        return {name: size for name, size in found.items() if all(name not in pick.outputs for pick in self._picks)}

    @cached_property
    def _original_results(self) -> ExpectedResults:
        around_picks = [name for pick in self._picks for name in (pick.result, *pick.scores)]
        return ExpectedResults(self.runtime, self.original.graph, also=[*around_picks, *self._operands_of_stand_ins])

    def _asked_tolerance(self, stages: Sequence[Built], on_engine: bool) -> float:
        asked = tolerance_for([half_type(self.original.settings), *(stage.precision for stage in stages)])
        asked = max(asked, tolerance_for(asked_types(self.original.graph, self.original.settings).values()))
        if not on_engine:
            return asked
        return max(asked, engine_tolerance(self.original.graph, stages))

    def _is_narrow(self, stages: Sequence[Built]) -> bool:
        return self._asks_for_halves or rounds(stages)

    def simulates(self, stages: Sequence[Built]) -> bool:
        """Whether the CPU rounds anything for these stages."""
        return rounds(stages) or any(map(self._simulates_tf32, stages))

    def _simulates_tf32(self, stage: Built) -> bool:
        """Only where the precision is ours to choose. Otherwise the CPU holds a model to the tolerance of fp32.

        Under the fp16 flag, a matrix product that is held to fp32 keeps its range, but may lose digits all the same.
        """
        return stage.settings.fp16 or (self._asks_for_halves and uses_tf32(stage))

    @cached_property
    def _asks_for_halves(self) -> bool:
        return bool(half_type(self.original.settings)) or usual_tolerance(self.original.graph) > tolerance_for([])


def _largest(stages: Sequence[Built]) -> Graph:
    return max((stage.graph for stage in stages), key=lambda graph: not is_affordable(graph, MAX))


def rounds(stages: Sequence[Built]) -> bool:
    """Whether half precision is in play."""
    return any(stage.precision or has_halves(stage.graph) for stage in stages)


def has_half_flags(stages: Sequence[Built]) -> bool:
    """Then TensorRT chooses the precisions by itself, and the CPU can only predict the results."""
    return any(half_type(stage.settings) for stage in stages)
