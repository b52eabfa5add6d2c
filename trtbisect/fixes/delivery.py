"""What is said of the files that the user gets: how they were checked, and which nodes stay in fp32."""

from __future__ import annotations

from collections.abc import Sequence

from trtbisect.findings import Checked, FixStep, Fp32Reason
from trtbisect.fixes.accuracy import AccuracyStep
from trtbisect.graph.precision import SUFFIXES
from trtbisect.graph.protos import all_nodes, bodies, is_op, node_key
from trtbisect.precision.nodes import touching_types
from trtbisect.report.labels import node_label
from trtbisect.results.judge import Judge, rounds
from trtbisect.results.measure import Comparison
from trtbisect.text import counted
from trtbisect.trials.candidate import Built, Candidate

_OUTSIDE_THE_RANGE = "the values of a shape input are not in its range, or your model gives no numbers for them."
_NEEDS_REAL_INPUTS = (
    "Random inputs often hide an overflow. Do not trust this result before you have run it with real inputs: "
    "add --load-inputs FILE."
)


def deciding(stages: Sequence[Built], on_cpu: Comparison, on_engine: Comparison) -> Comparison:
    """The engine has the last word, unless rounding on the CPU shows an error that its next build may have."""
    is_luck = on_engine.passed and on_cpu.passed is False and rounds(stages)
    return on_engine if on_engine.gaps and not is_luck else on_cpu


def checked(
    judge: Judge, stages: Sequence[Built], comparison: Comparison, on_engine: Comparison, why_not_run: str
) -> Checked:
    is_engine = comparison.runner == "engine"
    outputs, tolerance = comparison.outputs, judge.tolerance(stages, is_engine)
    defaults = judge.default_tolerances(stages, is_engine)
    if on_engine.reason and not on_engine.gaps:
        why_not_run = f"The engine ran, but was not compared: {on_engine.reason}"
    if not outputs:
        return Checked(tolerance=tolerance, summary=comparison.sentence())
    inputs = f"{counted(comparison.own_inputs, 'set')} of your inputs" if comparison.own_inputs else "random inputs"
    how = "in onnxruntime, with half precision simulated" if rounds(stages) else "in onnxruntime"
    lines = [comparison.sentence(), f"Compared {'with the engine' if is_engine else how}, on {inputs}."]
    if on_engine.gaps and not is_engine:
        lines.append("This engine was right, but the next build may choose other precisions.")
    elif why_not_run:
        lines.append(why_not_run)
    if comparison.own_inputs < len(judge.own):
        reason = comparison.reason or _OUTSIDE_THE_RANGE
        lines.append(f"{counted(len(judge.own) - comparison.own_inputs, 'set')} could not be used: {reason}")
    if rounds(stages) and not comparison.own_inputs:
        lines.append(_NEEDS_REAL_INPUTS)
    return Checked(
        comparison.runner,
        comparison.own_inputs,
        tolerance,
        {name: (gap.deviation, gap.tolerance) for name, gap in outputs.items()},
        bool(comparison.passed) and all(gap.deviation <= defaults[name] for name, gap in outputs.items()),
        "\n".join(lines),
    )


def fp32_nodes(
    case: Candidate, steps: Sequence[FixStep], searches: Sequence[AccuracyStep]
) -> list[tuple[str, Fp32Reason]]:
    """By name, in the order of the model."""
    reasons = dict[str, Fp32Reason]()
    for search in searches:
        reasons |= search.reasons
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
