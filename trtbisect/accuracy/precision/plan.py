"""The nodes that stay in fp32 for the sake of the results, the author's among them, and what to say of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx import TensorProto

from trtbisect.accuracy.judge import Judge, rounds
from trtbisect.accuracy.precision.nodes import FloatNodes, kept_in_fp32
from trtbisect.accuracy.precision.reasons import fp32_groups, sentences, why_in_fp32
from trtbisect.accuracy.precision.search import Deliver, Fp32Choice, choose_fp32_nodes
from trtbisect.accuracy.rounding import has_halves
from trtbisect.accuracy.tolerance import uses_tf32
from trtbisect.builders.base import Toolchain
from trtbisect.graph.bodies import inline_functions
from trtbisect.graph.facts import OPT
from trtbisect.graph.precision import HALVES, count_typed, widen
from trtbisect.graph.protos import is_op
from trtbisect.graph.work import operations
from trtbisect.report.findings import Fp32Reason
from trtbisect.support.text import counted
from trtbisect.trials.candidate import Candidate

NO_TF32 = "Turned off TF32, which rounds the matrix products that are in fp32."
_TF32_AT_MOST = 1 / 3
"""Of the limits. Half precision needs the rest."""
_LEAST_LEFT_IN_HALF = 1 / 4
"""Of the work in matrix products."""


@dataclass(frozen=True)
class Fp32Plan:
    before: Candidate
    """With all in half precision that can be."""
    after: Candidate
    choice: Fp32Choice | None
    """None if nothing could be compared."""
    reasons: dict[str, Fp32Reason]
    """By the key of each node that it keeps in fp32."""
    sentence: str = ""
    """Empty if the results needed no node in fp32, or none helps."""
    cause: str = ""
    first_reason: str = ""
    """In a sentence."""


def plan_fp32(
    case: Candidate, judge: Judge, deliver: Deliver, toolchain: Toolchain, margin: float = 1
) -> Fp32Plan | None:
    """None if nothing is rounded. Where half precision is written into the model, that spares the author's fp32."""
    if not rounds(deliver(case)):
        return None
    converts = toolchain.needs_rewrite(case.settings)
    inlined = inline_functions(case.graph) if case.graph.model.functions else None
    before = replace(case.with_graph(inlined) if inlined else case, drops_casts=True)
    nodes = FloatNodes(before)
    # In a model that is all fp32, such a Cast is only a hint. The search finds out whether it is needed, and why.
    own, hinted = nodes.after_casts_from(HALVES), nodes.after_casts_from([TensorProto.FLOAT])
    if converts:
        before = kept_in_fp32(before, own)
    turns_off_tf32 = _tf32_is_in_the_way(before, judge, deliver, margin)
    choice = choose_fp32_nodes(without_tf32(before) if turns_off_tf32 else before, judge, deliver, margin)
    reasons: dict[str, Fp32Reason] = dict.fromkeys(own | hinted, "author")
    if not (choice and choice.keys):
        return Fp32Plan(before, kept_in_fp32(before, hinted) if converts else case, choice, reasons)
    groups = fp32_groups(choice)
    reasons |= {key: group.reason for group in groups for key in group.keys}
    precision = half_name(case)
    lines = sentences(choice, groups, precision)
    if extra := [key for key in hinted - choice.keys if not is_op(nodes.by_key[key], "Cast")]:
        lines.insert(
            len(groups), f"Your model asks for fp32 with Casts. Kept {counted(len(extra), 'more node')} in fp32."
        )
    after = kept_in_fp32(before, reasons)
    if turns_off_tf32 and any(map(choice.nodes.is_product, choice.keys)):
        after = without_tf32(after)
        lines.append(NO_TF32)
    cause = f"All in {precision}: {choice.before.sentence()}"
    return Fp32Plan(before, after, choice, reasons, "\n".join(lines), cause, why_in_fp32(groups[0], precision))


def coarser(plan: Fp32Plan) -> Iterator[Fp32Plan]:
    """All from the first node in fp32 to the last, if that leaves enough. Otherwise the gaps without a product."""
    if not (plan.choice and plan.choice.keys):
        return
    nodes, kept = plan.choice.nodes, plan.choice.keys
    work = {key: operations(nodes.graph, nodes.by_key[key], OPT) for key in nodes.narrow if nodes.is_product(key)}
    places = [place for place, key in enumerate(nodes.narrow) if key in kept]
    more = set(nodes.narrow[places[0] : places[-1]]) - kept
    if sum(work[key] for key in work.keys() - more - kept) < _LEAST_LEFT_IN_HALF * sum(work.values()):
        gaps = nodes.connected(key for key in nodes.narrow if key not in kept)
        more = {key for keys in gaps if work.keys().isdisjoint(keys) for key in keys}
    # Nodes that touch none in fp32 would only add borders. On 8.5, pins on T5's position buckets changed its results.
    more = {key for keys in nodes.connected(kept | more) if not kept.isdisjoint(keys) for key in keys} - kept
    if more:
        reasons: dict[str, Fp32Reason] = dict.fromkeys(more, "border")
        sentence = f"{plan.sentence}\nKept {counted(len(more), 'more node')} in fp32, for fewer changes of precision."
        yield replace(plan, after=kept_in_fp32(plan.after, more), reasons=reasons | plan.reasons, sentence=sentence)


def half_name(case: Candidate) -> str:
    is_fp16 = case.settings.fp16 or (not case.settings.bf16 and count_typed(case.graph, TensorProto.FLOAT16))
    return "fp16" if is_fp16 else "bf16"


def without_halves(case: Candidate) -> Candidate:
    wide = case.with_graph(widen(case.graph)) if has_halves(case.graph) else case
    return wide.with_settings(replace(wide.settings, fp16=False, bf16=False))


def without_tf32(case: Candidate) -> Candidate:
    return case.with_settings(replace(case.settings, no_tf32=True))


def _tf32_is_in_the_way(case: Candidate, judge: Judge, deliver: Deliver, margin: float) -> bool:
    if not any(map(uses_tf32, deliver(case))) or (margin == 1 and judge.compare(deliver(case), stop_above=1).has_room):
        return False
    return margin > 1 or judge.compare(deliver(without_halves(case)), stop_above=_TF32_AT_MOST).excess > _TF32_AT_MOST
