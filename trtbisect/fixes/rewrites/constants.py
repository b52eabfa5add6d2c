"""Computes ahead of time what depends only on weights and static shapes."""

import numpy as np
from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.cut import cut
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import is_op, node_key


@rewrite("Fold the constants among {nodes}.")
def fold_constants(splice: Splice, node: NodeProto) -> bool:
    graph, names = splice.graph, list(filter(None, node.output))
    if is_op(node, "Constant") or node_key(node) not in graph.constants or graph.outputs.keys() & names:
        return False
    values = {name: graph.facts[name].array() for name in names if graph.facts[name].is_constant}
    if missing := [name for name in names if name not in values]:
        part = cut(graph, _ancestors(graph, missing), expose=missing, idle=False)
        values.update(splice.runtime.run(part).outputs if part else {})
    if not all(isinstance(values.get(name), np.ndarray) for name in names):
        return False
    splice.weights += [graph.store.tensor(values[name], name) for name in names]
    return True


def _ancestors(graph: Graph, names: list[str]) -> set[int]:
    """The nodes that compute these tensors, up to those whose values are already known."""
    found: set[int] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in graph.producer and graph.producer[name] not in found and not graph.facts[name].is_constant:
            found.add(graph.producer[name])
            waiting += graph.reads[graph.producer[name]]
    return found
