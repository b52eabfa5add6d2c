"""The commands that reproduce a failure, spelled for the release in use."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from trtbisect.builders.base import Toolchain
from trtbisect.builders.worker.configure import COMPATIBILITY_LEVELS, POOLS, PREVIEWS
from trtbisect.failure.model import STAGES_AFTER_BUILD, Failure
from trtbisect.settings import Settings
from trtbisect.settings.releases import spell_flags, unwritable_name
from trtbisect.settings.values import BOUNDS

_DATA_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Step:
    tool: str
    command: str
    """Empty when the tool cannot express the case; the remark then says why."""
    remark: str = ""


def shell(words: Iterable[str]) -> str:
    """One line, whatever the words hold."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="replace")
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in data)
        + "'"
    )


def steps(
    toolchain: Toolchain,
    settings: Settings,
    failure: Failure,
    folder: str,
    check: str | None,
    tolerance: dict[str, float] | None = None,
) -> list[Step]:
    """`folder` holds the repro, relative to the bundle. `check` is the user's own command, if it may be shown.

    `tolerance` is None for a repro without inputs of its own, and empty if its outputs are not compared.
    """
    model = os.path.join(folder, "repro.onnx")
    python = Step("Python", shell(["python", os.path.join(folder, "repro.py")]), "Needs TensorRT and nothing else.")
    trtexec = _trtexec_step(toolchain, settings, model)
    polygraphy = _polygraphy_step(toolchain, settings, failure, model, tolerance)
    if failure.stage == "run":
        trtexec = _on_other_inputs(trtexec)
    elif failure.stage == "accuracy":
        trtexec = Step(trtexec.tool, "", "It does not compare outputs.")
    if failure.stage in ("run", "accuracy") and tolerance is None:
        polygraphy = _on_other_inputs(polygraphy)
    found = [python, trtexec, polygraphy]
    if toolchain.product != "command":
        return found
    untried = "Not tried: the TensorRT behind the command is unknown."
    own = Step("The reporter's command", "", "It found and confirmed the failure, and is withheld.")
    if check:
        filled = re.sub(
            r"\{model\}|\{flags\}", lambda hole: model if "model" in hole[0] else shell(settings.flags()), check
        )
        own = Step(own.tool, filled, "It found and confirmed the failure. Its own files are not in the bundle.")
    return [own, *(Step(step.tool, step.command, untried if step.command else step.remark) for step in found)]


def _on_other_inputs(step: Step) -> Step:
    remark = f"{step.remark} It runs on random inputs of its own, and the failure may need particular ones."
    return Step(step.tool, step.command, remark.lstrip()) if step.command else step


def _trtexec_step(toolchain: Toolchain, settings: Settings, model: str) -> Step:
    tool = "trtexec, which TensorRT-RTX calls tensorrt_rtx" if toolchain.product == "TensorRT-RTX" else "trtexec"
    if unwritable_name(settings):
        return Step(tool, "", "Its flags cannot hold a name that has a comma or an apostrophe.")
    return Step(tool, trtexec_command(toolchain, settings, model))


def trtexec_command(toolchain: Toolchain, settings: Settings, model: str) -> str:
    return shell([trtexec_name(toolchain.product), f"--onnx={model}", *spell_flags(settings, toolchain.version)])


def trtexec_name(product: str) -> str:
    return "tensorrt_rtx" if product == "TensorRT-RTX" else "trtexec"


def _polygraphy_step(
    toolchain: Toolchain, settings: Settings, failure: Failure, model: str, tolerance: dict[str, float] | None
) -> Step:
    if any(name.startswith("-") for name in settings.model_names()):
        return Step("Polygraphy", "", "It would take a name that starts with a dash for a flag.")
    variables = ["POLYGRAPHY_USE_TENSORRT_RTX=1"] * (toolchain.product == "TensorRT-RTX")
    variables += [f"CUDA_VISIBLE_DEVICES={settings.device}"] * bool(settings.device)
    if failure.stage in STAGES_AFTER_BUILD:
        action = ["run", model, "--trt", *["--onnxrt"] * (failure.stage == "accuracy")]
        if tolerance is not None:
            action += ["--data-loader-script", os.path.join(os.path.dirname(model), "repro.py")]
            # Its own tolerances, 1e-5, fail every fp16 engine.
            action += [word for name, limit in tolerance.items() for word in (f"--{name}", str(limit))]
    else:
        action = ["convert", model, "--convert-to", "trt", "-o", "repro.engine"]
    lacking = {
        **{flag.name: True for name, flag, _ in settings.given() if not flag.polygraphy and name != "device"},
        "the DLA core": settings.dla_core,
        "forced sparsity": settings.sparsity == "force",
        "trtexec's made-up int8 ranges": settings.int8 and not settings.calibration,
        "wildcards in layer names": any("*" in layer for layer, _ in settings.layer_precisions),
    }
    left_out = ", ".join(what for what, used in lacking.items() if used)
    command = shell([*variables, "polygraphy", *action, *_polygraphy_flags(toolchain, settings)])
    return Step("Polygraphy", command, left_out and f"This leaves out {left_out}, so it may end differently.")


def _polygraphy_flags(toolchain: Toolchain, settings: Settings) -> list[str]:
    # Polygraphy turns TF32 off unless told, except on TensorRT-RTX.
    flags: dict[str, list[str]] = {"--tf32": []} if not settings.no_tf32 and toolchain.product != "TensorRT-RTX" else {}
    for name, flag, value in replace(settings, no_tf32=False, shapes=()).given():
        if flag.polygraphy and (arguments := _polygraphy_arguments(name, value, toolchain)) is not None:
            flags.setdefault(flag.polygraphy, []).extend(arguments)
    for bound in BOUNDS if settings.shapes else ():
        spelled = [f"{shape.name}:[{','.join(map(str, getattr(shape, bound)))}]" for shape in settings.shapes]
        flags[f"--trt-{bound}-shapes"] = spelled
    return [word for flag, arguments in flags.items() for word in (flag, *arguments)]


def _polygraphy_arguments(name: str, value: Any, toolchain: Toolchain) -> list[str] | None:
    """None leaves the flag out."""
    match name:
        case "pools":
            return [f"{POOLS[pool].lower()}:{int(mib * 2**20)}" for pool, mib in value]
        case "tactic_sources":  # This and the next take the whole set, not changes to the default one.
            return [source for source, on in {**toolchain.tactic_sources, **dict(value)}.items() if on]
        case "previews":
            return [_preview_member(feature) for feature, on in {**toolchain.previews, **dict(value)}.items() if on]
        case "hardware_compatibility":
            return [COMPATIBILITY_LEVELS.get(value, "NONE")]
        case "compute_capabilities":
            return [f"{capability / 10:.1f}" for capability in value]
        case "layer_precisions":
            return [f"{layer}:{_DATA_TYPES.get(dtype, dtype)}" for layer, dtype in value if "*" not in layer] or None
        case "sparsity" | "dla_core":
            return None if value == "disable" else []
    return [] if value is True else list(value) if isinstance(value, tuple) else [str(value)]


def _preview_member(name: str) -> str:
    irregular = {spelled: member for member, spelled in PREVIEWS.items()}
    return irregular.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z\d])", "_", name).upper()
