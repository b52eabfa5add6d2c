"""What to do next about a failure."""

from __future__ import annotations

from trtbisect.failure.kinds import UNREACHABLE
from trtbisect.failure.model import Failure, Kind

_GET_THE_CAUSE = (
    "Build again with --verbose and keep both streams from the first line (trtexec ... > build.log 2>&1): "
    "the cause comes before these errors, often as a warning or with no prefix."
)
_SEND_A_REPRO = "Report it to NVIDIA with a reduced model, and try another TensorRT release if you can."
_BY_KIND: dict[Kind, str] = {
    "compiler": "TensorRT's compiler failed on a group of fused nodes; more workspace will not help. Keep those nodes "
    f"in fp32, or break the fusion by marking one of their tensors as an output. {_SEND_A_REPRO}",
    "no-kernel": "TensorRT has no kernel for this layer with these types and shapes. Change the layer's precision, "
    "turn any disabled tactic sources back on, and check that this release supports the GPU.",
    "assertion": f"An internal check failed, which is a bug in TensorRT. {_SEND_A_REPRO}",
    "unsupported": "This release does not support the node as it is written. Rewrite it with other operators or "
    "types, or try a newer release.",
    "limit": "The model exceeds a fixed limit in TensorRT, which no workspace size changes. Split the operation, "
    "such as a Concat with very many inputs, or reduce the size that the message names.",
    "shape": "Shapes do not agree. Check --minShapes, --optShapes and --maxShapes against the model's inputs, and "
    "look for sizes that the export fixed as constants.",
    "gpu-memory": "The GPU itself ran out of memory, so raising the workspace cannot help. Free the GPU of other "
    "processes, lower the largest shapes or the precision, or build on a GPU with more memory.",
    "host-memory": "The host ran out of memory or the process was killed. Raise the container's memory limit, add "
    "swap, or run fewer builds at once.",
    "cuda-fault": "A GPU kernel faulted, and the errors after the first are its echo. Run `trtbisect doctor --stress` "
    "to tell the model from the machine, such as an overclocked card. If the machine is sound, try other "
    "--tacticSources or another precision for the layer that faulted first.",
    "crash": "TensorRT crashed, which is a bug whatever the model holds. If only a lower precision crashes, keep the "
    f"blamed nodes in fp32. {_SEND_A_REPRO}",
    "timeout": "The build did not finish in time. Raise --timeout to tell a slow build from a hang, or try a lower "
    "--builderOptimizationLevel.",
    "mismatch": "The engine's outputs are wrong. Keep the nodes that overflow in fp32, or loosen the tolerance if the "
    "difference is only rounding.",
    "unknown": "This message is not one that trtbisect knows. Fix what it says, or build with --verbose for more.",
}
_ENVIRONMENT = (
    (UNREACHABLE, "The command cannot reach the machine that builds. Once it can, the same command resumes."),
    (
        ("libcudnn", "cudnn_"),
        "A cuDNN library is missing or does not fit. Install the cuDNN that this TensorRT needs and put it on "
        "LD_LIBRARY_PATH, or build without it: --tacticSources=-CUDNN.",
    ),
    (
        ("invalid memory size", "driver", "initialization failure", "toolchain", "forward compatibility"),
        "The GPU driver is probably too old for this CUDA version, or missing. Update the driver, or build in "
        "NVIDIA's TensorRT container.",
    ),
    (
        ("version tag", "engine version", "this version of tensorrt", "incompatible device"),
        "The engine was built by another TensorRT release or for another GPU. Build it again where it is to run.",
    ),
    (
        ("library", "shared object", "symbol", "running against", "no module"),
        "A library is missing or of the wrong version. Install the one named and check LD_LIBRARY_PATH.",
    ),
    (
        ("sm ", "_sm", "kernel image"),
        "This TensorRT release does not support the GPU. Use a release that lists its compute capability.",
    ),
)


def next_step(failure: Failure) -> str:
    """One short paragraph of plain text."""
    if failure.cause_missing:
        return _GET_THE_CAUSE
    if failure.kind == "workspace":
        return _more_workspace(failure.requested_bytes)
    cause = failure.cause.lower()
    if failure.kind == "environment":
        return f"{machine_fix(failure)} `trtbisect doctor` shows the driver and the libraries that are really loaded."
    if failure.kind == "unsupported" and "plugin" in cause and ("not found" in cause or "not find" in cause):
        return (
            f"TensorRT has neither an importer nor a plugin for {failure.operator or 'this operator'}. Load the "
            "library that implements it with --plugins, replace the operator, or try a newer release."
        )
    return _BY_KIND[failure.kind]


def machine_fix(failure: Failure) -> str:
    fixes = (fix for phrases, fix in _ENVIRONMENT if any(phrase in failure.cause.lower() for phrase in phrases))
    return next(fixes, "The machine is at fault, not the model.")


def _more_workspace(requested_bytes: int | None) -> str:
    if requested_bytes is None:
        return "The workspace limit is too small. Raise it with --memPoolSize=workspace:MIB (--workspace=MIB on 8.2)."
    # Some releases report the limit that was exceeded rather than the need, so the size alone may not do.
    mib = (requested_bytes >> 20) + 1
    return (
        f"The workspace limit is too small: a layer asked for {requested_bytes:,} bytes or more. Raise it to at least "
        f"--memPoolSize=workspace:{mib} (--workspace={mib} on 8.2), or shrink the shapes if the GPU lacks that much."
    )
