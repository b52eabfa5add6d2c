"""The process behind `runtime.Runtime`. Run by path, so that it loads onnxruntime and nothing of trtbisect."""

import json
import pickle
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for line in sys.stdin:
        model, values = json.loads(line)
        inputs, wants_outputs = pickle.loads(Path(values).read_bytes())
        reply: tuple[dict[str, Any], str | None]
        try:
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            results = session.run(names, inputs)
            reply = (dict(zip(names, results, strict=True)) if wants_outputs else {}, None)
        except Exception as error:  # Its errors share no base class.
            reply = ({}, str(error).replace(model, "the model"))
        Path(values).write_bytes(pickle.dumps(reply))
        print(sys.argv[1], flush=True)


if __name__ == "__main__":
    main()
