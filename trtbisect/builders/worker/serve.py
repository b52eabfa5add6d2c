"""Answers requests: a JSON line on stdin, then the build's own output and `TOKEN:` with a JSON line on stdout.

Arguments: the token, the GPU's index or "any", and "describe" if the first replies should say what the toolchain is.
"""

from __future__ import annotations

import json
import os
import sys

from . import facts
from .build import Session, SetupError, import_tensorrt, say, select_device
from .layer_session import LayerSession
from .layer_source import ONNX_TYPES
from .network import network_inputs, network_layers
from .system import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WITHOUT_A_PRECISION = ("CONDITION", "DEQUANTIZE", "ITERATOR", "LOOP", "QUANTIZE", "RECURRENCE", "SHAPE", "TRIP")


def main() -> None:
    token, device, *describe = sys.argv[1:]

    def reply(**message: object) -> None:
        SYSTEM.flush_output()
        say(token + ":" + json.dumps({**message, "resident_mib": SYSTEM.resident_mib()}))

    SYSTEM.keep_output_in_order()
    SYSTEM.report_crashes(allow_core_dump=False)
    # A plugin that reads stdin must not eat a request.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if device != "any":
        select_device(int(device))
    if describe:
        reply(gpus=facts.gpus())  # Early, so that the other workers need not wait for this one's builder.
    try:
        trt, passed_over = import_tensorrt()
        session = LayerSession(trt)
        reply(facts={**facts.describe(session), "passed_over": passed_over} if describe else None)
        for line in requests:
            reply(**answer(session, json.loads(line)))
    except SetupError as error:
        reply(fault=str(error))
    os._exit(0)  # TensorRT's destructors are slow and can crash.


def answer(session: LayerSession, request: dict[str, Any]) -> dict[str, Any]:
    session.stage, session.timing_cache = "setup", request.get("timing_cache")
    session.set_verbose(request["verbose"])
    session.load_plugins(request["settings"])
    try:
        result = parse(session, request) if request["goal"] in ("parse", "tensors") else build(session, request)
    except SetupError:
        raise
    except Exception as error:
        say(f"[E] {type(error).__name__}: {error}")
        result = {"passed": False}
    return {**result, "stage": session.stage}


def parse(session: LayerSession, request: dict[str, Any]) -> dict[str, Any]:
    network, _parser, parsed = session.parse(request["model"], request["settings"])
    if request["goal"] != "tensors":
        return {"passed": parsed}
    return {"passed": parsed, "tensors": tensor_types(network), "values": session.known_values(network)}


def build(session: Session, request: dict[str, Any]) -> dict[str, Any]:
    if request["goal"] == "run":
        from .execute import require_gpu  # Slow to import, and most workers only build.

        require_gpu()
    plan = session.build(request["model"], request["settings"])
    if plan is None:
        return {"passed": False}
    try:
        if request.get("engine"):
            with open(request["engine"], "wb") as file:
                file.write(plan)
        result = run(session, plan, request) if request["goal"] == "run" else {"passed": True}
    except OSError as error:
        raise SetupError(f"The engine or its outputs cannot be written: {error.strerror}. Free some space.") from None
    return {**result, "engine_bytes": plan.nbytes}


def run(session: Session, plan: Any, request: dict[str, Any]) -> dict[str, Any]:
    from .arrays import read_tensors, write_tensors
    from .execute import run_engine

    times: list[float] = []
    follows = request.get("follows") or [None]
    earlier: dict[Any, dict[str, Any]] = {}
    for number, (source, target) in enumerate(request.get("runs") or [(None, None)]):
        on_time = times.append if request.get("timed") and not number else None
        inputs = read_tensors(source) if source else {}
        before, caches = follows[number] or (None, {})
        for past, present in caches.items():
            fed = earlier[before][present] if earlier[before][present].data else earlier[before][past]
            if (fed.dtype, tuple(fed.shape)) == (inputs[past].dtype, tuple(inputs[past].shape)):
                inputs[past] = fed
        outputs = run_engine(session, plan, request["settings"], inputs, on_time)
        if outputs is None:
            return {"passed": False}
        if any(it and it[0] == number for it in follows):
            earlier[number] = {**inputs, **outputs}
        if target:
            write_tensors(target, outputs)
    return {"passed": True, "milliseconds": times[0] if times else None}


def tensor_types(network: Any) -> dict[str, tuple[int, list[int], str | None, list[str]]]:
    """In the order of the layers. Each has the fields of a ParsedTensor."""
    made: list[tuple[Any, str | None, list[str]]] = [(tensor, None, []) for tensor in network_inputs(network)]
    for layer, inputs, outputs in network_layers(network):
        has_floats = any(tensor.dtype.name == "FLOAT" for tensor in inputs[:1] + outputs[:1])
        name = layer.name if has_floats and not layer.type.name.startswith(WITHOUT_A_PRECISION) else None
        made += [(tensor, name, [read.name for read in inputs]) for tensor in outputs]
    types = {}
    for tensor, name, reads in made:
        try:
            shape = tensor.shape
            types[tensor.name] = ONNX_TYPES[tensor.dtype.name], [shape[axis] for axis in range(len(shape))], name, reads
        except (KeyError, ValueError, RuntimeError):  # A type that ONNX lacks, or no shape after an error.
            continue
    return types
