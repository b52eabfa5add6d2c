"""An engine may turn a near tie the other way. Only a second engine, which also gives the scores, can show that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from trtbisect.builders.base import Outcome, RunFiles
from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import copied
from trtbisect.graph.weights import Array
from trtbisect.results.engine_chain import EngineChain
from trtbisect.results.judge import Judge
from trtbisect.results.measure import Comparison, Gap, deviation, is_integer
from trtbisect.results.picks import Pick, overruled, score_gap
from trtbisect.results.rounding import unrounded
from trtbisect.results.tie_reach import beyond_near_ties
from trtbisect.results.truth import run_on
from trtbisect.results.varied_inputs import Inputs
from trtbisect.trials.candidate import Built


def without_near_ties(chain: EngineChain, build: Callable[[Built, tuple[RunFiles, ...]], Outcome]) -> list[Comparison]:
    """The chain's verdicts. Where only picks are wrong, `build` makes and runs the second engine."""
    verdicts, judge, stage = chain.verdicts(), chain.judge, chain.stages[0]
    wrong = {name for found in verdicts for name, gap in found.gaps.items() if gap.excess > 1}
    picks = judge.picks_scored_in([stage.graph]) if wrong and len(chain.stages) == 1 else []
    if not picks or not wrong <= {name for pick in picks for name in pick.outputs}:
        return verdicts
    case = stage.with_graph(_with_scores(stage.graph, picks))
    second = EngineChain(judge, [scored := replace(stage, graph=case.graph, settings=case.settings)], chain.folder)
    _, runs = second.files_for(scored)
    if not (outcome := build(scored, runs)).passed:
        return verdicts
    second.take(scored, runs, outcome)
    tolerances, judged = judge.tolerances([stage], on_engine=True), []
    for found, sample, own, with_scores in zip(verdicts, chain.samples, chain.values, second.values, strict=True):
        gaps = dict(found.gaps)
        if found.passed is False:
            gaps |= (by_scores := _judged_by_scores(judge, picks, with_scores, tolerances)).gaps
            # More outputs make another engine, which may lack the fault of the one that the user gets.
            others = [name for name in wrong if not np.array_equal(own[name], with_scores[name], equal_nan=True)]
            if by_scores.passed and others:
                beyond = beyond_near_ties(judge, picks, sample, own, {name: tolerances[name] for name in others})
                gaps |= {name: gap.worse(gaps[name]) for name, gap in beyond.items()}
        judged.append(replace(found, gaps=gaps))
    return judged


def _with_scores(graph: Graph, picks: Sequence[Pick]) -> Graph:
    model = copied(graph.model)
    scores = (name for name in _computed_scores(graph, picks) if name not in graph.outputs)
    model.graph.output.extend(describe(name, graph.facts[name]) for name in scores)
    return graph.derive(model)


def _judged_by_scores(
    judge: Judge, picks: Sequence[Pick], actual: Inputs, tolerances: Mapping[str, float]
) -> Comparison:
    """The engine's scores must be close to the original's, and its outputs what the original makes of those scores."""
    original, gaps = unrounded(judge.original.graph), dict[str, Gap]()
    scores = {name: Pick(name, (), (), TensorProto.FLOAT) for name in _computed_scores(original, picks)}
    if (run := run_on(judge.runtime, overruled(original, list(scores.values())), actual)).error:
        return Comparison(reason=run.reason)
    for name in {name for pick in picks for name in pick.outputs}:
        expected, tolerance = run.outputs[scores[name].own_result if name in scores else name], tolerances[name]
        gaps[name] = Gap(_beyond_ties(expected, actual.get(name), tolerance), tolerance)
        for score in (score for pick in picks if name in pick.outputs for score in pick.scores if score in scores):
            gaps[name] = gaps[name].worse(score_gap(run.outputs[scores[score].own_result], actual[score], tolerance))
    return Comparison(gaps, runner="engine")


def _beyond_ties(expected: Array, actual: Array | None, tolerance: float) -> float:
    """Scores that rounding made equal may be picked in any order. Then the share of the values that differ counts."""
    size, allowed = deviation(expected, actual), 0 if is_integer(expected) else tolerance
    if actual is None or size <= allowed or math.isinf(size):
        return size
    return float(np.mean(np.abs(actual - expected.astype(float)) > allowed * np.abs(expected).max()))


def _computed_scores(graph: Graph, picks: Sequence[Pick]) -> list[str]:
    return list(dict.fromkeys(name for pick in picks for name in pick.scores if name in graph.producer))
