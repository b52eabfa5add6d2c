"""Whether stages, run one after the other, give their model's results within their own shape ranges."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np

from trtbisect.fixes.staging import Piece
from trtbisect.graph.index import Graph
from trtbisect.graph.profile import declared_dims
from trtbisect.results.equivalence import Agreement, agreement_of
from trtbisect.results.varied_inputs import Inputs, VariedInputs
from trtbisect.trials.runtime import Runtime

_SETS = 14


def check_chain(
    runtime: Runtime, whole: Graph, pieces: Sequence[Piece], given: Sequence[Inputs]
) -> tuple[Agreement, set[str]]:
    """Also returns the tensors that did not fit the TensorRT stage which takes them."""
    agreement, misfits = Agreement(), set[str]()
    for inputs in chain(given, islice(VariedInputs(whole, runtime), _SETS)):
        values = {name: inputs[name] for name in whole.inputs if name in inputs}
        if not (expected := runtime.run(whole, values).outputs):
            continue
        again = runtime.run(whole, values).outputs
        for piece in pieces:
            graph = piece.case.graph
            fed = {name: values[name] for name in graph.inputs if name in values}
            if piece.in_tensorrt:
                misfits.update(name for name in fed if name not in whole.inputs and not _fits(graph, name, fed))
            values |= runtime.run(graph, fed).outputs
        if misfits:
            break
        if agreement_of(whole, expected, again).same:
            agreement &= agreement_of(whole, expected, values)
    return agreement, misfits


def _fits(graph: Graph, name: str, values: Inputs) -> bool:
    shape, sizes = graph.shapes.get(name), np.shape(values[name])
    if shape is None:
        return sizes == declared_dims(graph.inputs[name])
    return len(sizes) == len(shape.min) and all(map(lambda a, n, b: a <= n <= b, shape.min, sizes, shape.max))
