"""Shapes that work, for a model that was left at trtexec's default of 1."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from trtbisect.fixes.fix import Fix
from trtbisect.graph.index import Graph
from trtbisect.graph.profile import declared_dims
from trtbisect.trials.candidate import Candidate

MOST_SHAPES = 6
"""To build."""
_SIZES = (64, 224, 1024, 8, 16384, 2, 32, 128, 256, 512, 4096)
"""Far apart at first, since only a few are built."""
_MOST_ELEMENTS = 1 << 26
_ACTION = "Give shapes in place of the default of 1. These are an example; use your real ones."


def larger_shapes(case: Candidate) -> Iterator[Fix]:
    """Those in which ONNX finds the least wrong come first. The first axis is mostly the batch, so that grows last."""
    if not any(shape.assumed for shape in case.graph.shapes.values()):
        return
    sized = (_sized(case.graph, size, first_too) for first_too in (False, True) for size in _SIZES)
    distinct = {tuple(graph.shapes.values()): graph for graph in sized if graph.shapes != case.graph.shapes}
    fitting = [graph for shapes, graph in distinct.items() if max(math.prod(s.max) for s in shapes) <= _MOST_ELEMENTS]
    for graph in sorted(fitting, key=lambda graph: graph.faults):
        yield Fix.giving(_ACTION, case.with_graph(graph))


def _sized(graph: Graph, size: int, first_too: bool) -> Graph:
    shapes = []
    for name, shape in graph.shapes.items():
        if shape.assumed:
            declared = enumerate(declared_dims(graph.inputs[name]))
            dims = tuple((size if axis or first_too else 1) if dim is None else dim for axis, dim in declared)
            shapes.append(replace(shape, min=dims, opt=dims, max=dims, assumed=False))
    sized = graph.derive(graph.model, shapes)
    sized.file = graph.file
    return sized
