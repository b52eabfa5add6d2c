"""Builds an fp16 engine with Polygraphy and runs it, in the interpreter that has TensorRT.

    polygraphy_builder.py MODEL FOLDER INPUTS.npz... -- TRTEXEC_FLAG...

The outputs of each set go into FOLDER, under the set's own name. It shares no code with trtbisect.
"""

import sys
from pathlib import Path

import numpy as np
import tensorrt
from polygraphy.backend import trt


def main(model: str, folder: Path, sets: list[Path], flags: dict[str, str]) -> None:
    if unknown := flags.keys() - {
        "--fp16",
        "--noTF32",
        "--layerPrecisions",
        "--precisionConstraints",
        "--tacticSources",
    }:
        sys.exit(f"These flags are not applied: {', '.join(sorted(unknown))}")
    layers = [entry.rpartition(":")[0] for entry in flags.get("--layerPrecisions", "").split(",") if entry]
    network = trt.SetLayerPrecisions(trt.NetworkFromOnnxPath(model), dict.fromkeys(layers, tensorrt.float32))
    config = trt.CreateConfig(
        fp16="--fp16" in flags,
        tf32="--noTF32" not in flags,
        precision_constraints=flags.get("--precisionConstraints"),
        tactic_sources=[source for source in tensorrt.TacticSource.__members__.values() if source.name != "CUDNN"],
    )
    with trt.TrtRunner(trt.EngineFromNetwork(network, config)) as runner:
        for inputs in sets:
            np.savez(folder / inputs.name, **runner.infer(dict(np.load(inputs))))


if __name__ == "__main__":
    dashes = sys.argv.index("--")
    given = dict(flag.partition("=")[::2] for flag in sys.argv[dashes + 1 :])
    main(sys.argv[1], Path(sys.argv[2]), [Path(name) for name in sys.argv[3:dashes]], given)
