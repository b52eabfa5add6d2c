"""Few nodes to keep in fp32, so that the results are within the tolerance. It needs only the CPU."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

from onnx import TensorProto

from trtbisect.accuracy.input_sets import Sample
from trtbisect.accuracy.judge import Judge
from trtbisect.accuracy.precision.nodes import FloatNodes, kept_in_fp32
from trtbisect.accuracy.precision.risks import range_risks
from trtbisect.accuracy.precision.stretches import stretches
from trtbisect.accuracy.precision.survey import Peaks, peaks_of
from trtbisect.graph.facts import OPT
from trtbisect.graph.locality import Locality
from trtbisect.graph.work import estimated_seconds
from trtbisect.support.subsets import smallest_subset
from trtbisect.support.text import counted, percent
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.mismatch import Comparison

Deliver = Callable[[Candidate], Sequence[Built]]
"""The stages that the user would get."""
Keys = frozenset[str]

_GOOD, _AIM, _SLACK = 0.8, 0.5, 0.1
"""As shares of the tolerance. The rest is left for other inputs, and for the engine's own rounding."""
NEARLY_ALL = 0.8
"""Of the work. With so much in fp32, the rest gains about what its borders cost."""
_SEARCH_SETS, _MOST_ROUNDS = 3, 4
_FEWEST_TRIES, _MOST_TRIES, _SECONDS = 8, 200, 5
"""Between these numbers of tries, a step has as many as are estimated to fit into so long."""
_SECONDS_TO_LOAD_A_NODE = 5e-4


@dataclass(frozen=True)
class Fp32Choice:
    keys: Keys
    """The nodes to keep besides those that the case keeps already."""
    nodes: FloatNodes
    peaks: Peaks
    before: Comparison
    worst: Sample
    """The set on which the results were furthest off."""


def choose_fp32_nodes(case: Candidate, judge: Judge, deliver: Deliver, margin: float = 1) -> Fp32Choice | None:
    """None if nothing can be compared. `margin` is how many times closer the results must be."""
    compared = _compared(judge, stages := deliver(case), margin)
    if not compared:
        return None
    ranked = sorted(compared, key=lambda sample: -compared[sample].excess)
    nodes, before = FloatNodes(case), reduce(and_, compared.values())
    seen = [sample for sample in ranked if not sample.is_kept_back]
    # The search needs a set that shows the trouble.
    if not seen or (
        margin * compared[seen[0]].excess <= _AIM < margin * before.excess and not before.has_margin(margin)
    ):
        judge.sets.release(ranked[0])
        seen.insert(0, ranked[0])
    peaks = peaks_of(judge.runtime, case.graph, seen)
    search = _Search(case, nodes, judge, deliver, seen[:_SEARCH_SETS], margin)
    is_bf16 = TensorProto.FLOAT16 not in {*(stage.precision for stage in stages), *_types_in(case)}
    risks = [] if is_bf16 else range_risks(nodes, peaks)
    keys = reserve = frozenset(key for risk in risks if risk.is_reserve for key in risk.keys)
    if not before.has_margin(margin) or (reserve and not judge.compare(search.stages(reserve)).has_margin(margin)):
        judge.sets.searched.update(sample.number for sample in seen)
        keys = search.with_room(reserve, [risk.keys for risk in risks if not risk.is_reserve])
        if search.excess(keys) > max(1, margin * before.excess / 2):  # The precision is not the cause.
            keys = frozenset()
    return Fp32Choice(nodes.with_movers(keys) if keys else keys, nodes, peaks, before, ranked[0])


def _compared(judge: Judge, stages: Sequence[Built], margin: float) -> dict[Sample, Comparison]:
    """The sets that are kept back are left alone if the others fail already."""
    samples, compared = judge.samples(stages), dict[Sample, Comparison]()
    for is_kept_back in (False, True):
        some = [sample for sample in samples if sample.is_kept_back == is_kept_back]
        compared |= {sample: found for sample, found in zip(some, judge.each(stages, some), strict=True) if found.gaps}
        if any(margin * found.excess > 1 for found in compared.values()):
            break
    return compared


def _types_in(case: Candidate) -> set[int]:
    return {fact.elem_type for fact in case.graph.facts.values()}


class _Search:
    def __init__(
        self, case: Candidate, nodes: FloatNodes, judge: Judge, deliver: Deliver, samples: list[Sample], margin: float
    ) -> None:
        self._case, self._nodes, self._judge, self._deliver = case, nodes, judge, deliver
        self._samples, self._margin = samples, margin
        seconds = estimated_seconds(case.graph, OPT) + _SECONDS_TO_LOAD_A_NODE * case.graph.node_count
        self._budget = min(max(int(_SECONDS / seconds), _FEWEST_TRIES), _MOST_TRIES)
        self._known: dict[Keys, float] = {}
        self._best = (math.inf, 0)

    def with_room(self, kept: Keys, risks: list[list[str]]) -> Keys:
        """Each round adds nodes for the set that was worst after the last one. In the end it gives up, with all."""
        for number in range(_MOST_ROUNDS):
            before, kept = kept, self._added_to(kept, risks, _AIM if number else _GOOD)
            if (number and kept == before) or not self._lacks_room(kept):
                return kept
        return kept.union(self._nodes.computing, *risks)

    def _added_to(self, settled: Keys, risks: list[list[str]], enough: float) -> Keys:
        """Nodes whose values leave the range come first, then all but the matrix products, and those last."""
        nodes, at_risk = self._nodes, settled.union(*risks)
        if self.excess(kept := at_risk) > enough:
            others = [key for key in nodes.computing if key not in at_risk]
            cheap = [key for key in others if not nodes.is_product(key)]
            # A stretch in fp32 is better made longer than joined by scattered nodes.
            has_stretches = any(map(nodes.is_product, settled.difference(*risks)))
            if has_stretches or self.excess(at_risk.union(cheap), enough) > enough:
                return self._with_stretches(at_risk, others)
            kept = self._with_cheap(at_risk, cheap)
        alike = _grouped(risks, lambda keys: tuple(nodes.by_key[key].op_type for key in keys))
        loose = [[key for key in keys if key not in settled] for keys in alike]
        return self._without(kept, loose, self._goal(kept))

    def _with_cheap(self, settled: Keys, cheap: list[str]) -> Keys:
        """Whole stretches of the model go first, then one part in every repeated block, and then single nodes."""
        graph, kept = self._case.graph, settled.union(cheap)
        parts = {graph.keys[index]: context for index, context in Locality(graph).contexts.items()}
        goal, singles = self._goal(kept), [[key] for key in reversed(cheap)]
        for groups in (self._in_stretches(cheap), _grouped(singles, lambda keys: parts.get(*keys, *keys)), singles):
            kept = self._without(kept, groups, goal)
        return kept

    def _with_stretches(self, settled: Keys, others: list[str]) -> Keys:
        """Single nodes go only if there are tries for them all, and then the matrix products go first."""
        goal = self._goal(kept := settled.union(others))
        kept = self._without(kept, self._in_stretches(others), goal)
        left = sorted((key for key in others if key in kept), key=self._nodes.is_product)
        if 2 * len(left) <= self._budget:
            return self._without(kept, [[key] for key in reversed(left)], goal)
        return kept if self._nodes.share_of_work(kept) < NEARLY_ALL else kept.union(others)

    def _in_stretches(self, keys: list[str]) -> list[list[str]]:
        """The last comes first, since fewer layers magnify its errors."""
        wanted = set(keys)
        return [[key for key in stretch if key in wanted] for stretch in reversed(stretches(self._nodes))]

    def excess(self, keys: Keys, stop_above: float = math.inf) -> float:
        """How many times the tolerance the results are off, with these nodes in fp32."""
        if keys in self._known:
            return self._known[keys]
        comparison = self._judge.compare(self.stages(keys), self._samples, stop_above / self._margin)
        if (found := self._margin * comparison.excess) <= stop_above:
            self._known[keys] = found
            self._tell(len(keys), comparison)
        return found

    def _tell(self, nodes: int, comparison: Comparison) -> None:
        """The fewest nodes that are right. Until some are, the smallest error."""
        if (rank := (max(comparison.excess, 1), nodes)) < self._best and math.isfinite(
            size := comparison.deviation or 0
        ):
            self._best = rank
            self._judge.runtime.meter.note_best(f"{percent(size)} with {counted(nodes, 'node')} in fp32")

    def _lacks_room(self, keys: Keys) -> bool:
        """The search has used a few sets only. If the others disagree, the worst of them joins those."""
        judge, stages = self._judge, self.stages(keys)
        if self.excess(keys) > 1 or (found := judge.compare(stages, None, 1 / self._margin)).has_margin(self._margin):
            return False
        number, _ = max(found.by_set, key=lambda entry: entry[1])
        worst = next(sample for sample in judge.samples(stages) if sample.number == number)
        judge.sets.release(worst)
        judge.sets.searched.add(number)
        self._samples, self._known = list(dict.fromkeys([worst, *self._samples])), {}
        return True

    def stages(self, keys: Keys) -> Sequence[Built]:
        return self._deliver(kept_in_fp32(self._case, self._nodes.with_movers(keys)))

    def _goal(self, kept: Keys) -> float:
        """What fewer nodes must reach. It is never beyond a bound that these keep."""
        now = self.excess(kept)
        return max(_AIM, min(now + _SLACK, *(bound for bound in (_GOOD, 1, math.inf) if now <= bound)))

    def _without(self, kept: Keys, groups: list[list[str]], goal: float) -> Keys:
        """Drops as many of the groups as the goal allows."""
        if math.isinf(goal):
            return kept
        others = kept.difference(*groups)
        present = [kept.intersection(group) for group in groups if not kept.isdisjoint(group)]
        needed = smallest_subset(present, lambda some: self.excess(others.union(*some), goal) <= goal, self._budget)
        return others.union(*needed)


def _grouped(groups: Iterable[Collection[str]], kind: Callable[[Collection[str]], Hashable]) -> list[list[str]]:
    merged: defaultdict[Hashable, list[str]] = defaultdict(list)
    for keys in groups:
        merged[kind(keys)] += keys
    return list(merged.values())
