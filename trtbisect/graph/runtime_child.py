"""The process behind `runtime.Runtime`. Run by path, so that it loads onnxruntime and nothing of trtbisect."""

import os
import pickle
import queue
import sys
import threading
from typing import Any


def read_requests(requests: "queue.Queue[Any]") -> None:
    """Ends the process as soon as the driver is gone, even in the middle of a run."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=read_requests, args=(requests,), daemon=True).start()
    while True:
        model, inputs, wants_outputs = requests.get()
        reply: tuple[dict[str, Any], str | None]
        try:
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            values = session.run(names, inputs)
            reply = (dict(zip(names, values, strict=True)) if wants_outputs else {}, None)
        except Exception as error:  # Its errors share no base class.
            reply = ({}, str(error))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
