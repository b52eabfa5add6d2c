"""Running models in onnxruntime, in a child process so that a crash or an endless loop costs only that run."""

from __future__ import annotations

import json
import pickle
import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.builders.process import Child
from trtbisect.graph.index import Graph
from trtbisect.graph.samples import sample_inputs
from trtbisect.graph.unsigned_weights import with_unsigned_weights
from trtbisect.graph.weights import Array
from trtbisect.text import clipped
from trtbisect.trials.meter import Meter

_REPLY_TOKEN = "trtbisect-reply:"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from the model failed:|Exception during initialization: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:.{0,600}? was false\. "
    r"|(?:\w+ ){0,3}onnxruntime::.{0,600}?\)(?: const)? (?:\[with .*?\] )?)?"
)
_RUNNING = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ")
_LONGEST_ERROR = 400
_SESSIONS = 4
"""The child keeps the latest models loaded, since a comparison runs four in turn on many inputs."""


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Array] = field(default_factory=dict)
    error: str | None = None
    finished: bool = True
    """False if onnxruntime crashed or took too long, which says nothing about the model."""
    loaded: bool = True
    """False if onnxruntime refused the model before it saw any input."""
    by_reference: bool = False
    """ONNX's reference evaluator has run it."""

    @property
    def reason(self) -> str:
        """The error in one line, without onnxruntime's own source files and functions."""
        line = _RUNNING.sub(r"\1 \2: ", " ".join((self.error or "").split()))
        return clipped(_NOISE.sub("", line).strip(), _LONGEST_ERROR)


class Runtime:
    """Safe to share between threads; runs take turns. Each raises OutOfTime when the meter's budget ends."""

    def __init__(self, meter: Meter | None = None) -> None:
        self._meter = meter or Meter()
        self._child: Child | None = None
        self._lock = threading.RLock()
        self._loaded: list[tuple[Graph, bool]] = []
        self._runnable: dict[int, bool] = {}

    def run(
        self,
        graph: Graph,
        inputs: Mapping[str, Array] | None = None,
        *,
        timeout: float = 120,
        outputs: bool = True,
        anyhow: bool = False,
    ) -> Run:
        """Runs on `inputs`, by default seeded ones at the profile's optimum.

        With `anyhow`, ONNX's slow reference evaluator takes a model that onnxruntime cannot load.
        """
        feeds = sample_inputs(graph) if inputs is None else dict(inputs)
        model, values = graph.store.folder / "reference.onnx", graph.store.folder / "reference.pickle"
        with self._lock:
            self._meter.require_time()
            self._meter.announce()
            key = (graph, anyhow)
            if key not in self._loaded:
                model.write_bytes(graph.store.without_links(with_unsigned_weights(graph)).SerializeToString())
            self._loaded = [*(other for other in self._loaded if other != key), key][-_SESSIONS:]
            values.write_bytes(pickle.dumps((feeds, outputs, anyhow, any(node.domain for node in graph.nodes))))
            child = self.start()
            child.send(
                json.dumps([str(model), str(values), [f"{id(one)} {how}" for one, how in self._loaded]]).encode()
            )
            if child.listen(min(timeout, self._meter.require_time() or timeout)).ending == "replied":
                return Run(**pickle.loads(values.read_bytes()))
            self.close()
            self._meter.require_time()
            return Run(error=f"onnxruntime crashed or took over {timeout:g} s", finished=False)

    def runs(self, graph: Graph) -> bool:
        key = hash((graph.model.SerializeToString(), *graph.shapes.values()))
        if key not in self._runnable:
            self._runnable[key] = self.run(graph, timeout=20, outputs=False).error is None
        return self._runnable[key]

    def start(self) -> Child:
        """Returns at once, so calling it ahead of the first run hides the time that the import takes."""
        script = Path(__file__).with_name("runtime_child.py")
        self._child = self._child or Child([sys.executable, str(script), _REPLY_TOKEN], _REPLY_TOKEN.encode())
        return self._child

    def close(self) -> None:
        """Ends the run under way. A later one starts a new process."""
        if child := self._child:
            child.kill()
            with self._lock:
                child.close()
                if self._child is child:
                    self._child, self._loaded = None, []
