"""--run and --accuracy: runs each engine on real values, and can check its outputs."""

from __future__ import annotations

import json
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from trtbisect.builders.base import Builder, Ending, Outcome, Request
from trtbisect.errors import InputError
from trtbisect.graph.index import Graph
from trtbisect.graph.precision import count_typed
from trtbisect.graph.protos import all_nodes
from trtbisect.graph.samples import sample_inputs
from trtbisect.options import Options
from trtbisect.results.reference import Reference, Tensors
from trtbisect.results.tensors import load_npz, mismatches, save_npz
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.meter import OutOfTime
from trtbisect.trials.runtime import Runtime

_OVERFLOWED_BEFORE = "[E] Accuracy mismatch: an input is already too large for fp16\n"


class EngineRun:
    """The search needs to know nothing of values: a cut keeps the model's tensor names."""

    def __init__(
        self, builder: Builder, options: Options, built: Candidate, runtime: Runtime, inputs: Tensors | None
    ) -> None:
        """`built` is the full model, lowered."""
        self._builder, self._tolerance = builder, options.accuracy_tolerances
        if self._tolerance:
            _require_comparable(built)
        graph = built.graph
        uses_fp16 = built.settings.fp16 or bool(count_typed(graph, TensorProto.FLOAT16))
        self._may_overflow = bool(self._tolerance) and uses_fp16
        self.notes: list[str] = []
        self._reference = Reference(graph, inputs or sample_inputs(graph), runtime)
        if self._reference.error:
            reason = " ".join(self._reference.error.split())[:300]
            if self._tolerance:
                raise InputError(
                    f"--accuracy needs onnxruntime to run the model, and it cannot: {reason}; "
                    "give valid inputs with --load-inputs, or use --run, or --check with your own comparison"
                )
            self.notes.append(f"onnxruntime cannot run the model, so cut inputs get seeded values: {reason}")
        self.criteria: object = (self._reference.digest, self._tolerance)

    def attempt(self, graph: Graph, request: Request, cancel: threading.Event | None) -> Outcome:
        if request.goal != "run":
            return self._builder.build(request, cancel)
        with tempfile.TemporaryDirectory(dir=graph.store.folder) as name:
            return self._attempt(graph, request, Path(name), cancel)

    def save_values(self, graph: Graph, folder: Path) -> None:
        """Writes what repro.py needs to run this part, as far as the budget allows."""
        (folder / "expected.npz").unlink(missing_ok=True)
        with suppress(OutOfTime):
            if (inputs := self._reference.inputs_for(graph)) is not None:
                save_npz(folder / "inputs.npz", inputs)
                if self._tolerance and not (expected := self._reference.expected(graph, inputs)).error:
                    save_npz(folder / "expected.npz", _numeric(expected.outputs), json.dumps(self._tolerance))

    def _attempt(self, part: Graph, request: Request, scratch: Path, cancel: threading.Event | None) -> Outcome:
        reference = self._reference
        inputs = None if cancel and cancel.is_set() else reference.inputs_for(part)
        if inputs is None or (self._tolerance and reference.enters_overflowed(part, request.settings.fp16)):
            if not request.fresh:
                # A part that begins after the overflow is not the repro.
                return Outcome(Ending.NO_ANSWER if inputs is None else Ending.UNMATCHED, "setup", _OVERFLOWED_BEFORE, 0)
            # The confirmation of a failure that comes before any value is read.
            outcome = self._builder.build(request, cancel)
            return replace(outcome, ending=Ending.NO_ANSWER) if outcome.stage == "run" else outcome
        inputs_file, outputs_file = scratch / "inputs.npz", scratch / "outputs.npz"
        save_npz(inputs_file, inputs)
        asked = replace(request, inputs=inputs_file, outputs=outputs_file if self._tolerance else None)
        outcome = self._builder.build(asked, cancel)
        if outcome.stage != "run" or reference.error or (outcome.passed and not self._tolerance):
            return outcome
        # A cut can make values invalid, such as indices into a smaller tensor; that fault is not TensorRT's.
        if (cancel and cancel.is_set()) or (expected := reference.expected(part, inputs)).error:
            return replace(outcome, ending=Ending.NO_ANSWER)
        if not outcome.passed:
            return outcome
        found = mismatches(load_npz(outputs_file), _numeric(expected.outputs), **self._tolerance)
        if not found:
            return outcome
        log = outcome.log + "trtbisect: stage accuracy\n" + "".join(f"[E] {line}\n" for line in found)
        return replace(outcome, ending=Ending.FAILED, stage="accuracy", log=log)


def _require_comparable(model: Candidate) -> None:
    """Raises InputError for settings under which an engine's outputs cannot be read as the model's."""
    settings = model.settings
    quantized = any(node.op_type == "DequantizeLinear" for node in all_nodes(model.graph.nodes))
    if settings.int8 and not (settings.calibration or quantized):
        raise InputError("--accuracy needs real int8 ranges, and the model has no Q/DQ; add --calib, or remove --int8")
    for spec in (*settings.input_formats, *settings.output_formats):
        if spec.rpartition(":")[2] != "chw" or spec.startswith("int8:"):
            raise InputError(f"--accuracy cannot compare tensors in the I/O format {spec}; remove it, or use --run")


def _numeric(outputs: Mapping[str, object]) -> Tensors:
    """Without sequences, maps and strings, which no engine has."""
    return {name: v for name, v in outputs.items() if isinstance(v, np.ndarray) and v.dtype.kind in "biuf"}
