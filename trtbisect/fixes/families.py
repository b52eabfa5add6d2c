"""The fixes worth trying on a failure, in families."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from onnx import NodeProto, TensorProto

from trtbisect.builders.base import Toolchain
from trtbisect.diagnosis.probe import Prober
from trtbisect.diagnosis.setting_changes import SettingChange
from trtbisect.fixes.failing_part import FailingPart
from trtbisect.fixes.fix import Fix
from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import HALVES, widen
from trtbisect.graph.protos import all_nodes, copied, is_op, node_key
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.lowering import chooses_precisions

_MOST_TENSORS = 8
_MOST_NODES = 48
_KEEP_IN_FP32 = "Keep in fp32, and the rest as it is: {nodes}."
_PRECISION_WORDS = {"tf32": "fp32, with TF32 on as it is by default", "fp32": "fp32, with TF32 off"}


def from_change(change: SettingChange, toolchain: Toolchain) -> Fix:
    def apply(case: Candidate, _: frozenset[str]) -> Candidate:
        case = case.with_settings(change.apply(case.settings))
        if change.setting == "precision" and toolchain.types_strongly(case.settings) and _half_nodes(case.graph):
            case = case.with_graph(widen(case.graph))
        return case

    if change.setting == "precision":
        return Fix(f"Build in {_PRECISION_WORDS.get(change.value, change.value)}.", apply)
    return Fix(
        f"Set {change.value}." if change.setting == "together" else f"Set {change.label} to {change.value}.", apply
    )


def for_overflow(prober: Prober, failing: FailingPart) -> Fix | None:
    """Where TensorRT chooses the precisions: fp32 for every node that writes or reads a tensor too large for fp16.

    Fewer nodes, or any other fix, can pass in one build and overflow in the next.
    """
    engine_check = prober.trials.engine_check
    if not (engine_check and _timing_decides(prober, failing)):
        return None
    keys = frozenset(_touching(failing.whole.graph.nodes, set(engine_check.overflows())))
    if keys.isdisjoint(failing.culprits):
        return None
    return Fix(_KEEP_IN_FP32, partial(_keep_in_fp32, toolchain=prober.trials.toolchain), keys)


def _timing_decides(prober: Prober, failing: FailingPart) -> bool:
    """Whether the results depend on precisions that TensorRT chooses anew in each build, by timing."""
    return prober.failure.kind == "mismatch" and chooses_precisions(failing.whole.settings, prober.trials.toolchain)


def in_fp32(prober: Prober, failing: FailingPart) -> Iterator[Fix]:
    """The fewest nodes to keep in fp32 while the rest stays in half precision."""
    graph, settings = failing.part.graph, failing.part.settings
    apply = partial(_keep_in_fp32, toolchain=prober.trials.toolchain)
    halves = _half_nodes(graph)
    # Sizes computed in half precision are wrong above 2,048, whether or not they build.
    if arithmetic := [key for key in halves if key in graph.shape_tensors]:
        yield Fix("Compute the shape arithmetic in fp32: {nodes}.", apply, frozenset(arithmetic))
    lowered = _nodes_with(graph, (TensorProto.FLOAT,)) if settings.fp16 or settings.bf16 or settings.int8 else []
    eligible = list(dict.fromkeys([*halves, *lowered]))

    def builds(keys: list[str]) -> bool:
        return bool(keys) and prober.probe_one(apply(failing.part, frozenset(keys))).builds

    groups = ([key for key in eligible if key in failing.culprits], eligible[:_MOST_NODES])
    keys = next(filter(builds, groups), [])
    if not keys:
        return
    if not _timing_decides(prober, failing):
        for key in list(keys):
            if builds(rest := [other for other in keys if other != key]):
                keys = rest
    # On the part alone TensorRT may choose fp32 for a node by itself, so the full model can need a larger group.
    larger = [group for group in groups if set(group) > set(keys)]
    yield from (Fix(_KEEP_IN_FP32, apply, frozenset(group)) for group in (keys, *larger))


def fusion_breaks(prober: Prober, failing: FailingPart) -> Iterator[Fix]:
    def apply(case: Candidate, keys: frozenset[str]) -> Candidate | None:
        graph = case.graph
        names = [key for key in graph.keys if key in keys and key not in graph.outputs]
        if not names or len(case.settings.output_formats) > 1:
            return None
        model = copied(graph.model)
        model.graph.output.extend(describe(name, graph.facts[name]) for name in names)
        return case.with_graph(graph.derive(model))

    graph = failing.part.graph
    nodes = [index for index, key in enumerate(graph.keys) if key in failing.culprits]
    tensors = [*(graph.keys[index] for index in nodes), *(name for index in nodes for name in graph.reads[index])]
    inner = [name for name in dict.fromkeys(tensors) if name in graph.keys and not graph.facts[name].has_value]
    action = "Break the fusion by marking as an extra output the result of {nodes}."
    if _timing_decides(prober, failing):
        action += " TensorRT still chooses each layer's precision by timing, so check every new engine."
    yield from (Fix(action, apply, frozenset([name])) for name in inner[:_MOST_TENSORS])
    if 1 < len(inner) <= _MOST_NODES:
        yield Fix(action, apply, frozenset(inner))


def _keep_in_fp32(case: Candidate, keys: frozenset[str], toolchain: Toolchain) -> Candidate | None:
    names = [node.name for node in all_nodes(case.graph.nodes) if node_key(node) in keys]
    if chooses_precisions(case.settings, toolchain) and not all(name and "," not in name for name in names):
        return None
    if own := keys.intersection(_half_nodes(case.graph)):
        case = case.with_graph(widen(case.graph, own))
    return replace(case, fp32_nodes=case.fp32_nodes | keys)


def _half_nodes(graph: Graph) -> list[str]:
    return _nodes_with(graph, HALVES)


def _nodes_with(graph: Graph, elem_types: Collection[int]) -> list[str]:
    typed = {name for name, fact in graph.facts.items() if fact.elem_type in elem_types}
    return _touching(all_nodes(graph.nodes), typed)


def _touching(nodes: Iterable[NodeProto], tensors: set[str]) -> list[str]:
    """The keys of the nodes that compute on one of these tensors, or compute it."""
    return [
        node_key(node)
        for node in nodes
        if not is_op(node, "Constant", "Shape", "Size") and not tensors.isdisjoint((*node.input, *node.output))
    ]
