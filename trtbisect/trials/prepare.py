"""From a model as it was loaded to the first candidate."""

from __future__ import annotations

import numpy as np
from onnx import ValueInfoProto, helper

from trtbisect.builders.base import Builder
from trtbisect.flags import Settings
from trtbisect.graph.cut import exposing
from trtbisect.graph.index import Graph
from trtbisect.graph.layers import has_layers
from trtbisect.graph.protos import called_functions, copied
from trtbisect.graph.resize import dynamic_axes
from trtbisect.graph.samples import sample_inputs
from trtbisect.graph.unique_names import with_unique_names
from trtbisect.graph.weights import Array
from trtbisect.support.errors import NotEnoughMemory
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.layer_shapes import with_layer_shapes
from trtbisect.trials.runtime import Runtime


def prepare(
    graph: Graph, settings: Settings, builder: Builder, runtime: Runtime | None = None
) -> tuple[Candidate, list[str]]:
    """With the settings that this builder will honour, and notes on the others.

    ONNX cannot infer the outputs of other people's operators, so they are declared as TensorRT's parser or
    onnxruntime sees them.
    """
    settings, notes = builder.accept(settings)
    if has_layers(graph.model):
        return Candidate.of(with_layer_shapes(graph, builder, settings), settings), notes
    if builder.toolchain().needs_rewrite(settings):
        graph = with_unique_names(graph)
    source = Candidate.of(graph, settings)
    unknown = [
        name
        for node in graph.nodes
        if not graph.schema(node) and not called_functions(graph.model, [node])
        for name in node.output
        if name and name not in graph.outputs and name not in graph.declared
    ]
    if not (unknown and graph.file):
        return source, notes
    found = _seen_in_onnxruntime(graph, unknown, runtime) if runtime else {}
    if not found:
        if not (file := graph.file_to_build):
            (file := graph.store.folder / "untyped.onnx").write_bytes(graph.model.SerializeToString())
        for name, tensor in builder.parsed_tensors(file, source.settings).items():
            dims = [None if dim < 0 else dim for dim in tensor.dims]
            found[name] = helper.make_tensor_value_info(name, tensor.elem_type, dims)
    model = copied(graph.model)
    model.graph.value_info.extend(found[name] for name in unknown if name in found)
    typed = graph.derive(model)
    typed.file = graph.file
    return source.with_graph(typed), notes


def _seen_in_onnxruntime(graph: Graph, names: list[str], runtime: Runtime) -> dict[str, ValueInfoProto]:
    """A second run, with each dynamic dimension grown by its own amount, tells which sizes follow which."""
    try:
        exposed, inputs = exposing(graph, names), sample_inputs(graph)
    except NotEnoughMemory:
        return {}
    grown, symbols = dict(inputs), dict[tuple[int, int], str | None]()
    for growth, group in enumerate(dynamic_axes(graph), 1):
        for name, axis in group:
            grown[name] = np.pad(grown[name], [(0, growth * (at == axis)) for at in range(grown[name].ndim)], "edge")
            symbol = graph.inputs[name].type.tensor_type.shape.dim[axis].dim_param
            symbols[inputs[name].shape[axis], grown[name].shape[axis]] = symbol or None
    first = runtime.run(exposed, inputs).outputs
    second = runtime.run(exposed, grown).outputs if first and symbols else first

    def declared(name: str, values: Array) -> ValueInfoProto:
        sizes = zip(values.shape, second[name].shape if second else [-1] * values.ndim, strict=False)
        dims = [before if before == after else symbols.get((before, after)) for before, after in sizes]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), dims)

    return {name: declared(name, first[name]) for name in names if isinstance(first.get(name), np.ndarray)}
