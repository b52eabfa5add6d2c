"""A fault that nothing cures: what it is, and which of the user's decisions would get past it."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from trtbisect.diagnosis.attribution import attribute
from trtbisect.diagnosis.upstream import upstream_advice
from trtbisect.findings import Obstacle
from trtbisect.fixes.comparisons import Comparisons
from trtbisect.fixes.cures import Cures
from trtbisect.fixes.fix import Fix
from trtbisect.graph.freeze import frozen
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.graph.samples import sample_inputs
from trtbisect.report.document import bug_folder
from trtbisect.report.labels import inventory, named_nodes

_MOST_FROZEN_VALUES = 16


def obstacle(cures: Cures, comparisons: Comparisons | None, bug: int | None) -> Obstacle:
    """With `comparisons`, it is found out whether --approximate would help. `bug` is the number of its bundle."""
    fault, failing = cures.fault, cures.fault.failing
    graph, toolchain = failing.whole.graph, failing.prober.trials.toolchain
    blame = attribute(fault.failure, fault.built, fault.smallest, toolchain, points_to_fix=False)
    options = dict([*(_approximation(cures, comparisons) if comparisons else ()), *_freezing(cures)])
    advice = blame.next_step
    if bug:
        advice = f"This is a bug in TensorRT: send {bug_folder(bug)}/bundle.zip to NVIDIA."
    elif blame.at_fault == "unsupported":
        nodes = [node for node in all_nodes(graph.nodes) if node_key(node) in failing.everywhere]
        advice = upstream_advice(graph, nodes, toolchain)
    next_step = "\n".join([*options.values(), *cures.declined, advice])
    nodes_at_fault = named_nodes(graph, failing.everywhere)
    summary = inventory(fault.smallest.graph if fault.repro else None, nodes_at_fault)
    return Obstacle(fault.failure.cause, summary, nodes_at_fault, blame.at_fault, next_step, list(options))


def _approximation(cures: Cures, comparisons: Comparisons) -> Iterator[tuple[str, str]]:
    whole = cures.fault.failing.whole
    for fix in cures.approximate():
        after = fix.of_whole(whole)
        if after and (deviation := comparisons.between(whole, after, to_the_end=True).deviation) != math.inf:
            cost = "" if deviation is None else f" That moves the results by {deviation:.2g} of their largest value."
            yield "--approximate", f"--approximate gets past it: {fix.describe(whole.graph, 1)}{cost}"
            return


def _freezing(cures: Cures) -> Iterator[tuple[str, str]]:
    failing = cures.fault.failing
    graph = failing.whole.graph
    names = _small_inputs_behind(graph, failing.culprits)
    if names and len(names) < len(graph.inputs):
        values = {name: value for name, value in sample_inputs(graph).items() if name in names}
        result = failing.whole.with_graph(frozen(graph, values))
        if cures.helps(Fix.giving("Freeze.", result)):
            flags = " ".join(f"--freeze {shlex.quote(name)}=VALUES" for name in names)
            yield flags, f"If the values are always the same, {flags} gets past it."


def _small_inputs_behind(graph: Graph, keys: list[str]) -> list[str]:
    """The inputs of a few values each from which, with weights, an operand of these nodes follows."""
    sources: dict[str, frozenset[str]] = {name: frozenset([name]) for name in graph.inputs}
    for node, reads in zip(graph.nodes, graph.reads, strict=True):
        sources |= dict.fromkeys(node.output, frozenset[str]().union(*(sources.get(name, ()) for name in reads)))
    dims = {name: graph.facts[name].dims for name in graph.inputs}
    small = {
        name
        for name, sizes in dims.items()
        if None not in sizes and math.prod(filter(None, sizes)) <= _MOST_FROZEN_VALUES
    }
    operands = (name for key in keys if key in graph.producer for name in graph.reads[graph.producer[key]])
    behind = {name for operand in operands if small >= (own := sources.get(operand, frozenset())) for name in own}
    return [name for name in graph.inputs if name in behind]
