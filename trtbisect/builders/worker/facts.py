"""What this TensorRT can do, and what it runs on."""

from __future__ import annotations

import ctypes
import os
import sys

from .build import Session, cuda_driver, mapped_files
from .configure import COMPATIBILITY_LEVELS, POOLS, always_strongly_typed, members, preview_features

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NVIDIA_LIBRARIES = (
    *("libnvinfer", "libnvonnx", "libtensorrt", "libmyelin", "libnvrtc", "libnvdla"),
    *("libcuda", "libcudnn", "libcublas", "libcudla"),
)
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def gpus() -> list[dict[str, Any]]:
    cuda = cuda_driver()
    count = ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        found.append(
            {
                "name": name.value.decode(errors="replace"),
                "compute_capability": major.value * 10 + minor.value,
                "memory_mib": memory.value >> 20,
            }
        )
    return found


def describe(session: Session) -> dict[str, Any]:
    trt, config = session.trt, session.builder.create_builder_config()
    libraries = [path for path in mapped_files() if os.path.basename(path).startswith(NVIDIA_LIBRARIES)]
    sources = config.get_tactic_sources()
    pools = members(trt, "MemoryPoolType") or ["WORKSPACE"]
    levels = members(trt, "HardwareCompatibilityLevel")
    return {
        "product": "TensorRT-RTX" if trt.__name__ == "tensorrt_rtx" else "TensorRT",
        "version": trt.__version__,
        "python": sys.version.split()[0],
        "strongly_typed": always_strongly_typed(trt),
        "libraries": libraries,
        "driver": driver_version(),
        "driver_cuda": cuda_version(cuda_driver(), "cuDriverGetVersion"),
        "runtime_cuda": cuda_version(loaded(libraries, "libcudart.so"), "cudaRuntimeGetVersion"),
        "packaged_cuda": packaged_cuda(trt),
        "cudnn": cudnn_version(loaded(libraries, "libcudnn.so")),
        "library_version": library_version(loaded(libraries, "libnvinfer.so")),
        "tactic_sources": {name: bool(sources >> int(bit) & 1) for name, bit in members(trt, "TacticSource").items()},
        "previews": {name: config.get_preview_feature(feature) for name, feature in preview_features(trt).items()},
        "pools": [pool for pool, name in POOLS.items() if name in pools],
        "compute_capabilities": [int(name[2:]) for name in members(trt, "ComputeCapability") if name[2:].isdigit()],
        "compatibility_levels": [level for level, name in COMPATIBILITY_LEVELS.items() if name in levels],
        "dla_cores": session.builder.num_DLA_cores,
        "bf16": "BF16" in members(trt, "BuilderFlag"),
        "strong_typing": "STRONGLY_TYPED" in members(trt, "NetworkDefinitionCreationFlag"),
        "optimization_level": hasattr(config, "builder_optimization_level"),
        "dynamic_plugins": hasattr(session.builder, "get_plugin_registry"),
    }


def loaded(libraries: list[str], prefix: str) -> Any:
    paths = [path for path in libraries if os.path.basename(path).startswith(prefix) and os.path.exists(path)]
    return ctypes.CDLL(paths[0]) if paths else None


def cuda_version(library: Any, function: str) -> list[int] | None:
    version = ctypes.c_int()
    if library is None or getattr(library, function)(ctypes.byref(version)) or not version.value:
        return None
    return [version.value // 1000, version.value % 1000 // 10]


def packaged_cuda(trt: Any) -> int | None:
    """Since 10 the CUDA runtime is linked in, and only the wheel's name tells its major version."""
    prefix = trt.__name__ + "_cu"
    try:
        names = os.listdir(os.path.dirname(os.path.dirname(trt.__file__)))
    except OSError:
        return None
    majors = {name[len(prefix) :][:2] for name in names if name.startswith(prefix) and "_libs-" in name}
    return int(min(majors)) if len(majors) == 1 and min(majors).isdigit() else None


def cudnn_version(cudnn: Any) -> str | None:
    return None if cudnn is None else dotted(cudnn.cudnnGetVersion(), 1000 if cudnn.cudnnGetVersion() < 9000 else 10000)


def library_version(nvinfer: Any) -> str | None:
    if not hasattr(nvinfer, "getInferLibVersion"):
        return None
    number = nvinfer.getInferLibVersion()
    return dotted(number, 1000 if number < 10000 else 10000)


def dotted(number: int, major_unit: int) -> str:
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(96)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode(errors="replace") or None
