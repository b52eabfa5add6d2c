"""What to do next about a failure."""

from __future__ import annotations

import re

from trtbisect.logs.any_program import reports_an_exit
from trtbisect.logs.circumstances import (
    UNKNOWN,
    Advice,
    Circumstances,
    When,
    below_fp32,
    given,
    guesses,
    perhaps_given,
    spelled,
    without,
)
from trtbisect.logs.kinds import UNREACHABLE
from trtbisect.logs.known_errors import REMOVED_API, UNKNOWN_OPTION, KnownError, recognize
from trtbisect.logs.model import KINDS_OF_A_LAYER, Failure, Kind
from trtbisect.logs.origin import PROGRAMS
from trtbisect.logs.removed import replacement

_SEND_A_REPRO = "Report it to NVIDIA with a reduced model, and try another TensorRT release if you can."
_PLUGIN_FLAGS = "--plugins --staticPlugins --dynamicPlugins"
_BY_KIND: dict[Kind, Advice] = {
    "compiler": (
        "TensorRT's compiler failed on a group of fused nodes; more workspace will not help.",
        *guesses(
            "Break the fusion by marking one of their tensors as an output.",
            below_fp32("It may also help to keep those nodes in fp32."),
        ),
        _SEND_A_REPRO,
    ),
    "no-kernel": (
        "TensorRT has no kernel for this layer with these types and shapes.",
        *guesses(
            below_fp32("Keep the layer in fp32."),
            perhaps_given("--tacticSources=-", "Turn any disabled tactic sources back on."),
            "Check that this release supports the GPU.",
        ),
    ),
    "assertion": f"An internal check failed, which is a bug in TensorRT. {_SEND_A_REPRO}",
    "unsupported": (
        "This release does not support the node as it is written.",
        *guesses("Rewrite it with other operators or types, or try a newer release."),
    ),
    "limit": (
        "The model exceeds a fixed limit in TensorRT, which no workspace size changes.",
        *guesses("Split the operation, or reduce the size that the message names."),
    ),
    "shape": "Shapes do not agree. Check --minShapes, --optShapes and --maxShapes against the model's inputs, and "
    "look for sizes that the export fixed as constants.",
    "gpu-memory": "The GPU itself ran out of memory, so raising the workspace cannot help. Free the GPU of other "
    "processes, lower the largest shapes or the precision, or build on a GPU with more memory.",
    "host-memory": "The host ran out of memory or the process was killed. Raise the container's memory limit, add "
    "swap, or run fewer builds at once.",
    "cuda-fault": (
        "A GPU kernel faulted, and the errors after the first are its echo. Run `trtbisect doctor --stress` to tell "
        "the model from the machine, such as an overclocked card.",
        *guesses(
            without("--tacticSources", "If the machine is sound, try other --tacticSources."),
            below_fp32("It may also help to keep the layer that faulted first in fp32."),
        ),
    ),
    "crash": (
        "TensorRT crashed, which is a bug whatever the model holds.",
        *guesses(below_fp32("If only a lower precision crashes, keep the blamed nodes in fp32.")),
        _SEND_A_REPRO,
    ),
    "timeout": (
        "The build did not finish in time. Give it longer, to tell a slow build from a hang.",
        *guesses(without("--builderOptimizationLevel", "A low --builderOptimizationLevel makes it faster.")),
    ),
    "mismatch": (
        "The engine's outputs are wrong.",
        When(lambda run: run.points_to_fix, "`trtbisect fix` finds the cause, and mends the model where it can."),
    ),
    "unknown": (
        "trtbisect does not know this message. Fix what it says.",
        When(lambda run: not (run.is_ours or run.has("--verbose")), "A build with --verbose may tell more."),
    ),
}
_OF_ANOTHER_PROGRAM = (
    "trtbisect does not know this error, and the log holds none from TensorRT. Fix what it says: later errors mostly "
    "follow from the first."
)
_ONLY_AN_EXIT = "A program failed, and its own output is not in this log. Run it by itself, and keep both streams."
_ONLY_TRTEXECS_EXIT = (
    "trtexec failed, and its own output is not in this log. Give the same arguments to trtbisect, which builds the "
    "model and finds the cause."
)
_SILENT_END = (
    "The builder has stopped without a word, or is still at work. Run `trtbisect MODEL.onnx` with the same flags and "
    "--timeout: it tells a crash from a hang, and finds the nodes."
)
_TRY_THE_ENGINE = "If the program is right, `trtbisect MODEL.onnx --run` tells whether the engine fails without it."
_CHECK_THE_BUFFERS = (
    "The engine built, and the fault came while it ran. Check the program's buffers first: each must be on the GPU, "
    f"large enough for the shapes that were set, and alive until the stream has finished. {_TRY_THE_ENGINE}"
)
_IN_A_PROGRAM: dict[Kind, Advice] = {
    **dict.fromkeys(("cuda-fault", "crash", "compiler"), _CHECK_THE_BUFFERS),
    "shape": "The engine built, but the shapes that it was run with do not agree with each other or with a size that "
    "the export fixed. Check what the program gives setInputShape against the optimization profile.",
    "unknown": f"The engine built, and refused a call while it ran. Mend what the message says. {_TRY_THE_ENGINE}",
}
"""For an engine that the user's own code has run."""
_FAULT_WITH_RIGHT_BUFFERS = (
    "The engine built, and the fault came while it ran.",
    without(
        "--loadInputs --load-inputs",
        "Its inputs were made up, and an index that is out of range can do this: try it with real ones.",
    ),
    "Run `trtbisect doctor --stress` to tell the model from the machine.",
    _SEND_A_REPRO,
)
_BY_ITSELF: dict[Kind, Advice] = {
    **dict.fromkeys(("cuda-fault", "crash", "compiler"), _FAULT_WITH_RIGHT_BUFFERS),
    "shape": "The engine built, but the shapes that it was run with do not agree with each other or with a size that "
    "the export fixed. Run it at shapes that the model takes.",
}
"""For an engine that trtexec or trtbisect has run."""
_LOAD_THE_PLUGIN = (
    "The engine uses a plugin that this program has not registered. Before it loads the engine, call "
    "initLibNvInferPlugins (trt.init_libnvinfer_plugins), and load any plugin library that the build had."
)
TO_LOAD_A_PLUGIN = (
    without(_PLUGIN_FLAGS, "Load the library that implements it with --staticPlugins."),
    given(_PLUGIN_FLAGS, "The libraries that were loaded have no plugin of this name, version and namespace."),
)
_FALLS_BACK = (
    "TensorRT lacks this operator, so onnxruntime runs its node with another provider. That alone is no failure, "
    "but it can be slow."
)
_FIXED_SHAPES = (
    "Shapes in the model do not agree. The parser finds that before it reads any shape flag, so no flag helps. Check "
    "that the model runs in onnxruntime.",
    When(lambda run: run.points_to_fix, "`trtbisect fix MODEL.onnx` tells whether the model or TensorRT is at fault."),
)
_DEPENDS_ON_THE_RANGE = re.compile(r"profile|kmin|kopt|kmax")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_PACKAGES = {
    "cuda": "cuda-python",
    "tensorrt_bindings": "tensorrt",
    "tensorrt_libs": "tensorrt",
    "cv2": "opencv-python",
}
_ON_PYPI = (
    *("numpy", "onnx", "onnx_graphsurgeon", "onnxruntime", "onnxscript", "onnxsim", "onnxslim", "polygraphy", "pycuda"),
    *("tensorrt", "tensorrt_dispatch", "tensorrt_lean", "tensorrt_llm", "tensorrt_rtx"),
    *("torch", "torch_tensorrt", "torchaudio", "torchvision"),
)
_ENVIRONMENT: tuple[tuple[tuple[str, ...], Advice], ...] = (
    (UNREACHABLE, "The command cannot reach the machine that builds. Once it can, the same command resumes."),
    (
        ("libcudnn", "cudnn_"),
        (
            "A cuDNN library is missing or does not fit. Install the cuDNN that this TensorRT needs, and put it on "
            "{path}.",
            without("--tacticSources=-CUDNN", "Or build without it: --tacticSources=-CUDNN."),
        ),
    ),
    (
        ("no cuda-capable device", "no nvidia driver", "no cuda gpus", "cuda initialization failure with error: 100"),
        "There is no GPU here, and nothing is wrong with the model. Check nvidia-smi and CUDA_VISIBLE_DEVICES. A "
        "container needs --gpus all, and has no GPU during `docker build`.",
    ),
    (
        ("invalid memory size", "driver", "initialization failure", "toolchain", "forward compatibility"),
        "The GPU driver is probably too old for this CUDA version, or missing. Update the driver, or build in "
        "NVIDIA's TensorRT container.",
    ),
    (
        ("version tag", "engine version", "this version of tensorrt", "incompatible device", "in header"),
        "The engine was built by another TensorRT release or for another GPU. Build it again where it is to run.",
    ),
    (
        ("librar", "shared object", "symbol", "running against", "no module", "dll", "'lib", "depend"),
        "A library is missing or of the wrong version. Install the one named and put its folder on {path}.",
    ),
    (
        ("sm ", "_sm", "kernel image"),
        "This TensorRT release does not support the GPU. Use a release that lists its compute capability.",
    ),
)


def next_step(failure: Failure, run: Circumstances = UNKNOWN) -> str:
    """One short paragraph of plain text."""
    return spelled(_advice(failure, run), run)


def _advice(failure: Failure, run: Circumstances) -> Advice:
    program = PROGRAMS.get(failure.program or "")
    if failure.cause_missing:
        return _for_a_missing_cause(failure, run)
    if program and program.without_onnx and failure.stage in ("parse", "build") and failure.kind in KINDS_OF_A_LAYER:
        return program.without_onnx
    if known := known_error(failure):
        is_removed = known in (REMOVED_API, UNKNOWN_OPTION)
        return (is_removed and replacement(failure.cause)) or known.next_step
    if failure.kind == "workspace":
        return _more_workspace(failure.requested_bytes)
    cause = failure.cause.lower()
    if missing := _MISSING_MODULE.search(failure.cause):
        return _install(missing[1], failure.on_windows)
    if failure.kind == "shape" and failure.stage == "parse" and not _DEPENDS_ON_THE_RANGE.search(cause):
        return _FIXED_SHAPES
    if failure.kind == "environment":
        doctor = "`trtbisect doctor` shows the driver and the libraries that are really loaded."
        return machine_fix(failure, run), doctor
    if failure.kind == "unsupported" and "plugin" in cause and ("not found" in cause or "not find" in cause):
        return _for_a_missing_plugin(failure)
    if failure.kind == failure.stage == "unknown" and not (run.is_ours or failure.code):
        return _OF_ANOTHER_PROGRAM
    while_running = _IN_A_PROGRAM if run.flags is None else _BY_ITSELF
    return (failure.stage == "run" and while_running.get(failure.kind)) or _BY_KIND[failure.kind]


def _for_a_missing_cause(failure: Failure, run: Circumstances) -> Advice:
    if run.is_ours:
        return "TensorRT gives no reason for this.", _SEND_A_REPRO
    if reports_an_exit(failure.cause):
        return _ONLY_TRTEXECS_EXIT if "--onnx=" in failure.cause else _ONLY_AN_EXIT
    if failure.is_silent:
        return _SILENT_END
    where = "the cause comes before these errors, often as a warning or with no prefix."
    if program := PROGRAMS.get(failure.program or ""):
        return f"{program.more_detail}: {where} If it still gives none, run `trtbisect doctor`."
    how = "Keep" if run.has("--verbose") else "Build again with --verbose and keep"
    return f"{how} both streams from the first line (trtexec ... > build.log 2>&1): {where}"


def _for_a_missing_plugin(failure: Failure) -> Advice:
    if failure.stage == "load":
        return _LOAD_THE_PLUGIN
    if failure.program == "onnxruntime":
        return _FALLS_BACK
    lack = f"TensorRT has neither an importer nor a plugin for {failure.operator or 'this operator'}."
    return lack, *TO_LOAD_A_PLUGIN, "Or replace the operator, or try a newer release."


def known_error(failure: Failure) -> KnownError | None:
    """None also where something graver, such as a crash, gave the failure its kind."""
    known = None if failure.cause_missing else recognize(failure.cause)
    return known if known and known.kind == failure.kind else None


def machine_fix(failure: Failure, run: Circumstances = UNKNOWN) -> str:
    fixes = (fix for phrases, fix in _ENVIRONMENT if any(phrase in failure.cause.lower() for phrase in phrases))
    path = "PATH (or the DLL beside the program)" if failure.on_windows else "LD_LIBRARY_PATH"
    return spelled(next(fixes, "The machine is at fault, not the model."), run).format(path=path)


def _install(module: str, on_windows: bool) -> str:
    package = _PACKAGES.get(module, module)
    own = " A portable program on Windows has its own, such as python_embeded\\python.exe." if on_windows else ""
    if module not in _PACKAGES and module not in _ON_PYPI:  # A stranger may own that name on PyPI.
        where = "If it is the program's own, add its folder to PYTHONPATH. Otherwise install its requirements."
        return f"The Python that runs the program does not find {module}. {where}{own}"
    return f"Install the package into the Python that runs the program: python -m pip install {package}.{own}"


def _more_workspace(requested_bytes: int | None) -> str:
    if requested_bytes is None:
        return "The workspace limit is too small. Raise it with --memPoolSize=workspace:MIB (--workspace=MIB on 8.2)."
    # Some releases report the limit that was exceeded rather than the need, so the size alone may not do.
    mib = (requested_bytes >> 20) + 1
    return (
        f"The workspace limit is too small: a layer asked for {requested_bytes:,} bytes or more. Raise it to at least "
        f"--memPoolSize=workspace:{mib} (--workspace={mib} on 8.2), or shrink the shapes if the GPU lacks that much."
    )
