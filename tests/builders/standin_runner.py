"""Takes and writes the files of trtexec 8.5, but executes in onnxruntime. It computes Softsign as Tanh."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])


def entries(flag):
    pairs = (entry.rpartition(":") for entry in options.get(flag, "").split(",") if entry)
    return {name.strip("'"): value for name, _, value in pairs}


def value_of(tensor):
    sizes = entries("--shapes").get(tensor.name) or entries("--optShapes").get(tensor.name)
    shape = [int(size) for size in sizes.split("x")] if sizes else tensor.shape
    dtype = np.dtype({"tensor(float)": "float32"}.get(tensor.type, tensor.type[7:-1]))
    if tensor.name not in entries("--loadInputs"):
        return np.zeros(shape, dtype)
    return (
        np.fromfile(entries("--loadInputs")[tensor.name], "int32" if dtype == "int64" else dtype)
        .astype(dtype)
        .reshape(shape)
    )


if "--help" in options:
    print("[TensorRT v8503] --onnx --fp16 --buildOnly --minShapes --optShapes --maxShapes --shapes --iterations")
    sys.exit()
model = onnx.load(options.get("--onnx") or options["--loadEngine"], format="protobuf")
print("[I] Engine built in 0.1 sec.")
if "--saveEngine" in options:
    Path(options["--saveEngine"]).write_bytes(model.SerializeToString())
if "--buildOnly" not in options:
    for node in model.graph.node:
        node.op_type = "Tanh" if node.op_type == "Softsign" else node.op_type
    session = onnxruntime.InferenceSession(model.SerializeToString())
    print("[I] Starting inference")
    results = session.run(None, {tensor.name: value_of(tensor) for tensor in session.get_inputs()})
    print("[I] GPU Compute Time: min = 0.2 ms, max = 0.4 ms, mean = 0.3 ms, median = 0.25 ms, percentile(99%) = 0.4 ms")
    if "--exportOutput" in options:
        blocks = [
            f'{{ "name" : "{tensor.name}"\n  , "dimensions" : "{"x".join(map(str, values.shape))}"\n'
            f'  , "values" : [ {", ".join(f"{number:g}" for number in values.flat)} ]\n  }}\n'
            for tensor, values in zip(session.get_outputs(), results, strict=True)
        ]
        Path(options["--exportOutput"]).write_text(f"[\n  {', '.join(blocks)}]\n")
