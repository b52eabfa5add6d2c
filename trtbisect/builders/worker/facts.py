"""What this TensorRT can do, and what it runs on."""

from __future__ import annotations

import ctypes
import os
import re
import sys

from .build import Session, compute_capability, cuda_driver
from .configure import COMPATIBILITY_LEVELS, POOLS, always_strongly_typed, members, preview_features
from .system import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NVIDIA_LIBRARIES = (
    "nvinfer",
    "nvonnx",
    "nvparsers",
    "tensorrt",
    "myelin",
    "nvrtc",
    "nvdla",
    "cuda",
    "nvcuda",
    "cudnn",
    "cublas",
    "cudla",
)
LIBRARY_FILE = re.compile(r"lib(.+?)\.so(?:\..*)?|(.+?)(?:64)?(?:_\d+)*\.dll", re.IGNORECASE)
SETTING_OWNERS = (
    *("BuilderFlag", "IBuilderConfig", "IPluginRegistry", "NetworkDefinitionCreationFlag"),
    *("OnnxParserFlag", "EngineCapability", "INetworkDefinition", "IAttention"),
)


def gpus() -> list[dict[str, Any]]:
    cuda = cuda_driver()
    count = ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        device, memory = ctypes.c_int(), ctypes.c_size_t()
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        found.append(
            {
                "name": name.value.decode(errors="replace"),
                "compute_capability": compute_capability(device.value),
                "memory_mib": memory.value >> 20,
            }
        )
    return found


def describe(session: Session) -> dict[str, Any]:
    trt, config = session.trt, session.builder.create_builder_config()
    libraries = [path for path in SYSTEM.loaded_files() if library_name(path).startswith(NVIDIA_LIBRARIES)]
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
        "driver_cuda": driver_cuda(),
        "needed_cuda": needed_cuda(trt, libraries),
        "cudnn": cudnn_version(libraries),
        "library_version": library_version(loaded(libraries, "nvinfer")),
        "tactic_sources": {name: bool(sources >> int(bit) & 1) for name, bit in members(trt, "TacticSource").items()},
        "previews": {name: config.get_preview_feature(feature) for name, feature in preview_features(trt).items()},
        "pools": [pool for pool, name in POOLS.items() if name in pools],
        "compute_capabilities": [int(name[2:]) for name in members(trt, "ComputeCapability") if name[2:].isdigit()],
        "compatibility_levels": [level for level, name in COMPATIBILITY_LEVELS.items() if name in levels],
        "dla_cores": session.builder.num_DLA_cores,
        "names": [f"{owner}.{name}" for owner in SETTING_OWNERS for name in dir(getattr(trt, owner, None))],
    }


def library_name(path: str) -> str:
    """Such as "cudnn", for libcudnn.so.9 and for cudnn64_9.dll. Empty for any other sort of file."""
    found = LIBRARY_FILE.fullmatch(os.path.basename(path))
    return (found[1] or found[2]).lower() if found else ""


def loaded(libraries: list[str], name: str) -> Any:
    paths = [path for path in libraries if library_name(path) == name and os.path.exists(path)]
    return ctypes.CDLL(paths[0]) if paths else None


def driver_cuda() -> list[int] | None:
    cuda, version = cuda_driver(), ctypes.c_int()
    return None if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(version)) else cuda_version(version.value)


def needed_cuda(trt: Any, libraries: list[str]) -> list[int] | None:
    """The CUDA runtime is linked in. On 8.x cuBLAS knows its version; later, the wheel's name has the major."""
    cublas = loaded(libraries, "cublas")
    if hasattr(cublas, "cublasGetCudartVersion"):
        return cuda_version(cublas.cublasGetCudartVersion())
    majors = set(installed_beside(trt.__file__, trt.__name__ + r"_cu(\d+)_libs-.*"))
    return [int(majors.pop())] if len(majors) == 1 else None


def cuda_version(number: int) -> list[int]:
    return [number // 1000, number % 1000 // 10]


def cudnn_version(libraries: list[str]) -> str | None:
    """From file names: where cuDNN is half installed, cudnnGetVersion aborts the process."""
    for path in libraries:
        if library_name(path) == "cudnn" and (in_name := re.search(r"(?:\.so\.|64_)(\d+(?:\.\d+)*)[^/\\]*$", path)):
            wheels = installed_beside(path, r"nvidia_cudnn_cu\d+-(.+)\.dist-info")
            return wheels[0] if wheels else in_name[1]
    return None


def installed_beside(path: str, pattern: str) -> list[str]:
    """The pattern's group in each matching entry of the site-packages folder that holds the path."""
    start, folder, _ = path.rpartition("-packages" + os.sep)
    names = os.listdir(start + folder) if folder else []
    return [match[1] for match in map(re.compile(pattern).fullmatch, names) if match]


def library_version(nvinfer: Any) -> str | None:
    return dotted_version(nvinfer.getInferLibVersion()) if hasattr(nvinfer, "getInferLibVersion") else None


def dotted_version(number: int) -> str:
    major_unit = 1000 if number < 10000 else 10000
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL(SYSTEM.nvml_library)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(96)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode(errors="replace") or None
