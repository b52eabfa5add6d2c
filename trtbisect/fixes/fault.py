"""From a failing build to the nodes at fault."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from trtbisect.diagnosis.probe import Prober
from trtbisect.failure.model import Failure
from trtbisect.fixes.failing_part import FailingPart, smallest_surroundings, source_keys
from trtbisect.graph.blame import blame_in
from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.locality import Locality
from trtbisect.graph.protos import all_nodes, bodies, node_key
from trtbisect.isolate.isolation import Isolation
from trtbisect.isolate.repro import Repro
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.verdict import Trial


@dataclass(frozen=True)
class FailedBuild:
    whole: Candidate
    stage: Candidate
    """What TensorRT got of it. Neither is lowered."""
    trial: Trial
    failure: Failure
    stage_with: Callable[[Candidate, Collection[str]], Candidate]
    """The stage of a full model that holds these nodes."""


@dataclass(frozen=True)
class Fault:
    failure: Failure
    failing: FailingPart
    built: Candidate
    """The model that failed, lowered."""
    smallest: Candidate
    """The nodes at fault as a model, lowered."""
    repro: Repro | None = None
    """None if the parser's word was taken for it."""


def named_by_parser(build: FailedBuild, isolation: Isolation) -> Fault | None:
    trials, failure = isolation.trials, build.failure
    built = trials.lowered(build.stage)
    blamed = blamed_keys(built.graph, failure) if failure.stage == "parse" else []
    if not blamed:
        return None
    index = built.graph.producer[blamed[0]]
    lone = cut(built.graph, Locality(built.graph).supported([index], fold=False), idle=False)
    outer = source_keys(build.stage.graph, built.graph, lone)[:1] if lone else []
    if not (lone and outer):
        return None
    position = build.stage.graph.producer.get(built.graph.keys[index])
    # The cut also holds the nodes that prepare its weights.
    keys = [outer[0] if position is None else build.stage.graph.keys[position], *blamed[1:]]
    prober = Prober(trials, failure, built.graph.names, goal="parse")
    return Fault(failure, _failing(build, prober, build.stage, keys), built, built.with_graph(lone))


def by_reduction(build: FailedBuild, isolation: Isolation) -> Fault:
    trials, failure = isolation.trials, build.failure
    built = trials.lowered(build.stage)
    isolation.machine.suspect(failure)
    repro = isolation.isolate(built, build.trial, isolation.machine.control)
    isolation.machine.require_healthy(failure)
    repeats = max(isolation.repeats, repro.passes_to_trust)
    prober = Prober(trials, failure, built.graph.names, repeats, "parse" if failure.stage == "parse" else "build")
    keys = source_keys(build.stage.graph, built.graph, repro.case.graph)
    with trials.meter.during("cures"):
        part = smallest_surroundings(prober, build.stage, keys)
    return Fault(failure, _failing(build, prober, part, keys), built, repro.case, repro)


def blamed_keys(graph: Graph, failure: Failure) -> list[str]:
    """The one node that the error names, after the nodes that hold it. Empty if it names none or several."""
    named = blame_in(graph, failure).named
    if len(named) != 1:
        return []
    node = graph.nodes[named[0]]
    if not bodies(node) or (failure.operator == node.op_type and failure.layer in (None, node.name)):
        return [node_key(node)]
    inside = [inner for inner in all_nodes([node]) if failure.operator in (None, inner.op_type)]
    inside = [inner for inner in inside if inner.name in (failure.layer, *failure.suspects)] or inside
    if len(inside) != 1:
        return []
    return [node_key(holder) for holder in all_nodes([node]) if any(it is inside[0] for it in all_nodes([holder]))]


def _failing(build: FailedBuild, prober: Prober, part: Candidate, keys: list[str]) -> FailingPart:
    return FailingPart(prober, build.whole, part, keys, lambda whole: build.stage_with(whole, part.graph.keys))
