"""Reads trtexec's flags into settings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trtbisect.errors import InputError
from trtbisect.settings import values
from trtbisect.settings.table import FLAGS, Settings

BUILD_FLAGS = {spelling: name for name, flag in FLAGS.items() for spelling in (flag.name, *flag.aliases)}
"""The field of Settings that each spelling gives."""

# What becomes of the flags of trtexec 8.2 to 11 and tensorrt_rtx, unless the table has a row for them.
# A closing "=" marks a flag that takes a value.
_IGNORED = {
    "does not affect the build": """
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


_PRECISIONS = ("--fp16", "--bf16", "--int8", "--best")
_NOTES, _ERRORS = _reasons(_IGNORED), _reasons(_REFUSED)
_TAKES_VALUE = {"--onnx", *(spelling for spelling, name in BUILD_FLAGS.items() if FLAGS[name].value.hint)} | {
    "--" + name[:-1] for names in _IGNORED.values() for name in names.split() if name.endswith("=")
}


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


def _as_trtexec_reads(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command that trtexec itself ran, less the flags that it drops, and a note for each."""
    names = [arg.partition("=")[0] for arg in args]
    dropped = [name for name in names if name in _PRECISIONS and "--stronglyTyped" in names]
    notes = [f"{name} is dropped, as trtexec does beside --stronglyTyped." for name in dropped]
    return [arg for arg, name in zip(args, names, strict=True) if name not in dropped], notes


def parse_flags(args: Sequence[str], also_known: Sequence[str] = (), logged: Sequence[str] = ()) -> ParsedFlags:
    """Raises InputError for a flag that is unknown, malformed or cannot be honoured.

    `also_known` lists the caller's own flags, as suggestions for a mistyped one. `logged` are a trtexec
    command's, and come first. Those, and `args` with --onnx, mean what they meant to trtexec.
    """
    parsed = ParsedFlags()
    given: dict[str, list[tuple[str, Any]]] = {}
    args = join_values(args)
    if any(arg.startswith("--onnx=") for arg in args) and not logged:
        args, parsed.notes = _as_trtexec_reads(args)
    elif logged:
        logged, parsed.notes = _as_trtexec_reads(logged)
    remaining = iter([*join_values(logged), *args])
    for arg in remaining:
        name, _, text = arg.partition("=")
        if arg == "--":
            parsed.positionals.extend(remaining)
        elif not arg.startswith("-"):
            parsed.positionals.append(arg)
        elif name == "--onnx":
            parsed.model = Path(os.path.expanduser(_required(name, text, "FILE")))
        elif name in BUILD_FLAGS:
            given.setdefault(BUILD_FLAGS[name], []).append((name, _read(arg, parsed)))
        elif name in _ERRORS:
            raise InputError(f"{name} {_ERRORS[name]}.")
        elif name in _NOTES:
            parsed.notes.append(f"{name} {_NOTES[name]}.")
        else:
            hint = values.suggestion(name, ["--onnx", *BUILD_FLAGS, *also_known, *_NOTES, *_ERRORS])
            raise InputError(f"Unknown flag {values.shown(name)}. {hint or 'See trtbisect --help.'}")
    parsed.settings = Settings(**{name: FLAGS[name].value.combined(uses) for name, uses in given.items()})
    parsed.notes = list(dict.fromkeys(parsed.notes))
    return parsed


def _read(arg: str, parsed: ParsedFlags) -> Any:
    name, equals, text = arg.partition("=")
    flag = FLAGS[BUILD_FLAGS[name]]
    if flag.value.hint:
        text = flag.aliases.get(name, "") + _required(name, text, flag.value.hint)
    elif equals:
        parsed.notes.append(f"{name} is on: as in trtexec, a switch ignores its value.")
    try:
        if flag.value is values.POOL_SIZES:
            parsed.written_sizes += [WrittenSize(name, *entry) for entry in values.pool_sizes(text)]
        return flag.value.read(text)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _required(name: str, text: str, hint: str) -> str:
    if not text:
        raise InputError(f"{name} needs a value" + (f": {name}={hint}" if name != "--workspace" else ", in MiB"))
    return text
