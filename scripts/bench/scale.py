"""The driver's own time and memory on large models."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from models.haystack import Host
from models.parts import model, value

_DRIVER = """
import json, pathlib, re, sys, time, trtbisect
result = trtbisect.reduce(sys.argv[1], output=sys.argv[2], python=sys.argv[3], workarounds=False)
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
nodes, seconds = result.report["repro"]["nodes"], result.report["stats"]["seconds"]
print(json.dumps([nodes, seconds, time.process_time(), int(peak) / 1024]))
"""


class DriverCost(NamedTuple):
    nodes: int
    seconds: float
    cpu_seconds: float
    peak_mib: float


def driver_cost(model: Path, output: Path, python: str) -> DriverCost:
    """Builders are other processes, so they count only in `seconds`."""
    command = [sys.executable, "-c", _DRIVER, str(model), str(output), python]
    return DriverCost(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def write_heavy_model(path: Path, kernel: str, gibibytes: int) -> None:
    """A chain of MatMuls, each with 64 MiB of external weights, with the kernel in its middle."""
    width, layers, host, x = 4096, 16 * gibibytes, Host(), "x"
    host.inputs.append(value(x, "FLOAT", [1, width]))
    weights, external = host.random.normal(0, 0.01, (width, width)).astype(np.float32), []
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(layers):
            host.scope = f"/layers.{layer}"
            if layer == layers // 2:
                x = host.plant(kernel, x)
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=weights.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, entry in (("location", Path(file.name).name), ("offset", file.tell()), ("length", weights.nbytes)):
                tensor.external_data.add(key=key, value=str(entry))
            file.write((weights + layer / 1e4).tobytes())
            external.append(tensor)
            x = host.op("Relu", host.op("MatMul", x, tensor.name))
    path.write_bytes(
        model(
            host.nodes, host.inputs, [value(x, "FLOAT", [1, width])], [*host.constants, *external]
        ).SerializeToString()
    )
