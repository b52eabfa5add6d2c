"""The quickest fair check for `polygraphy debug reduce`: one build, with nothing imported but TensorRT.

usage: lean_check.py MODEL [FLAG ...], with the flags of models/cases.py.
An input that no shape flag names, as at a cut, gets the range 1, 4, 16 in its dynamic dimensions.
"""

import importlib
import importlib.util
import signal
import sys
from typing import Any


def shape_of(tensor: Any, listed: str, default: int) -> "list[int]":
    given = dict(entry.rpartition(":")[::2] for entry in listed.split(","))
    if tensor.name in given:
        return [int(size) for size in given[tensor.name].split("x")]
    return [default if dim < 0 else dim for dim in tensor.shape]


def builds(path: str, flags: "dict[str, str]") -> bool:
    trt = importlib.import_module("tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx")
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    explicit_batch = trt.NetworkDefinitionCreationFlag.__members__.get("EXPLICIT_BATCH")
    network = builder.create_network(0 if explicit_batch is None else 1 << int(explicit_batch))
    parser = trt.OnnxParser(network, logger)
    signal.alarm(int(flags.get("--timeout", 0)))
    if not parser.parse_from_file(path):
        return False
    config = builder.create_builder_config()
    for flag, name in (("--fp16", "FP16"), ("--refit", "REFIT")):
        if flag in flags:
            config.set_flag(trt.BuilderFlag.__members__[name])
    if "--memPoolSize" in flags:
        config.set_memory_pool_limit(
            trt.MemoryPoolType.WORKSPACE, int(float(flags["--memPoolSize"].split(":")[1]) * 2**20)
        )
    if "--computeCapabilities" in flags:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.__members__["SM" + flags["--computeCapabilities"]], 0)
    if flags.get("--tacticSources") == "-CUDNN":
        config.set_tactic_sources(config.get_tactic_sources() & ~(1 << int(trt.TacticSource.CUDNN)))
    dynamic = [tensor for tensor in map(network.get_input, range(network.num_inputs)) if -1 in tensor.shape]
    if dynamic:
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            bounds = (("--minShapes", 1), ("--optShapes", 4), ("--maxShapes", 16))
            listed = [(flags.get(flag, flags.get("--shapes", "")), default) for flag, default in bounds]
            profile.set_shape(tensor.name, *(shape_of(tensor, *each) for each in listed))
        config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None


if __name__ == "__main__":
    sys.exit(not builds(sys.argv[1], dict(flag.partition("=")[::2] for flag in sys.argv[2:])))
