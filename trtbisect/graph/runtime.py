"""Running models in onnxruntime, in a child process so that a crash or an endless loop costs only that run."""

from __future__ import annotations

import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from trtbisect.graph.facts import OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.weights import Array, external_bytes, save_standalone

_EMBED_BYTES = 256 << 20


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Array] = field(default_factory=dict)
    error: str | None = None


class Runtime:
    """Safe to share between threads; runs take turns."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._runnable: dict[int, bool] = {}

    def run(
        self, graph: Graph, inputs: Mapping[str, Array] | None = None, *, timeout: float = 120, outputs: bool = True
    ) -> Run:
        """Runs on `inputs`, by default seeded ones at the profile's optimum."""
        feeds = sample_inputs(graph) if inputs is None else dict(inputs)
        path = graph.store.folder / "reference.onnx"
        with self._lock:
            if not external_bytes(graph.model, graph.store.folder):
                return self._ask((graph.model.SerializeToString(), feeds, outputs), timeout)
            # onnxruntime refuses external data behind a link.
            save_standalone(graph.model, graph.store.folder, path, _EMBED_BYTES)
            return self._ask((str(path), feeds, outputs), timeout)

    def runs(self, graph: Graph) -> bool:
        key = hash((graph.model.SerializeToString(), *graph.shapes.values()))
        if key not in self._runnable:
            self._runnable[key] = self.run(graph, timeout=20, outputs=False).error is None
        return self._runnable[key]

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once, so calling it ahead of the first run hides the time that the import takes."""
        if self._process is None:
            script = Path(__file__).with_name("runtime_child.py")
            self._process = subprocess.Popen(
                [sys.executable, str(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return self._process

    def _ask(self, request: object, timeout: float) -> Run:
        process = self.start()
        assert process.stdin and process.stdout
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return Run(*pickle.load(process.stdout))
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close()
            return Run(error=f"onnxruntime crashed or took over {timeout:g} s")
        finally:
            timer.cancel()


def sample_inputs(graph: Graph, seed: int = 0, at: int = OPT) -> dict[str, Array]:
    """Floats between 0 and 1 and random booleans. Integers are often indices, so they are 0, or 1 in a shape."""
    random, inputs = np.random.default_rng(seed), {}
    for name in graph.inputs:
        fact = graph.facts[name]
        if fact.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
            continue
        dims, dtype = fact.points[at].dims, helper.tensor_dtype_to_np_dtype(fact.elem_type)
        if fact.has_value:
            inputs[name] = fact.array(at)
        elif dtype.kind in "iu":
            inputs[name] = np.full(dims, name in graph.shape_tensors, dtype)
        else:
            uniform = random.random(dims, np.float32)
            inputs[name] = np.asarray(uniform < 0.5 if dtype.kind == "b" else uniform).astype(dtype)
    return inputs
