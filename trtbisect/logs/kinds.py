"""What TensorRT's messages mean. Phrases are in lower case and match anywhere in a message."""

from __future__ import annotations

import re
from typing import TypeVar

from trtbisect.logs.known_errors import recognize
from trtbisect.logs.model import Kind, Stage

Meaning = TypeVar("Meaning")
NO_IMPLEMENTATION = "could not find any implementation for node"

UNREACHABLE = (
    *("connection refused", "connection timed out", "connection reset", "connection closed by", "lost connection"),
    *("no route to host", "network is unreachable", "could not resolve host", "permission denied (publickey"),
)
"""How a command says that it never got to the machine that builds."""

_POISONS = {
    "illegal memory access": 700,
    "illegal_address": 700,
    "illegaladdress": 700,
    "launch timed out": 702,
    "device-side assert": 710,
    "illegal instruction was": 715,
    "misaligned address": 716,
    "misaligned_address": 716,
    "unspecified launch failure": 719,
    "launch_failed": 719,
    "uncorrectable ecc": 214,
}
_POISONS |= {f"cuda {lead}{code}": code for code in _POISONS.values() for lead in ("error ", "error: ", "failure ")}

# The first kind with a matching phrase wins.
_KINDS: tuple[tuple[Kind, tuple[str, ...]], ...] = (
    ("mismatch", ("accuracy mismatch:", "difference exceeds tolerance", "mismatched outputs")),
    (
        "environment",
        (
            "could not load library",
            "unable to load library",
            "failed to load library",
            "could not load plugin library",
            "unable to find 'lib",
            "install tensorrt libraries",
            "failed to create tensorrtexecutionprovider",
            "dll load failed",
            "[winerror 126]",
            "[winerror 127]",
            "could not find module",
            "loadlibrary failed",
            ".dll. is it on your path",
            "unable to open library",
            "could not locate zlib",
            "cannot open shared object",
            "undefined symbol",
            "no module named 'tensorrt",
            "cuda initialization failure",
            "driver version is insufficient",
            "forward compatibility was attempted",
            "unsupported display driver",
            "no cuda-capable device",
            "found no nvidia driver",
            "no cuda gpus are available",
            "communicate with the nvidia driver",
            "failed to initialize nvml",
            "busy or unavailable",
            "no kernel image is available",
            "unsupported toolchain",
            "but running against",
            "unsupported sm",
            "is not supported by this tensorrt release",
            "does not have arch kind",
            "incompatible device",
            "version tag does not match",
            "not compatible with this version of tensorrt",
            "serialized engine version",
            "size specified in header",
            "_status_not_initialized",
            "cublasstatus ==",
            "nvrtc_error_builtin_operation_failure",
            # Myelin was told that the GPU has no memory at all: the driver did not answer the query.
            "called with invalid memory size (0)",
            "no space left on device",
            "could not initialize cudnn",
            "error while loading shared libraries",
            *UNREACHABLE,
        ),
    ),
    ("host-memory", ("bad_alloc", "bad allocation", "cannot allocate memory", "out of host memory")),
    (
        "workspace",
        (
            *("insufficient workspace", "exceeded mem budget", "workspace is too small", "workspace size is too small"),
            "within workspace limit",
        ),
    ),
    (
        "gpu-memory",
        (
            "out of memory",
            "out_of_memory",
            "outofmemory",
            "amount of gpu memory",
            "device memory is insufficient",
            "cuda error 2 ",
            "_status_alloc_failed",
            "due to oom error",
        ),
    ),
    ("workspace", ("ficient memory on requested size",)),
    (
        "limit",
        (
            "exceeds the maximum",
            "volume exceeds",
            "exceeds 2^31",
            "exceeds the limit",
            "exceed the limit",
            "too many dimensions",
            "max_dims",
        ),
    ),
    ("no-kernel", (NO_IMPLEMENTATION, "kernel available", " supported formats")),
    (
        "cuda-fault",
        (
            *(": cuda runtime (", ": cuda driver (", ": cask (", ": cudnn (", ": cublas (", ": cutensor ("),
            *("cuda error ", "cudnn error ", "cask error ", "platform (cuda) error"),
        ),
    ),
    (
        "compiler",
        (
            "myelin",
            "check(",
            "check_eq(",
            "ssa validation",
            "nvrtc compilation",
            "could not infer output",
            "autotuner:",
        ),
    ),
    ("unsupported", ("must have type",)),
    (
        "shape",
        (
            "shape error",
            "shape constraints",
            "same shape",
            "cannot be negative",
            "shapes differ",
            ">= input rank",
            "out of bounds access",
            "reshape of empty tensor",
            "shape can not be computed",
            "dimension of input",
            "dimension failed to broadcast",
            "channel count",
            "dynamic or shape inputs",
            "reshaping failed",
            "wildcard",
            "conformable",
            "broadcast dimensions",
            "incompatible dimensions",
            "dimensions not compatible",
            "dimension mismatch",
            "same number of dimensions",
            "dimensions must",
            "must have identical dimensions",
            "optimization profile",
            "in profile",
            "need profile",
            "shape tensor",
        ),
    ),
    (
        "unsupported",
        (
            "not supported",
            "unsupported",
            "does not support",
            "only supports",
            "not implemented",
            "not handled",
            "not allowed",
            "no importer registered",
            "plugin not found",
            "plugin was not found",
            "not find plugin",
            "not found in plugin registry",
            "cannot be quantized",
            "only activation types allowed",
            "requires inputs with type",
            "but is not produced by",
            "but is not consumed by",
            "creator not found",
        ),
    ),
    ("assertion", ("assertion",)),
)
_ABOUT_A_TYPE = re.compile(r"(?i)\bk?(?:bool|u?int(?:4|8|16|32|64)|half|double|b?float(?:16)?|bf16|fp(?:4|8|16))\b")
_ABOUT_A_SHAPE = re.compile(r"(?i)(?<= )(?:dimensions?|shapes?|ranks?|volume)\b")

# These only say that an earlier step failed. The stage is the one that they prove, if any.
_FOLLOW_ONS: tuple[tuple[Stage, tuple[str, ...]], ...] = (
    (
        "parse",
        (
            "failed to parse onnx",
            "failed to parse the onnx",
            "failure while parsing onnx",
            "parsing model failed",
            "could not parse onnx",
            "could not parse the onnx",
            "--- begin node",
            "--- end node",
        ),
    ),
    (
        "build",
        (
            "engine != nullptr",
            "engineptr != nullptr",
            "engine could not be created",
            "invalid engine. please ensure",
            "failed to build",
            "could not build engine",
            "failed to create engine from network",
            "failed to create tensorrt engine",
            "build engine file failed",
            "network validation failed",
            "no myelin error exists",
            "access an empty engine",
            "build engine failed",
            "building tensorrt engine failed",
        ),
    ),
    ("setup", ("network and config setup failed",)),
    (
        "load",
        (
            "engine deserialization failed",
            "inference set up failed",
            "could not deserialize engine",
            "deserialize engine failed",
            "deserialize the cuda engine failed",
            "failed to deserialize cuda engine",
            "unable to create tensorrt",
            "'nonetype' object has no attribute 'create_execution_context'",
            "failed to load all models",
        ),
    ),
    ("run", ("error occurred during inference", "execution context enqueue failed")),
    (
        "unknown",
        (
            "building engine failed",
            "engine creation failed",
            "failed to create engine",
            "engine set up failed",
            "factory function returned nullptr",
            "'nonetype' object",
            "failed | runtime:",
            "engine is empty",
            "failed to create nvdsinfercontext",
            " failed. exit.",
        ),
    ),
)

_NOISE = (
    # DeepStream looks for a cached engine before it builds one.
    "deserialize engine failed because file path",
    "differs from one already",
    "sethardwarecompatibilitylevel() is unsupported",
)

_STAGES: tuple[tuple[Stage, tuple[str, ...]], ...] = (
    ("accuracy", ("accuracy mismatch:", "difference exceeds tolerance", "mismatched outputs")),
    ("setup", ("initialization failure", "importerror", "no module named", "createinferbuilder")),
    ("run", ("::enqueue", "::executev2", "::execute:", "::executeinternal")),
    (
        "parse",
        (
            "modelimporter.cpp",
            "in function import",
            "onnx2trt_utils.cpp",
            "weightscontext.cpp",
            "): unsupported_",
            "): invalid_",
            "itensor::getdimensions",
            "could not open file",
        ),
    ),
    ("build", ("ibuilder::build", "skipping tactic", "getbesttactic", NO_IMPLEMENTATION, "optimizer", "compilegraph")),
    ("load", ("deserializ", "createexecutioncontext", "::executioncontext::", "archivereader", "engine plan file")),
    ("load", ("failed to load '", "unavailable: ")),
    ("run", ("iexecutioncontext::", "enqueue", "executev2", "executioncontext.cpp", "runner.cpp")),
    ("build", ("builder", "myelin", "check(", "ssa validation", "internal error")),
)


def kind_of(message: str) -> Kind:
    if poisoning_code(message):
        return "cuda-fault"
    if known := recognize(message):
        return known.kind
    lowered = message.lower()
    # Myelin reports its budget, which is the workspace, through getErrorStr. An allocator names its own source file.
    if "::geterrorstr::" in lowered and "outofmemory (requested size" in lowered:
        return "workspace"
    if lowered.startswith("memoryerror"):
        return "host-memory"
    return _first_match(_KINDS, message) or "unknown"


def kind_by_subject(refusal: str) -> Kind:
    """For an error of TensorRT's in words that are not listed: what it is about."""
    if _ABOUT_A_TYPE.search(refusal) and ("type" in refusal or "precision" in refusal):
        return "unsupported"
    return "shape" if _ABOUT_A_SHAPE.search(refusal) else "unknown"


def follow_on_stage(message: str) -> Stage | None:
    """None unless the message only reports that an earlier step failed."""
    return _first_match(_FOLLOW_ONS, message)


def stage_of(message: str) -> Stage | None:
    known = recognize(message)
    return (known and known.stage) or _first_match(_STAGES, message)


def poisoning_code(message: str) -> int | None:
    """The code of a CUDA error that ruins the context, so that every later error is its echo."""
    lowered = message.lower()
    return next((code for phrase, code in _POISONS.items() if phrase in lowered), None)


def is_noise(message: str) -> bool:
    lowered = message.lower()
    if "cuda runtime (in catchcudaerror" in lowered:
        # After any other error TensorRT-RTX asks CUDA for its state, and complains if there is no GPU to ask.
        return kind_of(message) != "gpu-memory" and poisoning_code(message) is None
    return any(phrase in lowered for phrase in _NOISE)


def _first_match(table: tuple[tuple[Meaning, tuple[str, ...]], ...], message: str) -> Meaning | None:
    lowered = message.lower()
    for meaning, phrases in table:
        for phrase in phrases:
            if phrase in lowered:
                return meaning
    return None
