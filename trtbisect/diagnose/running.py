"""--run and --accuracy: a builder that runs each engine on real values, and can check its outputs."""

from __future__ import annotations

import json
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from trtbisect.bisect.candidate import Candidate
from trtbisect.builders.base import Builder, Outcome, ParsedTensor, Request, Toolchain
from trtbisect.diagnose.canary import canary_models
from trtbisect.diagnose.reference import Reference, Tensors
from trtbisect.diagnose.tensors import load_inputs, load_npz, mismatches, save_npz
from trtbisect.errors import InputError
from trtbisect.graph.index import Graph
from trtbisect.graph.loader import load_graph, read_model
from trtbisect.graph.precision import count_typed
from trtbisect.graph.protos import all_nodes
from trtbisect.graph.runtime import Runtime, sample_inputs
from trtbisect.graph.weights import WeightStore
from trtbisect.options import Options
from trtbisect.settings import Settings


class RunningBuilder(Builder):
    """Wraps another, so that the search needs to know nothing of values: a cut keeps the model's tensor names."""

    def __init__(self, builder: Builder, options: Options, source: Graph, built: Candidate, runtime: Runtime) -> None:
        """`source` is the user's model, and `built` is it after any precision rewrite."""
        self._builder, self._runtime, self._tolerance = builder, runtime, options.tolerance
        self._path, self._source = options.model, source
        self._closed = False
        self._canaries = {model.SerializeToString(deterministic=True) for model in canary_models().values()}
        if self._tolerance:
            _require_comparable(built)
        graph = built.graph
        uses_fp16 = built.settings.fp16 or bool(count_typed(graph, TensorProto.FLOAT16))
        self._may_overflow = bool(self._tolerance) and uses_fp16
        inputs, self.notes = (
            load_inputs(options.load_inputs, graph) if options.load_inputs else (sample_inputs(graph), [])
        )
        self._reference = Reference(graph, inputs, runtime)
        if self._reference.error:
            reason = " ".join(self._reference.error.split())[:300]
            if self._tolerance:
                raise InputError(
                    f"--accuracy needs onnxruntime to run the model, and it cannot: {reason}; "
                    "give valid inputs with --load-inputs, or use --run, or --check with your own comparison"
                )
            self.notes.append(f"onnxruntime cannot run the model, so cut inputs get seeded values: {reason}")
        self.criteria = (self._reference.digest, self._tolerance)
        """What decides an outcome besides the candidate."""

    def toolchain(self) -> Toolchain:
        return self._builder.toolchain()

    def accept(self, settings: Settings) -> tuple[Settings, list[str]]:
        return self._builder.accept(settings)

    def default_jobs(self) -> int:
        return self._builder.default_jobs()

    def warm(self, jobs: int) -> None:
        self._builder.warm(jobs)

    def suspect_tensors(self) -> list[str]:
        return self._reference.first_overflows if self._may_overflow else []

    def overflowing_tensors(self) -> list[str]:
        return self._reference.overflows if self._may_overflow else []

    def parsed_tensors(self, model: Path, settings: Settings) -> dict[str, ParsedTensor]:
        return self._builder.parsed_tensors(model, settings)

    def close(self) -> None:
        self._closed = True
        self._builder.close()
        self._runtime.close()

    def build(self, request: Request, cancel: threading.Event | None = None) -> Outcome:
        if request.goal != "run" or self._is_canary(request.model):
            return self._builder.build(request, cancel)
        with tempfile.TemporaryDirectory(dir=self._source.store.folder) as name:
            outcome = self._attempt(request, Path(name), cancel)
        # Closing ends onnxruntime, which must not be remembered as its verdict.
        return replace(outcome, passed=False, cancelled=True) if self._closed else outcome

    def save_values(self, part: Graph, folder: Path) -> None:
        """Writes what repro.py needs to run this part."""
        inputs = self._reference.inputs_for(part)
        if inputs is not None:
            save_npz(folder / "inputs.npz", inputs)
            if self._tolerance and not (expected := self._reference.expected(part, inputs)).error:
                save_npz(folder / "expected.npz", _numeric(expected.outputs), json.dumps(self._tolerance))

    def _attempt(self, request: Request, scratch: Path, cancel: threading.Event | None) -> Outcome:
        part, reference = self._read(request, scratch), self._reference
        inputs = None if self._closed else reference.inputs_for(part)
        if inputs is None or (self._tolerance and reference.enters_overflowed(part, request.settings.fp16)):
            if not request.fresh:
                # A part that begins after the overflow is not the repro. With an exit code, that counts as a verdict.
                return Outcome(False, "setup", "", 0, inconclusive=True, exit_code=None if inputs is None else 1)
            # The confirmation of a failure that comes before any value is read.
            outcome = self._builder.build(request, cancel)
            return _inconclusive(outcome) if outcome.stage == "run" else outcome
        inputs_file, outputs_file = scratch / "inputs.npz", scratch / "outputs.npz"
        save_npz(inputs_file, inputs)
        asked = replace(request, inputs=inputs_file, outputs=outputs_file if self._tolerance else None)
        outcome = self._builder.build(asked, cancel)
        if outcome.stage != "run" or outcome.cancelled or self._closed or (outcome.passed and not self._tolerance):
            return outcome
        if reference.error:
            return outcome
        # A cut can make values invalid, such as indices into a smaller tensor; that fault is not TensorRT's.
        expected = reference.expected(part, inputs)
        if expected.error:
            return _inconclusive(outcome)
        if not outcome.passed:
            return outcome
        found = mismatches(load_npz(outputs_file), _numeric(expected.outputs), **self._tolerance)
        if not found:
            return outcome
        log = outcome.log + "trtbisect: stage accuracy\n" + "".join(f"[E] {line}\n" for line in found)
        return replace(outcome, passed=False, stage="accuracy", log=log)

    def _read(self, request: Request, scratch: Path) -> Graph:
        store, shapes = self._source.store, request.settings.shapes
        if request.model == self._path:
            return self._source.with_shapes(self._source.model, shapes)
        if request.model.parent == store.folder:
            return Graph(read_model(request.model), shapes, store)
        return load_graph(request.model, WeightStore(scratch), shapes)[0]

    def _is_canary(self, path: Path) -> bool:
        """A canary shows whether engines run at all, whatever the tolerance and the names in the user's model."""
        return path.stat().st_size in map(len, self._canaries) and path.read_bytes() in self._canaries


def _require_comparable(model: Candidate) -> None:
    """Raises InputError for settings under which an engine's outputs cannot be read as the model's."""
    settings = model.settings
    quantized = any(node.op_type == "DequantizeLinear" for node in all_nodes(model.graph.nodes))
    if settings.int8 and not (settings.calibration or quantized):
        raise InputError("--accuracy needs real int8 ranges, and the model has no Q/DQ; add --calib, or remove --int8")
    for spec in (*settings.input_formats, *settings.output_formats):
        if spec.rpartition(":")[2] != "chw" or spec.startswith("int8:"):
            raise InputError(f"--accuracy cannot compare tensors in the I/O format {spec}; remove it, or use --run")


def _inconclusive(outcome: Outcome) -> Outcome:
    return replace(outcome, passed=False, inconclusive=True)


def _numeric(outputs: Mapping[str, object]) -> Tensors:
    """Without sequences, maps and strings, which no engine has."""
    return {name: v for name, v in outputs.items() if isinstance(v, np.ndarray) and v.dtype.kind in "biuf"}
