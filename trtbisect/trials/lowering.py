"""From the user's model and settings to the file and flags that a builder gets."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto, helper

from trtbisect.builders.base import Builder, Toolchain
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import lower
from trtbisect.graph.protos import all_nodes, called_functions, copied, node_key
from trtbisect.settings import Settings
from trtbisect.trials.candidate import Candidate


def prepare(graph: Graph, settings: Settings, builder: Builder) -> tuple[Candidate, list[str]]:
    """A model as it was loaded, with the settings that this builder will honour, and notes on the others."""
    settings, notes = builder.accept(settings)
    return _with_plugin_types(Candidate.of(graph, settings), builder), notes


def lowered(candidate: Candidate, toolchain: Toolchain, *, interface: bool = False) -> Candidate:
    """With its precision in builder flags or, where the network is strongly typed, in the model.

    Lowering twice changes nothing. `interface` converts the inputs and outputs too.
    """
    graph, settings, kept = candidate.graph, candidate.settings, candidate.fp32_nodes
    if elem_type := rewrite_type(settings, toolchain):
        graph, settings = lower(graph, elem_type, kept, interface=interface), replace(settings, fp16=False, bf16=False)
    elif not kept:
        return candidate
    elif chooses_precisions(settings, toolchain):
        pinned = {node.name: "fp32" for node in all_nodes(graph.nodes) if node_key(node) in kept}
        precisions = tuple((dict(settings.layer_precisions) | pinned).items())
        settings = replace(settings, layer_precisions=precisions, precision_constraints="obey")
    return Candidate.of(graph, settings)


def rewrite_type(settings: Settings, toolchain: Toolchain) -> int | None:
    """The type that the model must be rewritten to, if any."""
    if not toolchain.needs_rewrite(settings):
        return None
    return TensorProto.FLOAT16 if settings.fp16 else TensorProto.BFLOAT16


def chooses_precisions(settings: Settings, toolchain: Toolchain) -> bool:
    """Whether TensorRT picks each layer's precision anew in every build, by timing."""
    return (settings.fp16 or settings.bf16 or settings.int8) and not toolchain.types_strongly(settings)


def _with_plugin_types(model: Candidate, builder: Builder) -> Candidate:
    """Declares the outputs of plugins, which ONNX cannot infer, as TensorRT's parser sees them."""
    graph = model.graph
    operators = {(node.domain, node.op_type): node for node in all_nodes(graph.nodes)}
    custom = {
        key for key, node in operators.items() if not graph.schema(node) and not called_functions(graph.model, [node])
    }
    if not (custom and graph.file):
        return model
    parsed = builder.parsed_tensors(graph.file, model.settings)
    declared = copied(graph.model)
    declared.graph.value_info.extend(
        helper.make_tensor_value_info(name, tensor.elem_type, [None if dim < 0 else dim for dim in tensor.dims])
        for node in graph.nodes
        if (node.domain, node.op_type) in custom
        for name in node.output
        if (tensor := parsed.get(name)) and name not in graph.outputs and name not in graph.declared
    )
    typed = graph.derive(declared)
    typed.file = graph.file
    return model.with_graph(typed)
