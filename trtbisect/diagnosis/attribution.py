"""Who is at fault for a failure, and so what the user should do."""

from __future__ import annotations

from dataclasses import replace

from trtbisect.accuracy.rounding import has_halves
from trtbisect.accuracy.tolerance import is_quantized
from trtbisect.builders.base import Toolchain
from trtbisect.diagnosis.setting_changes import default_workspace_mib
from trtbisect.graph.facts import MAX, MIN, OPT
from trtbisect.graph.index import Graph
from trtbisect.graph.layers import has_layers
from trtbisect.logs.advice import known_error, next_step
from trtbisect.logs.circumstances import Circumstances
from trtbisect.logs.culprit import BUG_KINDS, presumed_at_fault
from trtbisect.logs.model import Failure
from trtbisect.report.findings import Attribution, Diagnosis
from trtbisect.trials.canaries import may_need_a_gpu as may_need_a_gpu
from trtbisect.trials.candidate import Candidate

_REWRITES = "`trtbisect fix` rewrites the model where it can."
_SPLITS = "No rewrite helps here, but `trtbisect fix --split` can leave these nodes to onnxruntime."
_BY_HAND = "Change these layers in your program."
_SEND = "Send the bundle to NVIDIA."


def attribute(
    failure: Failure,
    whole: Candidate,
    repro: Candidate,
    toolchain: Toolchain,
    diagnosis: Diagnosis | None = None,
    points_to_fix: bool = True,
    fails_any_model: bool = False,
    has_inputs: bool = False,
) -> Attribution:
    """`points_to_fix` is false if `fix` is what has run, or has no cure for it. `has_inputs` are the user's own."""
    settings, diagnosis = whole.settings, diagnosis or Diagnosis()
    is_narrow = settings.fp16 or settings.bf16 or settings.int8 or settings.best or settings.fp8
    is_fp32 = not (is_narrow or has_halves(whole.graph) or is_quantized(whole.graph))
    flags = [*settings.flags(), *(["--load-inputs"] if has_inputs else [])]
    run = Circumstances(
        flags, is_fp32, is_ours=True, points_to_fix=points_to_fix, has_workaround=bool(diagnosis.workarounds)
    )
    advice, presumed, graph = next_step(failure, run), presumed_at_fault(failure), repro.graph
    if (failure.kind, failure.stage) == ("mismatch", "parse"):
        return Attribution("unsupported", "TensorRT gives no error for this, and its engine is wrong.")
    is_limited = bool(repro.settings.pools) or default_workspace_mib(toolchain) is not None
    if diagnosis.cured_by_limits:
        return Attribution("flags", "Build with the flags of the workaround.")
    if presumed == "flags" or (failure.kind == "workspace" and is_limited):
        return Attribution("flags", advice)
    was_assumed = graph.shapes and any(shape.assumed for shape in whole.graph.shapes.values())
    if failure.kind == "shape" and was_assumed and presumed != "unsupported":
        give = "Give the real sizes with --minShapes, --optShapes and --maxShapes."
        return Attribution("flags", f"The sizes of the dynamic dimensions were only assumed. {give}")
    if failure.kind == "shape" and graph.faulty_points and has_layers(graph.model):
        return Attribution("model", _for_layers(failure, graph, advice))
    if failure.kind == "shape" and graph.faulty_points:
        return _for_sizes(whole, points_to_fix)
    # The checker also objects to operators that it does not know, and to mistakes that TensorRT never gets to.
    is_invalid = graph.checker_error and whole.graph.checker_error and all(map(graph.schema, graph.nodes))
    if is_invalid and (graph.faults or failure.kind not in (*BUG_KINDS, "unsupported", "limit")):
        fix = " `trtbisect fix` mends mismatched types." if points_to_fix else ""
        mend = f"Mend it where the model is exported.{fix}"
        return Attribution("model", f"The model is invalid ONNX: {graph.checker_error}\n{mend}")
    if may_need_a_gpu(failure, toolchain):
        what = "crash" if failure.kind == "crash" else "CUDA error"
        caveat = f"This {what} probably comes from the missing GPU, so the model may build on a machine with one."
        return Attribution("unknown", f"{caveat} Try that before you report it.")
    if fails_any_model and failure.kind not in ("crash", "cuda-fault"):
        needed = " ".join(replace(repro.settings, shapes=()).flags())
        return Attribution("flags", f"Even a tiny model fails this way with {needed}. Build without.")
    way_on = _BY_HAND if has_layers(graph.model) else _REWRITES if points_to_fix else _SPLITS
    if failure.kind == "compiler" and presumed == "unsupported":
        return Attribution("unsupported", f"This release cannot compile that for this target. {way_on}")
    if presumed == "unsupported" or (failure.stage == "parse" and failure.kind in ("unknown", "shape")):
        lack = advice if presumed == "unsupported" else "This release refuses a node that is valid ONNX."
        return Attribution("unsupported", f"{lack} {way_on}")
    if presumed == "tensorrt" and not graph.faults and not (failure.kind == "no-kernel" and is_limited):
        return Attribution("tensorrt", advice if failure.kind != "no-kernel" else f"{advice} {_SEND}")
    return Attribution("unknown", f"The evidence does not say whether TensorRT or the model is at fault. {advice}")


def _for_layers(failure: Failure, graph: Graph, advice: str) -> str:
    if (known := known_error(failure)) and known.at_fault == "model":
        return advice
    if graph.faulty_points.issuperset((MIN, OPT, MAX)):
        return "Your program gives this layer shapes that do not fit. Mend it, or those before it."
    return "This layer fits only some of the shapes in your profile. Mend it, or narrow the range."


def _for_sizes(whole: Candidate, points_to_fix: bool) -> Attribution:
    shapes = whole.graph.shapes.values()
    if shapes and not any(shape.min != shape.max for shape in shapes):
        check = "Check the shape flags, and look for a size that the export fixed."
        return Attribution("unknown", f"The model is not valid at these shapes, in ONNX either. {check}")
    mend = "Export it with that dimension dynamic, or narrow the range."
    if points_to_fix:
        mend += " `trtbisect fix` frees a fixed batch size."
    return Attribution("model", f"The model fixes a size that does not fit all of its shapes, in ONNX either. {mend}")
