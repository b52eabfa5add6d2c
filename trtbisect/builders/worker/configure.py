"""Applies settings as trtexec does. Features are looked up by name, since their numbers move between releases."""

from __future__ import annotations

import struct
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

POOLS = {
    "workspace": "WORKSPACE",
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
    "tacticSharedMem": "TACTIC_SHARED_MEMORY",
}
PREVIEWS = {
    "ALIASED_PLUGIN_IO_10_03": "aliasedPluginIO1003",
    "RUNTIME_ACTIVATION_RESIZE_10_10": "runtimeActivationResize",
    "MULTIDEVICE_RUNTIME_10_16": "multiDeviceRuntime",
}
COMPATIBILITY_LEVELS = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}
DATA_TYPES = {"fp32": "FLOAT", "fp16": "HALF"}


class SettingError(Exception):
    """The settings do not fit this network or this release."""


def members(trt: Any, enum: str) -> dict[str, Any]:
    return dict(getattr(trt, enum).__members__) if hasattr(trt, enum) else {}


def member(trt: Any, enum: str, name: str) -> Any:
    try:
        return members(trt, enum)[name]
    except KeyError:
        raise SettingError(f"{trt.__name__} {trt.__version__} has no {enum}.{name}") from None


def release_of(trt: Any) -> tuple[int, ...]:
    return tuple(map(int, trt.__version__.split(".")[:2]))


def always_strongly_typed(trt: Any) -> bool:
    # TensorRT-RTX 1.4 still has the FP16 flag, but refuses to build with it.
    return trt.__name__ == "tensorrt_rtx" or "FP16" not in members(trt, "BuilderFlag")


def is_strongly_typed(trt: Any, settings: dict[str, Any]) -> bool:
    return always_strongly_typed(trt) or bool(settings.get("strongly_typed"))


def preview_features(trt: Any) -> dict[str, Any]:
    """This release's preview features by their trtexec names."""
    return {
        PREVIEWS.get(name, name[0].lower() + name.title().replace("_", "")[1:]): feature
        for name, feature in members(trt, "PreviewFeature").items()
    }


def builder_flags(trt: Any, settings: dict[str, Any]) -> list[str]:
    best, dla, fallback = settings.get("best"), "dla_core" in settings, settings.get("gpu_fallback")
    int8 = settings.get("BuilderFlag.INT8") or best
    constraints = settings.get("precision_constraints")
    weakly_typed = not is_strongly_typed(trt, settings)
    wanted = {
        "FP16": best or (dla and weakly_typed and not int8),
        "INT8": int8,
        "SPARSE_WEIGHTS": settings.get("sparsity") == "enable",
        "OBEY_PRECISION_CONSTRAINTS": constraints == "obey",
        "PREFER_PRECISION_CONSTRAINTS": constraints == "prefer" or (dla and weakly_typed and constraints != "obey"),
        "GPU_FALLBACK": dla and fallback,
        "DIRECT_IO": dla and not fallback,
    }
    return [name for name, on in {**wanted, **attributes_of("BuilderFlag", settings)}.items() if on]


def attributes_of(owner: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(owner + ".")}


def configure_builder(trt: Any, config: Any, settings: dict[str, Any]) -> None:
    for name in builder_flags(trt, settings):
        config.set_flag(member(trt, "BuilderFlag", name))
    if trt.__name__ == "tensorrt":
        config.avg_timing_iterations = 8
    if settings.get("no_tf32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    limit_memory(trt, config, dict(settings.get("pools", ())))
    for name, on in settings.get("tactic_sources", ()):
        bit, sources = 1 << int(member(trt, "TacticSource", name)), config.get_tactic_sources()
        config.set_tactic_sources(sources | bit if on else sources & ~bit)
    for name, on in settings.get("previews", ()):
        config.set_preview_feature(preview_features(trt)[name], on)
    for name, value in attributes_of("IBuilderConfig", settings).items():
        setattr(config, name, value)
    if settings.get("hardware_compatibility") in COMPATIBILITY_LEVELS:
        level = COMPATIBILITY_LEVELS[settings["hardware_compatibility"]]
        config.hardware_compatibility_level = member(trt, "HardwareCompatibilityLevel", level)
    if "compute_capabilities" in settings:
        config.num_compute_capabilities = len(settings["compute_capabilities"])
        for index, capability in enumerate(settings["compute_capabilities"]):
            config.set_compute_capability(member(trt, "ComputeCapability", f"SM{capability}"), index)
    if "dla_core" in settings:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = settings["dla_core"]


def limit_memory(trt: Any, config: Any, mebibytes: dict[str, float]) -> None:
    if not hasattr(config, "set_memory_pool_limit"):
        config.max_workspace_size = int(mebibytes.get("workspace", 16) * 2**20)  # trtexec 8.2's default.
        return
    for pool, size in mebibytes.items():
        limit = int(size * 2**20)
        if pool == "dlaSRAM":  # Must be a power of two.
            limit = 1 << max(limit.bit_length() - 1, 0)
        config.set_memory_pool_limit(member(trt, "MemoryPoolType", POOLS[pool]), limit)


def named(table: dict[str, Any], name: str) -> Any:
    """The entry for a name: its own, else the first whose one * matches it."""
    if name in table:
        return table[name]
    for pattern, entry in table.items():
        start, star, end = pattern.partition("*")
        if star and name.startswith(start) and name[len(start) :].endswith(end):
            return entry
    return None


def network_inputs(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def network_outputs(network: Any) -> list[Any]:
    return [network.get_output(index) for index in range(network.num_outputs)]


def network_layers(network: Any) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each layer with the inputs and outputs that it has."""
    for layer in map(network.get_layer, range(network.num_layers)):
        inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        outputs = [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]
        yield layer, inputs, outputs


def is_dynamic(tensor: Any) -> bool:
    try:
        return bool(tensor.is_shape_tensor) or -1 in tuple(tensor.shape)
    except ValueError:  # The rank of -1 that follows an error, which the build will report.
        return False


def add_profile(builder: Any, network: Any, config: Any, settings: dict[str, Any]) -> None:
    """What is dynamic and not listed is 1. For a shape tensor the numbers are its values."""
    listed = {shape["name"]: [shape["min"], shape["opt"], shape["max"]] for shape in settings.get("shapes", ())}
    dynamic = list(filter(is_dynamic, network_inputs(network)))
    # An output whose size depends on the data needs a profile too, if only an empty one.
    if not dynamic and not any(map(is_dynamic, network_outputs(network))):
        return
    profile = builder.create_optimization_profile()
    for tensor in dynamic:
        dims = [1 if dim < 0 else dim for dim in tensor.shape]
        bounds = named(listed, tensor.name)
        if tensor.is_shape_tensor:
            ones = [1] * (dims[0] if dims else 1)
            profile.set_shape_input(tensor.name, *[list(bound) or ones for bound in bounds or [ones] * 3])
        else:
            profile.set_shape(tensor.name, *[list(bound) for bound in bounds or [dims] * 3])
    if config.add_optimization_profile(profile) < 0:
        raise SettingError("The shapes do not make a valid optimization profile")


def data_type(trt: Any, name: str) -> Any:
    return member(trt, "DataType", DATA_TYPES.get(name, name.upper()))


def set_io_formats(trt: Any, network: Any, settings: dict[str, Any]) -> None:
    weakly_typed = not is_strongly_typed(trt, settings)
    for side, tensors in (("input", network_inputs(network)), ("output", network_outputs(network))):
        specs = list(settings.get(f"{side}_formats", ()))
        if len(specs) not in (0, 1, len(tensors)):
            raise SettingError(f"--{side}IOFormats has {len(specs)} entries for {len(tensors)} {side}s")
        for index, tensor in enumerate(tensors):
            if specs:
                dtype, _, layouts = specs[index % len(specs)].rpartition(":")
                if dtype and weakly_typed:
                    tensor.dtype = data_type(trt, dtype)
                names = {"LINEAR" if layout == "chw" else layout.upper() for layout in layouts.split("+")}
                tensor.allowed_formats = sum(1 << int(member(trt, "TensorFormat", name)) for name in names)
            elif weakly_typed:
                if side == "input" and tensor.dtype == trt.DataType.INT8 and release_of(trt) <= (10, 0):
                    tensor.dtype = trt.DataType.FLOAT
                tensor.allowed_formats = 1 << int(trt.TensorFormat.LINEAR)


def set_layer_precisions(trt: Any, network: Any, settings: dict[str, Any]) -> None:
    precisions = dict(settings.get("layer_precisions", ()))
    if not precisions or settings.get("precision_constraints", "none") == "none":
        return
    for layer, inputs, outputs in network_layers(network):
        precision = named(precisions, layer.name)
        # A wildcard leaves out the layers that compute shapes, indices and masks.
        counts = all(tensor.dtype.name in ("INT32", "INT64", "BOOL", "UINT8") for tensor in inputs[:1] + outputs[:1])
        if precision and (layer.name in precisions or not (counts or (inputs and inputs[0].is_shape_tensor))):
            layer.precision = data_type(trt, precision)


def set_int8_ranges(trt: Any, network: Any, config: Any, settings: dict[str, Any]) -> Any:
    """Returns the calibrator, if there is one, which must outlive the build."""
    if is_strongly_typed(trt, settings):
        return None
    int8 = "INT8" in builder_flags(trt, settings)
    formats = [*settings.get("input_formats", ()), *settings.get("output_formats", ())]
    if not (int8 or any(spec.startswith("int8:") for spec in formats)):
        return None
    layers = list(network_layers(network))
    if any(layer.type in (trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE) for layer, _, _ in layers):
        return None
    if "calibration" in settings:
        return use_calibration_cache(trt, network, config, settings["calibration"])
    # trtexec's placeholders: enough to choose kernels, though the engine's results mean nothing.
    ranged = set()
    for layer, inputs, outputs in layers:
        limits = [(tensor, 4.0 if layer.type == trt.LayerType.CONCATENATION else 2.0) for tensor in inputs]
        limits += [(tensor, 2.0 if layer.type == trt.LayerType.POOLING else 4.0) for tensor in outputs]
        for tensor, limit in limits:
            if tensor.name not in ranged:
                ranged.add(tensor.name)
                tensor.set_dynamic_range(-limit, limit)
    return None


def use_calibration_cache(trt: Any, network: Any, config: Any, path: str) -> Any:
    with open(path, "rb") as file:
        cache = file.read()

    class CacheOnly(trt.IInt8EntropyCalibrator2):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache

        def write_calibration_cache(self, cache: object) -> None:
            """The user's file is never changed."""

    # An int8 input or output needs its range before calibration starts. A line is "name: scale in hex".
    scales = dict(line.rpartition(": ")[::2] for line in cache.decode(errors="replace").splitlines())
    for tensor in network_inputs(network) + network_outputs(network):
        if tensor.dtype == trt.DataType.INT8 and tensor.name in scales:
            limit = 127 * struct.unpack("!f", bytes.fromhex(scales[tensor.name].zfill(8)))[0]
            tensor.set_dynamic_range(-limit, limit)
    calibrator = config.int8_calibrator = CacheOnly()
    return calibrator
