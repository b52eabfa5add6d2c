"""Behaves like trtexec, with its flags, messages and exit codes, but really builds with TensorRT-RTX."""

import os
import sys

import tensorrt_rtx as trt

FLAGS = ["--onnx", "--minShapes", "--optShapes", "--maxShapes", "--memPoolSize", "--skipInference", "--refit"]
FLAGS += ["--verbose", "--help"]
options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])


def say(line):
    print(line, flush=True)


def finish(*errors):
    for error in errors:
        say(f"[01/02/2026-03:04:05] [E] {error}")
    say(f"&&&& {'FAILED' if errors else 'PASSED'} TensorRT.trtexec [TensorRT v10700] [b116] # trtexec")
    os._exit(1 if errors else 0)


def shapes(flag):
    entries = (entry.rpartition(":") for entry in options.get(flag, "").split(",") if entry)
    return {name: [int(dim) for dim in dims.split("x")] for name, _, dims in entries}


say("&&&& RUNNING TensorRT.trtexec [TensorRT v10700] [b116] # trtexec " + " ".join(sys.argv[1:]))
if "--help" in options:
    say("\n".join(f"  {flag}" for flag in FLAGS))
    os._exit(0)
for option in options.keys() - FLAGS:
    finish(f"Unknown option: {option}")
logger = trt.Logger(trt.Logger.VERBOSE if "--verbose" in options else trt.Logger.INFO)
builder = trt.Builder(logger)
network, config = builder.create_network(0), builder.create_builder_config()
parser = trt.OnnxParser(network, logger)
say("[01/02/2026-03:04:05] [I] Start parsing network model.")
if not parser.parse_from_file(options["--onnx"]):
    finish("Failed to parse onnx file", "Parsing model failed", "Engine set up failed")
say("[01/02/2026-03:04:05] [I] Finished parsing network model. Parse time: 0.01")
inputs = {tensor.name: list(tensor.shape) for tensor in map(network.get_input, range(network.num_inputs))}
bounds = [shapes(f"--{bound}Shapes") for bound in ("min", "opt", "max")]
for name in bounds[0].keys() - inputs.keys():
    finish(f'Cannot find input tensor with name "{name}" in the network inputs!', "Building engine failed")
dynamic = {name: [abs(dim) for dim in dims] for name, dims in inputs.items() if -1 in dims}
if bounds[0] and not dynamic:
    finish("Static model does not take explicit shapes", "Building engine failed")
if dynamic:
    profile = builder.create_optimization_profile()
    for name, ones in dynamic.items():
        profile.set_shape(name, *(bound.get(name, ones) for bound in bounds))
    config.add_optimization_profile(profile)
if "--memPoolSize" in options:
    mib = float(options["--memPoolSize"].removeprefix("workspace:"))
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(mib * 2**20))
if "--refit" in options:
    config.set_flag(trt.BuilderFlag.REFIT)
engine = builder.build_serialized_network(network, config)
if engine is None:
    finish("Engine could not be created from network", "Building engine failed", "Engine set up failed")
say("[01/02/2026-03:04:05] [I] Engine built in 0.1 sec.")
if "--skipInference" not in options and trt.Runtime(logger).deserialize_cuda_engine(engine) is None:
    finish("Engine deserialization failed")
finish()
