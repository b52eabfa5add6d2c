"""The process behind `runtime.Runtime`. Run by path, so that it loads onnxruntime and nothing of trtbisect."""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime


def load(model: str, anyhow: bool) -> Callable[[dict[str, Any]], dict[str, Any]] | Exception:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_reuse = False  # It trusts the declared shapes, which exporters get wrong.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        try:
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
        except Exception:  # Its errors share no base class.
            if not anyhow:
                raise
            import onnx.reference

            session = onnx.reference.ReferenceEvaluator(onnx.load(model))
            names = session.output_names
    except Exception as error:
        return error
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def main() -> None:
    loaded: dict[str, Any] = {}
    for line in sys.stdin:
        model, values, keys = json.loads(line)
        inputs, wants_outputs, anyhow = pickle.loads(Path(values).read_bytes())
        loaded = {key: loaded.get(key) or load(model, anyhow) for key in keys}
        reply: tuple[dict[str, Any], str | None]
        try:
            if isinstance(run := loaded[keys[-1]], Exception):
                raise run
            results = run(inputs)
            reply = (results if wants_outputs else {}, None)
        except Exception as error:
            reply = ({}, str(error).replace(model, "the model") or type(error).__name__)
        Path(values).write_bytes(pickle.dumps(reply))
        print(sys.argv[1], flush=True)


if __name__ == "__main__":
    main()
