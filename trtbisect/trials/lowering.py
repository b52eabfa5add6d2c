"""From the user's model and settings to the file and flags that a builder gets."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from trtbisect.builders.base import Toolchain
from trtbisect.builders.worker.configure import named
from trtbisect.graph.precision import lower
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.settings import Settings
from trtbisect.trials.candidate import Candidate


def lowered(candidate: Candidate, toolchain: Toolchain, *, interface: bool = False) -> Candidate:
    """With its precision in builder flags or, where the network is strongly typed, in the model.

    Lowering twice changes nothing. `interface` converts the inputs and outputs too.
    """
    graph, settings, kept = candidate.graph, candidate.settings, candidate.fp32_nodes
    if settings.precision_constraints and toolchain.types_strongly(settings):
        kept |= _asked_for_in_fp32(candidate)
        settings = replace(settings, layer_precisions=(), layer_output_types=(), precision_constraints=None)
        candidate = candidate.with_settings(settings)
    if elem_type := rewrite_type(settings, toolchain):
        graph, settings = lower(graph, elem_type, kept, interface=interface), replace(settings, fp16=False, bf16=False)
    elif not kept:
        return candidate
    elif chooses_precisions(settings, toolchain):
        pinned = {node.name: "fp32" for node in all_nodes(graph.nodes) if node_key(node) in kept}
        precisions = tuple((dict(settings.layer_precisions) | pinned).items())
        settings = replace(settings, layer_precisions=precisions, precision_constraints="obey")
    return Candidate.of(graph, settings)


def _asked_for_in_fp32(candidate: Candidate) -> set[str]:
    tables = dict(candidate.settings.layer_precisions), dict(candidate.settings.layer_output_types)
    nodes = all_nodes(candidate.graph.nodes)
    return {node_key(node) for node in nodes if any("fp32" in (named(table, node.name) or "") for table in tables)}


def rewrite_type(settings: Settings, toolchain: Toolchain) -> int | None:
    """The type that the model must be rewritten to, if any."""
    if not toolchain.needs_rewrite(settings):
        return None
    return TensorProto.FLOAT16 if settings.fp16 else TensorProto.BFLOAT16


def chooses_precisions(settings: Settings, toolchain: Toolchain) -> bool:
    """Whether TensorRT picks each layer's precision anew in every build, by timing."""
    return (settings.fp16 or settings.bf16 or settings.int8) and not toolchain.types_strongly(settings)
