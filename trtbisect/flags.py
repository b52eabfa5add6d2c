"""Reads trtexec's flags into settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trtbisect import flag_values as values
from trtbisect.errors import InputError
from trtbisect.settings import Settings


class BuildFlag(NamedTuple):
    value: str | None
    """What its value looks like; None for a switch."""
    help: str


BUILD_FLAGS = {
    "--fp16": BuildFlag(None, "Allow fp16 kernels; on a strongly typed release, convert the model."),
    "--bf16": BuildFlag(None, "The same for bf16."),
    "--int8": BuildFlag(None, "Allow int8 kernels, with placeholder ranges unless there is Q/DQ or --calib."),
    "--best": BuildFlag(None, "Every precision that the release has."),
    "--noTF32": BuildFlag(None, "Turn TF32 off."),
    "--stronglyTyped": BuildFlag(None, "Take precision from the model's types."),
    "--memPoolSize": BuildFlag("POOL:SIZE,...", "Limit memory pools. A bare size is MiB."),
    "--workspace": BuildFlag("SIZE", "Limit the workspace pool, on any release."),
    "--tacticSources": BuildFlag("+NAME,-NAME", "Change the default tactic sources."),
    "--builderOptimizationLevel": BuildFlag("0..5", "How hard the builder searches."),
    "--preview": BuildFlag("+NAME,-NAME", "Turn preview features on or off."),
    "--sparsity": BuildFlag("disable|enable|force", "Allow sparse kernels."),
    "--refit": BuildFlag(None, "Build a refittable engine."),
    "--hardwareCompatibilityLevel": BuildFlag("none|ampere+|sameComputeCapability", "Build for other GPUs too."),
    "--computeCapabilities": BuildFlag("75,86,...", "The GPUs that TensorRT-RTX builds for."),
    "--useDLACore": BuildFlag("N", "Build for a DLA core."),
    "--allowGPUFallback": BuildFlag(None, "Put the layers that DLA lacks on the GPU."),
    "--minShapes": BuildFlag("NAME:1x3x8,...", "The smallest input shapes."),
    "--optShapes": BuildFlag("NAME:1x3x8,...", "The input shapes to tune for."),
    "--maxShapes": BuildFlag("NAME:1x3x8,...", "The largest input shapes."),
    "--shapes": BuildFlag("NAME:1x3x8,...", "One shape for all three."),
    "--plugins": BuildFlag("LIBRARY", "The same as --staticPlugins."),
    "--staticPlugins": BuildFlag("LIBRARY", "Load a plugin library that registers itself. Repeatable."),
    "--dynamicPlugins": BuildFlag("LIBRARY", "Load a plugin library through the registry. Repeatable."),
    "--layerPrecisions": BuildFlag("LAYER:TYPE,...", "Set layers' precisions; needs --precisionConstraints."),
    "--precisionConstraints": BuildFlag("none|obey|prefer", "How strictly layer precisions are kept."),
    "--inputIOFormats": BuildFlag("TYPE:FORMAT,...", "One for all inputs, or one for each."),
    "--outputIOFormats": BuildFlag("TYPE:FORMAT,...", "One for all outputs, or one for each."),
    "--calib": BuildFlag("FILE", "An int8 calibration cache."),
    "--device": BuildFlag("N", "The GPU to build on."),
}

# The rest of trtexec 8.2 to 11 and tensorrt_rtx. A closing "=" marks a flag that takes a value.
_NO_BEARING = {
    "has no bearing on the build": """
        saveEngine= buildOnly skipInference explicitBatch explicitPrecision verbose profilingVerbosity= nvtxMode=
        dumpLayerInfo exportLayerInfo= dumpRefit dumpOptimizationProfile monitorMemory tempdir= tempfileControls=
        getPlanVersionOnly dumpKernelText""",
    "affects only trtexec's inference run": """
        loadInputs= iterations= duration= warmUp= sleepTime= idleTime= streams= infStreams= exposeDMA
        noDataTransfers includeDataTransfers useManagedMemory useSpinWait noSpinWait threads useCudaGraph
        noCudaGraph timeDeserialize timeRefit separateProfileRun persistentCacheRatio= useProfile=
        allocationStrategy= saveDebugTensors= saveAllDebugTensors= weightStreamingBudget= avgRuns= percentile=
        dumpOutput dumpRawBindingsToFile dumpProfile exportTimes= exportOutput= exportProfile= useRuntime=
        leanDLLPath= asyncFileReader runtimeCacheFile= rtxCudaGraphStrategy= specializeStrategyDS= refitFromOnnx=
        ignoreParsedPluginLibs""",
    "affects only how long kernels are timed": "avgTiming= minTiming= noBuilderCache noCompilationCache",
    "is not used: every build starts without a cache. If the model builds here, suspect the cache": "timingCacheFile=",
}
_REFUSED = {
    "names something other than an ONNX model. Give the ONNX file instead": """
        loadEngine= uff= uffInput= uffNHWC deploy= model= output=""",
    "is for implicit-batch networks, which ONNX models are not. Use --shapes": "batch= maxBatch=",
    "starts another optimization profile. Give the shapes of the one profile that fails": "profile=",
    "affects the build and cannot be honoured. Remove it, or put your whole command in --check": """
        fp8 int4 strictTypes layerOutputTypes= layerDeviceTypes= directIO safe restricted consistency heuristic
        buildDLAStandalone minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile= versionCompatible vc
        excludeLeanRuntime pluginInstanceNorm pi stripWeights stripAllWeights weightless setPluginsToSerialize=
        maxAuxStreams= errorOnTimingCacheMiss allowWeightStreaming markDebug= markUnfusedTensorsAsDebugTensors
        runtimePlatform= maxTactics= tilingOptimizationLevel= l2LimitForTiling= distributiveIndependence
        remoteAutoTuningConfig= uint8AsymmetricQuantizationDLA reportCapabilityDLA adjustForDLA
        enablePluginOverride decomposableAttentions= safetyPlugins= setBuildRoute= tuneBuildRoutes= useGpu cpuOnly""",
}


def _reasons(groups: dict[str, str]) -> dict[str, str]:
    return {"--" + name.rstrip("="): reason for reason, names in groups.items() for name in names.split()}


_NOTES, _ERRORS = _reasons(_NO_BEARING), _reasons(_REFUSED)
_TAKES_VALUE = {"--onnx", *(name for name, flag in BUILD_FLAGS.items() if flag.value)} | {
    "--" + name[:-1] for names in _NO_BEARING.values() for name in names.split() if name.endswith("=")
}
_SWITCHES = {
    "--fp16": "fp16",
    "--bf16": "bf16",
    "--int8": "int8",
    "--best": "best",
    "--noTF32": "no_tf32",
    "--stronglyTyped": "strongly_typed",
    "--refit": "refit",
    "--allowGPUFallback": "gpu_fallback",
}
_Readers = dict[str, tuple[str, Callable[[str], Any]]]
_LAST_ONE_WINS: _Readers = {
    "--builderOptimizationLevel": ("optimization_level", lambda text: values.whole_number(text, most=5)),
    "--sparsity": ("sparsity", lambda text: values.one_of(text, ("disable", "enable", "force"))),
    "--hardwareCompatibilityLevel": (
        "hardware_compatibility",
        lambda text: values.one_of(text, ("none", "ampere+", "sameComputeCapability")),
    ),
    "--computeCapabilities": ("compute_capabilities", values.compute_capabilities),
    "--useDLACore": ("dla_core", values.whole_number),
    "--precisionConstraints": ("precision_constraints", lambda text: values.one_of(text, ("none", "obey", "prefer"))),
    "--inputIOFormats": ("input_formats", values.io_formats),
    "--outputIOFormats": ("output_formats", values.io_formats),
    "--calib": ("calibration", values.existing_file),
    "--device": ("device", values.whole_number),
}
_MERGED_BY_NAME: _Readers = {
    "--tacticSources": ("tactic_sources", values.tactic_sources),
    "--preview": ("previews", values.previews),
    "--layerPrecisions": ("layer_precisions", values.layer_precisions),
}
_PLUGINS = {"--plugins": "static_plugins", "--staticPlugins": "static_plugins", "--dynamicPlugins": "dynamic_plugins"}
_BOUNDS = {"--minShapes": "min", "--optShapes": "opt", "--maxShapes": "max", "--shapes": "run"}


class WrittenSize(NamedTuple):
    flag: str
    pool: str
    text: str
    """The size as the user typed it."""


@dataclass
class ParsedFlags:
    settings: Settings = field(default_factory=Settings)
    model: Path | None = None
    positionals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    written_sizes: list[WrittenSize] = field(default_factory=list)


def join_values(argv: Sequence[str]) -> list[str]:
    """Writes `--tacticSources -CUDNN` with "=", so that no option parser takes the value for a flag."""
    joined: list[str] = []
    for index, arg in enumerate(argv):
        if arg == "--":
            return [*joined, *argv[index:]]
        if joined and joined[-1] in _TAKES_VALUE and not arg.startswith("--"):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def parse_flags(args: Sequence[str], also_known: Sequence[str] = ()) -> ParsedFlags:
    """Raises InputError for a flag that is unknown, malformed or cannot be honoured.

    `also_known` lists the caller's own flags, as suggestions for a mistyped one.
    """
    reading = _Reading()
    remaining = iter(join_values(args))
    for arg in remaining:
        name, equals, text = arg.partition("=")
        if arg == "--":
            reading.parsed.positionals.extend(remaining)
        elif not arg.startswith("-"):
            reading.parsed.positionals.append(arg)
        elif name in _ERRORS:
            raise InputError(f"{name} {_ERRORS[name]}.")
        elif name in _NOTES:
            reading.note(f"{name} {_NOTES[name]}.")
        elif name in _SWITCHES:
            reading.fields[_SWITCHES[name]] = True
            if equals:
                reading.note(f"{name} is on: as in trtexec, a switch ignores its value.")
        elif name not in _TAKES_VALUE:
            hint = values.suggestion(name, ["--onnx", *BUILD_FLAGS, *also_known, *_NOTES, *_ERRORS])
            raise InputError(f"Unknown flag {values.shown(name)}. {hint or 'See trtbisect --help.'}")
        elif not text:
            raise InputError(f"{name} needs a value: {name}={BUILD_FLAGS[name].value if name != '--onnx' else 'FILE'}")
        else:
            try:
                reading.take(name, text)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
    return reading.finish()


class _Reading:
    """What the flags have said so far."""

    def __init__(self) -> None:
        self.parsed = ParsedFlags()
        self.fields: dict[str, Any] = {}
        self._pools: dict[str, float] = {}
        self._bounds: dict[str, dict[str, tuple[int, ...]]] = {}

    def note(self, text: str) -> None:
        if text not in self.parsed.notes:
            self.parsed.notes.append(text)

    def take(self, flag: str, text: str) -> None:
        if flag == "--onnx":
            self.parsed.model = Path(os.path.expanduser(text))
        elif flag in _LAST_ONE_WINS:
            key, read = _LAST_ONE_WINS[flag]
            self.fields[key] = read(text)
        elif flag in _MERGED_BY_NAME:
            key, read = _MERGED_BY_NAME[flag]
            self.fields[key] = tuple(dict([*self.fields.get(key, ()), *read(text)]).items())
        elif flag in _PLUGINS:
            key = _PLUGINS[flag]
            self.fields[key] = tuple(dict.fromkeys([*self.fields.get(key, ()), values.library(text)]))
        elif flag in _BOUNDS:
            for name, dims in values.shapes(text):
                self._bounds.setdefault(name, {})[_BOUNDS[flag]] = dims
        elif flag == "--workspace":
            self._take_size(flag, "workspace", text)
        else:
            for pool, size in values.pool_sizes(text):
                self._take_size(flag, pool, size)

    def _take_size(self, flag: str, pool: str, text: str) -> None:
        self._pools[pool] = values.mebibytes(text)
        self.parsed.written_sizes.append(WrittenSize(flag, pool, text))

    def finish(self) -> ParsedFlags:
        shapes = tuple(values.shape_range(name, bounds) for name, bounds in self._bounds.items())
        self.parsed.settings = Settings(**self.fields, pools=tuple(self._pools.items()), shapes=shapes)
        return self.parsed
