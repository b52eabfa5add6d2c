"""Whether the user's own model is valid, and runs over its whole shape range. TensorRT is not asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbisect.accuracy.expected import run_on
from trtbisect.accuracy.remembered import digest_of_model, remembered
from trtbisect.accuracy.rounding import unrounded
from trtbisect.accuracy.tensors import digest_of
from trtbisect.accuracy.varied_inputs import Inputs, is_affordable
from trtbisect.graph.facts import MAX, MIN, OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.layers import has_layers
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.graph.samples import sample_inputs
from trtbisect.logs.model import Failure
from trtbisect.support.errors import NotEnoughMemory
from trtbisect.support.text import listed
from trtbisect.trials.runtime import Run, Runtime

_FLAGS = {MIN: "--minShapes", OPT: "--optShapes", MAX: "--maxShapes"}
_MOST_SHAPES = 3


@dataclass(frozen=True)
class Flaw:
    """The model runs at no point of its range."""

    error: str
    keys: list[str]
    """Of the nodes at fault, if they are known."""
    depends_on_shapes: bool
    is_certain: bool
    """ONNX's own rules agree. Otherwise the model may only need real inputs."""

    @property
    def failure(self) -> Failure:
        return Failure("parse", "shape", self.error)


class ModelCheck:
    def __init__(self, runtime: Runtime, graph: Graph, given: Sequence[Inputs] = ()) -> None:
        self._graph, self._runtime, self._running = graph, runtime, unrounded(graph)
        self._digest = digest_of_model(graph)
        self._given = [self._run(inputs) for inputs in given[:1]]
        points = (MIN, OPT, MAX) if any(shape.min != shape.max for shape in graph.shapes.values()) else (OPT,)
        is_settled = len(points) == 1 and any(not run.error for run in self._given)
        wanted = (at for at in points if at == points[0] or is_affordable(graph, at))
        self._runs = {} if is_settled else {at: self._run_at(at) for at in wanted}

    @property
    def flaw(self) -> Flaw | None:
        """None also for a model that onnxruntime merely lacks something for, such as a plugin."""
        runs, graph = [*self._runs.values(), *self._given], self._graph
        if has_layers(graph.model) or not all(run.error and run.finished for run in runs):
            return None
        run = self._runs.get(OPT, runs[0])
        wrong = [key for key, points in graph.faulty_nodes.items() if points == set(_FLAGS)]
        is_invalid = not run.loaded and bool(self._running.checker_error)
        is_refused = is_invalid and all(map(graph.schema, all_nodes(graph.nodes)))
        if not (wrong or is_refused or run.loaded):
            return None
        named = [node_key(node) for node in all_nodes(graph.nodes) if node.name and _names(run, node.name)]
        # Without a node of its own to blame, onnxruntime has stopped at something else, such as a plugin.
        error = run.reason if named or run.loaded else self._running.checker_error or run.reason
        return Flaw(error, wrong or named, run.loaded and bool(graph.shapes), bool(wrong) or is_refused)

    @property
    def range_note(self) -> str | None:
        """If it runs for only a part of the range."""
        failed = {at: run.reason for at, run in self._runs.items() if run.error and run.loaded and run.finished}
        works = [self._spelled(at) for at, run in self._runs.items() if not run.error]
        if any(not run.error for run in self._given):
            works = works or ["the shapes of your own inputs"]
            if len(failed) == len(self._runs):  # Only real inputs make it run, so ONNX's rules have to tell.
                failed = {at: why for at, why in failed.items() if at in self._graph.faulty_points}
        if not (failed and works):
            return None
        return (
            f"Your model runs for only a part of the shape range. It runs at {' and at '.join(works)}. "
            f"It fails at {' and at '.join(map(self._spelled, failed))}: {next(iter(failed.values()))}\n"
            "The export has probably fixed a size. Export it with that dimension dynamic, or narrow the range."
        )

    def _run_at(self, at: int) -> Run:
        try:
            return self._run(sample_inputs(self._graph, at=at))
        except NotEnoughMemory as lack:
            return Run.without_memory(lack)

    def _run(self, inputs: Inputs) -> Run:
        """Not in the reference evaluator, which checks too little."""
        run = Run()

        def passes() -> bool:
            nonlocal run
            run = run_on(self._runtime, self._running, inputs, anyhow=False)
            return not run.error

        remembered(self._runtime, ("runs", self._digest, digest_of(inputs)), passes)
        return Run(error=run.error, finished=run.finished, loaded=run.loaded)

    def _spelled(self, at: int) -> str:
        shapes = self._graph.shapes.values()
        sizes = [f"{shape.name}:{'x'.join(map(str, (shape.min, shape.opt, shape.max)[at]))}" for shape in shapes]
        return f"{_FLAGS[at]} ({listed(sizes, _MOST_SHAPES)})"


def _names(run: Run, name: str) -> bool:
    return any(spelled in (run.error or "") for spelled in (f"'{name}'", f"({name})", f"node name: {name})"))
