"""The first failing case: the whole model, or the part that a log blames."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from onnx import helper

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab, Trial
from trtbisect.builders.base import Builder, Outcome
from trtbisect.failure.identity import cause_key
from trtbisect.failure.model import Failure
from trtbisect.graph.cut import cut
from trtbisect.graph.locality import Locality
from trtbisect.graph.protos import all_names, all_nodes, called_functions, copied
from trtbisect.strategies.blame import blame_in, grown
from trtbisect.strategies.isolate import Isolation, same_fault


def build_whole(
    isolation: Isolation,
    model: Candidate,
    path: Path | None = None,
    started: Future[Outcome] | None = None,
    when_idle: Callable[[], None] | None = None,
) -> Trial:
    """Builds the model, and meanwhile searches it with the other jobs. `path` and `started` are as in Lab.submit."""
    lab = isolation.lab
    verbose = lab.toolchain.is_worth_verbose(model.settings)
    baseline = lab.submit(model, lab.timeout, verbose=verbose, path=path, started=started)
    scouted = None
    if lab.jobs > 1 and not baseline.future.done():
        scouted = isolation.scout(model, baseline)
        if when_idle and not baseline.future.done():
            when_idle()
    trial = lab.result(baseline)
    if scouted and not (trial.failure and same_fault(scouted, trial.failure, model)):
        lab.abandon(but="canary")
    for repeat in range(1, isolation.repeats):
        if trial.failure is None:
            trial = lab.result(lab.submit(model, lab.timeout, attempt=f"repeat {repeat}", verbose=verbose, path=path))
    return trial


def blamed_part(lab: Lab, model: Candidate, logged: Failure) -> tuple[Candidate, Trial] | None:
    """A part of the model that fails as the log says. A log without a telling cause could match the wrong fault."""
    graph, blame = model.graph, blame_in(model.graph, logged)
    seeds = blame.named or blame.ends
    if not seeds or logged.weak or logged.cause_missing:
        return None
    region = cut(graph, Locality(graph).supported(blame.region), idle=False)
    names = all_names(graph.model.graph)
    for part in filter(None, chain(islice(grown(graph, seeds), 5), [region])):
        case = model.with_graph(part)
        trial = lab.build(case)
        if trial.failure and cause_key(trial.failure, names) == cause_key(logged, names):
            return case, replace(trial, failure=replace(trial.failure, layer=logged.layer or trial.failure.layer))
    return None


def with_plugin_types(model: Candidate, path: Path, builder: Builder) -> Candidate:
    """Declares the outputs of plugins, which ONNX cannot infer, as TensorRT's parser sees them."""
    graph = model.graph
    operators = {(node.domain, node.op_type): node for node in all_nodes(graph.nodes)}
    custom = {
        key for key, node in operators.items() if not graph.schema(node) and not called_functions(graph.model, [node])
    }
    if not custom:
        return model
    parsed = builder.parsed_tensors(path, replace(model.settings, fp16=False, bf16=False))
    declared = copied(graph.model)
    declared.graph.value_info.extend(
        helper.make_tensor_value_info(name, tensor.elem_type, [None if dim < 0 else dim for dim in tensor.dims])
        for node in graph.nodes
        if (node.domain, node.op_type) in custom
        for name in node.output
        if (tensor := parsed.get(name)) and name not in graph.outputs and name not in graph.declared
    )
    return model.with_graph(graph.derive(declared))
