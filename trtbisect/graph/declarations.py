"""Keeping the declared shapes true after an edit."""

from __future__ import annotations

from onnx import ValueInfoProto

from trtbisect.graph.cut import describe
from trtbisect.graph.index import Graph
from trtbisect.graph.profile import declared_dims
from trtbisect.graph.protos import copied, remove_where


def without_stale_shapes(graph: Graph) -> Graph:
    """Drops or widens those that the nodes contradict, as when a fixed batch size was freed."""

    def is_stale(value: ValueInfoProto) -> bool:
        fact, dims = graph.facts[value.name], declared_dims(value)
        if fact.guessed or not fact.elem_type or not value.type.tensor_type.HasField("shape"):
            return False
        return len(dims) != len(fact.dims) or any(
            dim not in (None, it) for dim, it in zip(dims, fact.dims, strict=True)
        )

    if not any(map(is_stale, (*graph.model.graph.value_info, *graph.model.graph.output))):
        return graph
    model = copied(graph.model)
    remove_where(model.graph.value_info, is_stale)
    for value in filter(is_stale, model.graph.output):
        value.CopyFrom(describe(value.name, graph.facts[value.name]))
    return graph.derive(model)
