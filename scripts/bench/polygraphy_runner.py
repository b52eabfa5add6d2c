"""Runs saved engines with Polygraphy, in the interpreter that has TensorRT: polygraphy_runner.py FOLDER...

Each folder has model.engine and inputs.npz, and gets outputs.npz. It shares no code with trtbisect.
"""

import sys
from pathlib import Path

import numpy as np
import tensorrt
from polygraphy.backend.trt import EngineFromBytes, TrtRunner


def run(folder: Path) -> None:
    with TrtRunner(EngineFromBytes((folder / "model.engine").read_bytes())) as runner:
        given, types = np.load(folder / "inputs.npz"), runner.get_input_metadata(use_numpy_dtypes=True)
        np.savez(
            folder / "outputs.npz", **runner.infer({name: given[name].astype(types[name].dtype) for name in types})
        )


if __name__ == "__main__":
    tensorrt.init_libnvinfer_plugins(tensorrt.Logger(), "")
    for argument in sys.argv[1:]:
        try:
            run(Path(argument))
        except Exception as error:  # The other engines go on.
            print(argument, error)
