"""What each tensor of the user's model really holds, from onnxruntime in fp32."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from trtbisect.graph.facts import MAX, MIN, OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import widen
from trtbisect.graph.protos import copied
from trtbisect.graph.samples import sample_inputs
from trtbisect.graph.weights import Array
from trtbisect.results.pieces import with_piece_numbers
from trtbisect.trials.runtime import Run, Runtime

_HELD_BYTES = 512 << 20
_SECONDS = 900
_LARGEST_FP16 = 65504.0
_FETCHABLE = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64")
}

Tensors = dict[str, Array]


class Reference:
    """Safe to share between threads."""

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Array], runtime: Runtime, held_bytes: int = _HELD_BYTES
    ) -> None:
        self._graph, self._runtime, self._held_bytes = widen(graph, interface=True), runtime, held_bytes
        self._inputs = _typed(self._graph, inputs)
        self._held: Tensors = {}
        self._lock = threading.Lock()
        self.error = self._fetch([name for name in self._graph.outputs if name in self._graph.producer][:1])
        """Why onnxruntime cannot run the model, in which case cut inputs get seeded values."""
        digest = hashlib.sha256(graph.model.SerializeToString(deterministic=True))
        for name, values in self._inputs.items():
            digest.update(repr((name, values.shape, values.dtype.name)).encode() + values.tobytes())
        self.digest = digest.hexdigest()
        """Of the model and its inputs, which decide what any part of it is fed."""

    def inputs_for(self, part: Graph) -> Tensors | None:
        """The real values, or their leading corner for a smaller input. None if they do not fill an input.

        A name that the model's main graph lacks, such as one from inside a Loop, gets seeded values.
        """
        real = self._values(part.inputs)
        if real is None:
            return None
        inputs = sample_inputs(part) if len(real) < len(part.inputs) else {}
        for name, values in real.items():
            low, high = (part.facts[name].points[at].dims for at in (MIN, MAX))
            if values.ndim != len(low) or any(size < least for size, least in zip(values.shape, low, strict=True)):
                return None
            inputs[name] = values[tuple(map(slice, high))]
        return _typed(part, inputs)

    def enters_overflowed(self, part: Graph, fp16_allowed: bool) -> bool:
        """Whether a cut input is too large for fp16, so that the part shows the fault of a node that it lacks."""
        cut = [
            name
            for name in part.inputs
            if name not in self._inputs and (fp16_allowed or part.facts[name].elem_type == TensorProto.FLOAT16)
        ]
        return any(
            values.dtype.kind == "f" and np.any(np.isfinite(values) & (np.abs(values) > _LARGEST_FP16))
            for values in (self._values(cut) or {}).values()
        )

    def expected(self, part: Graph, inputs: Mapping[str, Array]) -> tuple[Run, Tensors]:
        """Also the numbers of the pieces, for each output that is joined from some."""
        with self._lock:  # Widening adds to the shared weights.
            wide, pieces = with_piece_numbers(widen(part, interface=True))
        run = self._runtime.run(wide, _typed(wide, inputs), timeout=_SECONDS, anyhow=True)
        outputs = {name: values for name, values in run.outputs.items() if name in part.outputs}
        numbers = {name: run.outputs[tensor] for name, tensor in pieces.items() if tensor in run.outputs}
        return replace(run, outputs=outputs), numbers

    def _values(self, names: Collection[str]) -> Tensors | None:
        inner = [] if self.error else [name for name in names if name in self._graph.producer]
        if not all(self._graph.facts[name].elem_type in _FETCHABLE for name in inner):
            return None
        with self._lock:
            if not self._held.keys() >= set(inner) and self._fetch(inner):
                return None
            real = {name: self._held[name] for name in inner}
        return real | {name: self._inputs[name] for name in names if name in self._inputs}

    def _fetch(self, names: list[str]) -> str | None:
        """Holds these tensors and as many near them as fit, for the search tends to stay in one place."""
        graph = self._graph
        centre = graph.producer[names[0]] if names else 0
        wanted, room = dict.fromkeys(names), self._held_bytes - sum(map(self._bytes, names))
        for name in sorted(graph.producer, key=lambda name: abs(graph.producer[name] - centre)):
            if name not in wanted and 0 < self._bytes(name) <= room:
                wanted[name] = None
                room -= self._bytes(name)
        model = copied(graph.model)
        del model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
        self._held = {}
        run = self._runtime.run(graph.derive(model), self._inputs, timeout=_SECONDS, anyhow=True)
        self._held = run.outputs
        return run.error

    def _bytes(self, name: str) -> int:
        """0 for what NumPy cannot hold."""
        fact = self._graph.facts[name]
        if fact.elem_type not in _FETCHABLE:
            return 0
        return max(1, int(np.prod(fact.points[OPT].dims))) * helper.tensor_dtype_to_np_dtype(fact.elem_type).itemsize


def _typed(graph: Graph, inputs: Mapping[str, Array]) -> Tensors:
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            name: np.asarray(values, helper.tensor_dtype_to_np_dtype(graph.facts[name].elem_type), order="C")
            for name, values in inputs.items()
        }
