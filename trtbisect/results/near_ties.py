"""An engine may turn a near tie the other way. Only a second engine, which also gives the scores, can show that."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import copied
from trtbisect.graph.weights import Array
from trtbisect.results.judge import Judge
from trtbisect.results.measure import Comparison, Gap, deviation, is_integer
from trtbisect.results.picks import Pick, overruled, score_gap
from trtbisect.results.rounding import unrounded
from trtbisect.results.truth import run_on
from trtbisect.results.varied_inputs import Inputs


def with_scores(graph: Graph, picks: Sequence[Pick]) -> Graph:
    model = copied(graph.model)
    scores = (name for name in _computed_scores(graph, picks) if name not in graph.outputs)
    model.graph.output.extend(describe(name, graph.facts[name]) for name in scores)
    return graph.derive(model)


def judged_by_scores(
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
