"""What is said of the files that the user gets: how they were checked, and which nodes stay in fp32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trtbisect.accuracy.judge import Judge, has_half_flags, rounds
from trtbisect.accuracy.precision.nodes import touching_types
from trtbisect.accuracy.precision.plan import Fp32Plan
from trtbisect.graph.noise import draws
from trtbisect.graph.precision import SUFFIXES
from trtbisect.graph.protos import all_nodes, bodies, is_op, node_key
from trtbisect.report.findings import Checked, FixStep, Fp32Reason
from trtbisect.report.labels import node_label
from trtbisect.support.text import counted, percent
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.mismatch import Comparison

_MOST_OUTPUTS = 3
_OUTSIDE_THE_RANGE = "the values of a shape input are not in its range, or your model gives no numbers for them."
_NEEDS_REAL_INPUTS = (
    "Random inputs often hide an overflow. Do not trust this result before you have run it with real inputs: "
    "add --load-inputs FILE."
)


def checked(
    judge: Judge, stages: Sequence[Built], comparison: Comparison, on_engine: Comparison | None, why_not_run: str
) -> Checked:
    """`comparison` is the verdict."""
    values = _of_values(judge, stages, replace(comparison, losses={}), on_engine, why_not_run)
    if not (form := judge.float_form):
        return values
    loss, lines = judge.loss_of(stages), values.summary.splitlines()
    if values.outputs:  # Equal results of two quantized models say nothing of the loss.
        is_equal = not comparison.deviation
        lines[0] = f"Against the quantized model: {'no value has changed.' if is_equal else lines[0]}"
    return replace(
        values,
        by="onnxruntime" if values.by == "nothing" and loss.by_output else values.by,
        own_inputs=values.own_inputs or (len(judge.own) if loss.by_output else 0),
        held_out=max(values.held_out, form.held_out),
        summary="\n".join([*loss_sentences(judge, stages, on_engine), *lines]),
        losses=list(loss.gaps(form.limit).values()),
        engine_loss=max((gap.deviation for gap in on_engine.losses.values()), default=None) if on_engine else None,
        picks=[(it.output, it.same, it.of) for it in loss.agreements],
    )


def loss_sentences(judge: Judge, stages: Sequence[Built], on_engine: Comparison | None) -> list[str]:
    if not (form := judge.float_form):
        return []
    gaps = (loss := judge.loss_of(stages)).gaps(form.limit)
    lines = [Comparison(losses=gaps).sentence()] if gaps else []
    if not loss.by_output:
        reason = form.why_unmeasured or "onnxruntime does not run the quantized model."
        return [*lines, f"The quantization loss was not measured, because {reason}"]
    if (
        on_engine
        and on_engine.losses
        and math.isfinite(size := max(gap.deviation for gap in on_engine.losses.values()))
    ):
        lines.append(f"On the engine the loss is {percent(size)}.")
    for it in loss.agreements[:_MOST_OUTPUTS]:
        what = f"picks behind `{it.output}` are" if it.is_a_pick else f"rows of `{it.output}` have their largest value"
        lines.append(
            f"{it.same:,} of {it.of:,} {what} {'the same as' if it.is_a_pick else 'where it is'} in the float model."
        )
    return lines


def _of_values(
    judge: Judge, stages: Sequence[Built], comparison: Comparison, on_engine: Comparison | None, why_not_run: str
) -> Checked:
    is_engine, outputs = comparison.runner == "engine", comparison.outputs
    limits, defaults = judge.overall_limits(stages, is_engine), judge.default_tolerances(stages, is_engine)
    why_not = on_engine.reason if on_engine and not on_engine.gaps else why_not_run and f"{why_not_run}."
    if not outputs:
        unchanged = f"The model builds. Its engine was not checked, because {why_not}"
        return Checked(limits=limits, summary=comparison.sentence() if comparison.reason else unchanged)
    inputs = f"{counted(comparison.own_inputs, 'set')} of your inputs" if comparison.own_inputs else "random inputs"
    if comparison.own_inputs and (others := len(comparison.by_set) - comparison.own_inputs):
        inputs += f" and {counted(others, 'more set')}"
    how = "in onnxruntime, with the rounding simulated" if judge.simulates(stages) else "in onnxruntime"
    lines = [comparison.sentence(), f"Compared {'with the engine' if is_engine else how}, on {inputs}."]
    lines += _how_it_was_run(judge, is_engine)
    if judge.sets.searched and (held_out := judge.held_out(comparison)):
        lines.append(f"The search did not see {held_out} of these sets.")
    is_a_prediction = not is_engine and has_half_flags(stages)
    if is_a_prediction:
        lines.append("This is a prediction: this TensorRT chooses the precisions by itself.")
    if on_engine and on_engine.passed and not is_engine:
        lines.append("This engine was right, but the next build may choose other precisions.")
    elif why_not:
        lines.append(f"The engine was not checked, because {why_not}")
    if comparison.own_inputs < len(judge.own):
        reason = comparison.reason or _OUTSIDE_THE_RANGE
        lines.append(f"{counted(len(judge.own) - comparison.own_inputs, 'set')} could not be used: {reason}")
    if rounds(stages) and not comparison.own_inputs:
        lines.append(_NEEDS_REAL_INPUTS)
    return Checked(
        comparison.runner,
        comparison.own_inputs,
        judge.held_out(comparison),
        is_a_prediction,
        limits,
        outputs,
        bool(comparison.passed)
        and not judge.fp32_engine
        and all(gap.deviation <= defaults[name] for name, gap in outputs.items()),
        "\n".join(lines),
    )


def _how_it_was_run(judge: Judge, is_engine: bool) -> Iterator[str]:
    if is_engine and judge.fp32_engine:
        yield "onnxruntime cannot run your model, so its fp32 engine stands for it. Only rounding is checked."
    elif judge.caveat:
        yield judge.caveat
    if draws(judge.original.graph):
        yield "Both sides got the same noise. The delivered model still draws its own."
        if is_engine:
            yield "The engine was checked through a twin that takes the noise as an input."
    if steps := judge.sets.most_steps:
        yield f"The decoder ran for {steps + 1} steps, with its own cache fed back."


def fp32_nodes(case: Candidate, steps: Sequence[FixStep], plans: Sequence[Fp32Plan]) -> list[tuple[str, Fp32Reason]]:
    """By name, in the order of the model."""
    reasons = dict[str, Fp32Reason]()
    for plan in plans:
        reasons |= plan.reasons
    to_build = {node.name for step in steps if step.cure == "fp32_to_build" for node in step.nodes}
    keys = case.fp32_nodes.intersection(touching_types(case.graph, SUFFIXES))
    nodes = [
        node
        for node in all_nodes(case.graph.nodes)
        if node_key(node) in keys and not (bodies(node) or is_op(node, "Cast"))
    ]
    reasons.update((node_key(node), "build") for node in nodes if node_label(node) in to_build)
    by_a_rewrite: Fp32Reason = "rewrite"
    return [(node_label(node), reasons.get(node_key(node), by_a_rewrite)) for node in nodes]
