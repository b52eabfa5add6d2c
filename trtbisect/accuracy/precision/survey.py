"""The range of every tensor, and its error, from runs that hold only a few numbers for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from trtbisect.accuracy.expected import floats_among, run_on
from trtbisect.accuracy.input_sets import Sample
from trtbisect.accuracy.measure import deviation
from trtbisect.accuracy.picks import unmasked
from trtbisect.accuracy.remembered import digest_of_model, remembered
from trtbisect.accuracy.rounding import rounded, unrounded
from trtbisect.accuracy.varied_inputs import Inputs
from trtbisect.graph.facts import MAX
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import SUFFIXES
from trtbisect.graph.protos import bodies, copied, is_op, unused_name
from trtbisect.graph.weights import Array
from trtbisect.trials.runtime import Runtime

Peaks = Mapping[str, float]
"""The largest magnitude of each float tensor. One that holds NaN or Inf has none."""
_SAMPLES = 1024


def peaks_of(runtime: Runtime, graph: Graph, sets: Iterable[Sample]) -> Peaks:
    """The true ones, over all the sets, inside bodies too."""
    probe = _Probe(graph, unrounded(graph))
    measured = probe.peaks(probe.model.graph)
    running, peaks = probe.giving(measured.values()), dict[str, float]()
    small = {name: fact.array(MAX) for name, fact in graph.facts.items() if fact.has_value}

    def measure(inputs: Inputs) -> dict[str, float]:
        seen = run_on(runtime, running, inputs).outputs
        found = {name: seen[peak] for name, peak in measured.items() if peak in seen}
        return {name: float(np.abs(it).max(initial=0)) for name, it in floats_among(small | inputs | found).items()}

    digest = digest_of_model(graph)
    for sample in sets:
        conditions = ("peaks", digest, sample.digest, runtime.stand_ins)
        for name, peak in remembered(runtime, conditions, partial(measure, sample.inputs)).items():
            if np.isfinite(peak):
                peaks[name] = max(peak, peaks.get(name, 0))
    return peaks


def samples_of(runtime: Runtime, graph: Graph, inputs: Inputs, rounds: bool) -> dict[str, Array]:
    """Evenly spread values of each float tensor of the main graph."""
    probe = _Probe(graph, rounded(graph) if rounds else unrounded(graph))
    sampled = probe.samples() if graph.opset >= 10 else {}
    seen = run_on(runtime, probe.giving(sampled.values()), inputs).outputs if sampled else {}
    return {name: seen[sample] for name, sample in sampled.items() if sample in seen}


def errors(truth: Mapping[str, Array], narrow: Mapping[str, Array]) -> dict[str, float]:
    """The deviation of each tensor, as far as its samples show it."""
    alike = (name for name, values in truth.items() if name in narrow and narrow[name].shape == values.shape)
    return {name: deviation(*unmasked(truth[name], narrow[name])) for name in alike}


class _Probe:
    """Adds nodes right after each tensor's own, so that it can be freed as early as without them."""

    def __init__(self, graph: Graph, running: Graph) -> None:
        self._graph, self.model, self._taken = graph, copied(running.model), set(running.names)
        self.model.ir_version = max(self.model.ir_version, 4)

    def giving(self, names: Iterable[str]) -> Graph:
        del self.model.graph.output[:]
        self.model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return self._graph.derive(self.model)

    def peaks(self, scope: GraphProto) -> dict[str, str]:
        """Returns the name of the scalar that holds each tensor's."""
        found = {}
        for node in self._emptied(scope):
            sources = {name: name for name in node.output if self._is_measured(name)} | self._from_bodies(node)
            scope.node.append(node)
            for name, source in sources.items():
                found[name] = self._add(scope, "ReduceMax", self._add(scope, "Abs", source), keepdims=0)
        return found

    def samples(self) -> dict[str, str]:
        scope, found = self.model.graph, {}
        flat, start, one, two, half = (self._constant(np.array([n], np.int64)) for n in (-1, 0, 1, 2, 2 * _SAMPLES))
        for node in self._emptied(scope):
            scope.node.append(node)
            for name in filter(self._is_measured, node.output):
                size = self._add(scope, "Shape", values := self._add(scope, "Reshape", name, flat))
                # An odd step does not keep to the same few channels.
                step = self._add(scope, "Add", self._add(scope, "Mul", self._add(scope, "Div", size, half), two), one)
                found[name] = self._add(scope, "Slice", values, start, size, start, step)
        return found

    def _from_bodies(self, node: NodeProto) -> dict[str, str]:
        """Makes the peaks inside an If, Loop or Scan further outputs of it."""
        inner = [(body, self.peaks(body)) for body in bodies(node)] if is_op(node, "If", "Loop", "Scan") else []
        found = {name: self._fresh() for _, own in inner for name in own}
        for body, own in inner:
            for name in found:
                peak = own.get(name) or self._add(body, "Identity", self._constant(np.array(0, np.float32)))
                body.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, []))
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.extend([0] * len(found))
        node.output.extend(found.values())
        return found

    def _is_measured(self, name: str) -> bool:
        fact = self._graph.facts.get(name)
        return bool(name and fact and fact.elem_type in SUFFIXES and not (fact.has_value or fact.type_guessed))

    def _emptied(self, scope: GraphProto) -> list[NodeProto]:
        nodes = [copied(node) for node in scope.node]
        del scope.node[:]
        return nodes

    def _add(self, scope: GraphProto, operator: str, *inputs: str, **settings: Any) -> str:
        scope.node.append(helper.make_node(operator, inputs, [result := self._fresh()], **settings))
        return result

    def _constant(self, values: Array) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(values, name := self._fresh()))
        return name

    def _fresh(self) -> str:
        self._taken.add(name := unused_name(f"survey{len(self._taken)}", self._taken))
        return name
