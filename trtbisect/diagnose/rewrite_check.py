"""Whether a failure needs reduced precision, and whether trtbisect's own rewrite is to blame for it."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab
from trtbisect.graph.precision import count_typed, widen
from trtbisect.graph.protos import all_nodes, is_op, node_key
from trtbisect.report.findings import Precision
from trtbisect.strategies.isolate import Repro, same_fault


def precision_of(source: Candidate, built: Candidate, notes: list[str]) -> Precision | None:
    settings = source.settings
    if not (settings.fp16 or settings.bf16):
        return None
    name = "fp16" if settings.fp16 else "bf16"
    if built is source:
        return Precision(name, "flag")
    if settings.fp16 and settings.bf16:
        notes.append("A strongly typed model has one precision: it was rewritten to fp16, not bf16.")
    if not settings.fp16 and not count_typed(built.graph, TensorProto.BFLOAT16):
        notes.append("No operator of this model's opset takes bf16, so the rewrite changed nothing.")
    return Precision(name, "rewrite")


def check_precision(
    precision: Precision | None, lab: Lab, source: Candidate, repro: Repro, notes: list[str]
) -> Precision | None:
    if precision is None or not repro.confirmed:
        return precision
    case = repro.case
    if precision.method == "flag":
        return replace(precision, needed=case.settings.fp16 or case.settings.bf16)
    with lab.meter.during("precision"):
        in_fp32 = lab.build(case.with_graph(widen(case.graph, interface=True))).failure
    if in_fp32 and same_fault(in_fp32, repro.failure, case):
        return replace(precision, needed=False)
    own = {node_key(node) for node in all_nodes(source.graph.nodes)}
    only_added_casts = all(is_op(node, "Cast") and node_key(node) not in own for node in all_nodes(case.graph.nodes))
    at_fault = only_added_casts or (case.graph.faults > 0 and source.graph.faults == 0)
    if at_fault:
        notes.append(
            f"This failure comes from trtbisect's own {precision.name} rewrite, not from your model. "
            f"Convert the model with another tool, and run again on the result without --{precision.name}."
        )
    return replace(precision, needed=True, rewrite_at_fault=at_fault)
