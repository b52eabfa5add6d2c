"""Ways around a failure, in families. Each remedy applies to the failing part and to the full model alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from onnx import NodeProto, TensorProto

from trtbisect.bisect.candidate import Candidate
from trtbisect.builders.base import Toolchain
from trtbisect.diagnose.bench import Bench
from trtbisect.diagnose.changes import Change
from trtbisect.diagnose.site import Site
from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import HALVES, widen
from trtbisect.graph.protos import all_nodes, copied, is_op, node_key
from trtbisect.graph.rewrites import control_flow, operators, simplify
from trtbisect.graph.runtime import Runtime
from trtbisect.settings import Settings
from trtbisect.strategies.precision import as_built

Rewrite = Callable[[Graph, Collection[str]], Graph | None]
_MOST_TENSORS = 8
_MOST_NODES = 48
_KEEP_IN_FP32 = "Keep in fp32, and the rest as it is: {nodes}."
_PRECISION_WORDS = {"tf32": "fp32, with TF32 on as it is by default", "fp32": "fp32, with TF32 off"}


@dataclass(frozen=True)
class Remedy:
    action: str
    """A sentence, with {nodes} where the nodes that it applies to belong."""
    apply: Callable[[Candidate, set[str]], Candidate | None]
    """From the user's model, or a part of it, to the case for the builder."""
    keys: frozenset[str] = frozenset()
    rewrite: Rewrite | None = None
    """The part of `apply` that claims to keep the results."""


def from_change(change: Change, toolchain: Toolchain) -> Remedy:
    def apply(case: Candidate, _: set[str]) -> Candidate:
        case = case.with_settings(change.apply(case.settings))
        if change.setting == "precision" and toolchain.types_strongly(case.settings) and _half_nodes(case.graph):
            case = case.with_graph(widen(case.graph))
        return as_built(case, toolchain)

    if change.setting == "precision":
        return Remedy(f"Build in {_PRECISION_WORDS.get(change.value, change.value)}.", apply)
    return Remedy(
        f"Set {change.value}." if change.setting == "together" else f"Set {change.setting} to {change.value}.", apply
    )


def for_overflow(bench: Bench, site: Site) -> Remedy | None:
    """Where TensorRT chooses the precisions: fp32 for every node that writes or reads a tensor too large for fp16.

    Fewer nodes, or any other remedy, can pass in one build and overflow in the next.
    """
    if not _timing_decides(bench, site):
        return None
    keys = frozenset(_touching(site.whole.graph.nodes, set(bench.lab.builder.overflowing_tensors())))
    if keys.isdisjoint(site.culprits):
        return None
    return Remedy(_KEEP_IN_FP32, partial(_keep_in_fp32, toolchain=bench.lab.toolchain), keys)


def _timing_decides(bench: Bench, site: Site) -> bool:
    """Whether the results depend on precisions that TensorRT chooses anew in each build, by timing."""
    return bench.failure.kind == "mismatch" and _chooses_precisions(bench.lab.toolchain, site.whole.settings)


def _chooses_precisions(toolchain: Toolchain, settings: Settings) -> bool:
    return _allows_low_precision(settings) and not toolchain.types_strongly(settings)


def _allows_low_precision(settings: Settings) -> bool:
    return settings.fp16 or settings.bf16 or settings.int8


def in_fp32(bench: Bench, site: Site) -> Iterator[Remedy]:
    """The fewest nodes to keep in fp32 while the rest stays in half precision."""
    graph, settings = site.part.graph, site.part.settings
    apply = partial(_keep_in_fp32, toolchain=bench.lab.toolchain)
    halves = _half_nodes(graph)
    # Sizes computed in half precision are wrong above 2,048, whether or not they build.
    if arithmetic := [key for key in halves if key in graph.shape_tensors]:
        yield Remedy("Compute the shape arithmetic in fp32: {nodes}.", apply, frozenset(arithmetic))
    lowered = _nodes_with(graph, (TensorProto.FLOAT,)) if _allows_low_precision(settings) else []
    eligible = list(dict.fromkeys([*halves, *lowered]))

    def builds(keys: list[str]) -> bool:
        return bool(keys) and bench.probe_one(apply(site.part, set(keys))).builds

    groups = ([key for key in eligible if key in site.culprits], eligible[:_MOST_NODES])
    keys = next(filter(builds, groups), [])
    if not keys:
        return
    if not _timing_decides(bench, site):
        for key in list(keys):
            if builds(rest := [other for other in keys if other != key]):
                keys = rest
    # On the part alone TensorRT may choose fp32 for a node by itself, so the full model can need a larger group.
    larger = [group for group in groups if set(group) > set(keys)]
    yield from (Remedy(_KEEP_IN_FP32, apply, frozenset(group)) for group in (keys, *larger))


def fusion_breaks(bench: Bench, site: Site) -> Iterator[Remedy]:
    def apply(case: Candidate, keys: set[str]) -> Candidate | None:
        graph = case.graph
        names = [key for key in graph.keys if key in keys and key not in graph.outputs]
        if not names or len(case.settings.output_formats) > 1:
            return None
        model = copied(graph.model)
        model.graph.output.extend(describe(name, graph.facts[name]) for name in names)
        return as_built(case.with_graph(graph.derive(model)), bench.lab.toolchain)

    graph = site.part.graph
    nodes = [index for index, key in enumerate(graph.keys) if key in site.culprits]
    tensors = [*(graph.keys[index] for index in nodes), *(name for index in nodes for name in graph.reads[index])]
    inner = [name for name in dict.fromkeys(tensors) if name in graph.keys and not graph.facts[name].has_value]
    action = "Break the fusion by marking as an extra output the result of {nodes}."
    if _timing_decides(bench, site):
        action += " TensorRT still chooses each layer's precision by timing, so check every new engine."
    yield from (Remedy(action, apply, frozenset([name])) for name in inner[:_MOST_TENSORS])
    if 1 < len(inner) <= _MOST_NODES:
        yield Remedy(action, apply, frozenset(inner))


def rewrites(site: Site, toolchain: Toolchain, runtime: Runtime) -> Iterator[Remedy]:
    catalogue: list[tuple[str, Rewrite]] = [
        ("Remove what changes nothing among {nodes}.", simplify.remove_no_ops),
        ("Fold the constants among {nodes}.", partial(simplify.fold_constants, runtime=runtime)),
        ("Split the inputs into groups in {nodes}.", operators.split_wide_nodes),
        ("Replace the dilation by zeros in the kernel of {nodes}.", operators.spread_dilated_kernels),
        ("Take the final state from the output sequence of {nodes}.", operators.take_state_from_sequence),
        ("Spell out in simpler operators {nodes}.", operators.expand_composites),
        ("Unroll {nodes}.", control_flow.unroll_loops),
        ("Compute both branches and select with Where in {nodes}.", control_flow.select_instead_of_branching),
    ]
    graph = site.part.graph
    for keys in (site.culprits, graph.keys):
        for action, rewrite in catalogue:
            if rewritten := rewrite(graph, keys):
                touched = _touched(graph, rewritten, keys)
                yield Remedy(action, partial(_rewritten, rewrite, toolchain), touched, rewrite)


def _touched(before: Graph, after: Graph, keys: Collection[str]) -> frozenset[str]:
    remaining = {(node.name, node.op_type, tuple(node.output)) for node in after.nodes}
    gone = (node for node in before.nodes if (node.name, node.op_type, tuple(node.output)) not in remaining)
    return frozenset(map(node_key, gone)).intersection(keys)


def _rewritten(rewrite: Rewrite, toolchain: Toolchain, case: Candidate, keys: set[str]) -> Candidate | None:
    graph = rewrite(case.graph, keys)
    return as_built(case.with_graph(graph), toolchain) if graph else None


def _keep_in_fp32(case: Candidate, keys: set[str], toolchain: Toolchain) -> Candidate | None:
    if own := keys.intersection(_half_nodes(case.graph)):
        case = case.with_graph(widen(case.graph, own))
    settings = case.settings
    if not _chooses_precisions(toolchain, settings):
        return as_built(case, toolchain, keep=keys)
    names = [node.name for node in all_nodes(case.graph.nodes) if node_key(node) in keys]
    if not all(names) or any("," in name for name in names):
        return None
    precisions = tuple({**dict(settings.layer_precisions), **dict.fromkeys(names, "fp32")}.items())
    return case.with_settings(replace(settings, layer_precisions=precisions, precision_constraints="obey"))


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
