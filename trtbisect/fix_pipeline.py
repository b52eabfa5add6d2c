"""`trtbisect fix` in order: freeze, repair, compare, deliver."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from onnx import TensorProto

from trtbisect.builders.base import Builder
from trtbisect.errors import EnvironmentFault
from trtbisect.files import Json
from trtbisect.findings import Findings, FixStep, Obstacle, Repaired
from trtbisect.fixes.bugs import write_bug
from trtbisect.fixes.chain_check import check_chain
from trtbisect.fixes.comparisons import Comparisons
from trtbisect.fixes.loop import Repair
from trtbisect.fixes.staging import NoVerdict, Staging
from trtbisect.graph.freeze import frozen, read_frozen_values
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, is_op
from trtbisect.graph.unsigned_weights import with_unsigned_weights
from trtbisect.opening import open_job
from trtbisect.options import Options
from trtbisect.report.fix_report import write_fix_report
from trtbisect.report.folder import Folder, record_bug
from trtbisect.report.repro_files import save_model
from trtbisect.results.equivalence import Agreement
from trtbisect.text import counted
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.meter import Meter, OutOfTime

_MISREAD = "TensorRT may read this model's uint8 Q/DQ as int8, with only a warning. Check the engine with --accuracy."
_SATURATES = (
    "The results were compared in exact integer arithmetic. On an x86 processor without VNNI, onnxruntime's own "
    "products of uint8 and int8 saturate, and there the original gives other results."
)
_RESUME = "The same command resumes from here."


class FixPipeline:
    def __init__(self, options: Options, builder: Builder, meter: Meter, folder: Folder) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._result, self._note = Repaired(), self._findings.notes.append
        self._repair: Repair | None = None

    def run(self) -> Json:
        with ExitStack() as stack:
            try:
                self._work(stack)
            except EnvironmentFault as fault:
                self._findings.status, self._findings.environment_fault = "environment", str(fault)
                if self._repair:
                    self._repair.staging.isolation.trials.forget_failures(fault)
            except NoVerdict as doubt:
                self._stop(str(doubt))
            except OutOfTime:
                self._stop("The budget ran out.")
            except KeyboardInterrupt:
                self._stop("The run was interrupted.")
                self._report()
                raise
            return self._report()

    def _work(self, stack: ExitStack) -> None:
        options, result = self._options, self._result
        opened = open_job(options, self._builder, self._meter, self._folder, self._findings, stack)
        trials, self._findings.original = opened.isolation.trials, opened.source
        start = self._with_frozen_inputs(opened.source)
        if not trials.journal.is_empty():
            opened.isolation.machine.require_healthy()
        staging = Staging(opened.isolation, self._folder.work / "result")
        comparisons = Comparisons(trials.runtime, opened.given, self._folder.private / "comparisons.json")
        self._repair = repair = Repair(start, staging, comparisons, result, options.approximate, options.split)
        builds = repair.run() and self._stages_hold(repair)
        if builds and _quantizes_to_uint8(repair.case.graph):
            self._note(_MISREAD)
        if builds and not result.steps and not result.remaining:
            result.status = "builds"
            self._folder.set_results_aside()
            return
        with self._meter.during("comparing"):
            result.deviation = self._overall(start, repair).deviation
        if result.steps and with_unsigned_weights(start.graph) is not start.graph.model:
            self._note(_SATURATES)
        self._folder.set_results_aside()
        if builds and (options.split or not result.remaining):
            result.status = "split" if result.remaining else "fixed"
            result.stages = staging.deliver(repair.case, self._folder.root)
        else:
            self._keep_partial(repair)
            if builds:
                self._suggest_split(repair)
        self._write_bugs(repair)

    def _with_frozen_inputs(self, source: Candidate) -> Candidate:
        values = read_frozen_values(source.graph, self._options.freeze)
        for name, array in values.items():
            shown = ", ".join(map(str, array.reshape(-1)[:8])) + ", ..." * (array.size > 8)
            self._result.steps.append(FixStep(f"Make the input {name} the constant {shown}.", "--freeze", [], True))
        return source.with_graph(frozen(source.graph, values)) if values else source

    def _stages_hold(self, repair: Repair) -> bool:
        """Whether the stages, if there are any, give the model's results. Those that misjudge a size are made anew."""
        staging, runtime = repair.staging, repair.staging.isolation.trials.runtime
        while staging.outside:
            pieces = staging.pieces(repair.case)
            if not any(piece.in_tensorrt for piece in pieces):
                self._note("No split helps: every node would be left to onnxruntime.")
                return False
            with self._meter.during("comparing"):
                agreement, misfits = check_chain(runtime, repair.case.graph, pieces, repair.comparisons.given)
            if not misfits:
                if agreement.same is False:
                    self._note("No split is offered: its stages did not give the model's results.")
                elif agreement.same is None and self._options.split:
                    self._note("The stages could not be compared: onnxruntime does not run the model repeatably.")
                return agreement.same is not False
            staging.unbounded |= misfits
            if not repair.run():
                return False
        return True

    def _overall(self, start: Candidate, repair: Repair) -> Agreement:
        steps, case = self._result.steps, repair.case
        if repair.staging.isolation.trials.toolchain.needs_rewrite(case.settings):  # The file is in half precision.
            start = start.with_settings(replace(start.settings, fp16=False, bf16=False))
        elif len(steps) == 1 and steps[0].deviation is not None:
            return Agreement(deviation=steps[0].deviation)
        if repair.case.graph.shapes != start.graph.shapes:  # The model may not run at the shapes that it had.
            start = start.with_graph(start.graph.derive(start.graph.model, repair.case.graph.shapes.values()))
        agreement = repair.comparisons.between(start, repair.case, to_the_end=True)
        if agreement.same is False and self._result.is_exact:
            self._result.drifts = True
            self._note("Each step keeps the results up to rounding, but all of them and the precision do not.")
        return agreement

    def _suggest_split(self, repair: Repair) -> None:
        pieces = repair.staging.pieces(repair.case)
        left = sum(piece.case.graph.node_count for piece in pieces if not piece.in_tensorrt)
        built = counted(sum(piece.in_tensorrt for piece in pieces), "TensorRT stage")
        self._result.split_offer = (
            f"--split leaves {counted(left, 'node')} to onnxruntime, and the rest builds in {built}."
        )

    def _keep_partial(self, repair: Repair) -> None:
        if self._result.steps:
            case = repair.staging.isolation.trials.lowered(repair.case)
            save_model(case, self._folder.root / "partial.onnx")
            self._result.partial = case.settings

    def _write_bugs(self, repair: Repair) -> None:
        """Nothing that goes wrong here may cost the user the model."""
        for number, bug in enumerate(repair.bugs, 1):
            try:
                with self._meter.during("report"):
                    trials = repair.staging.isolation.trials
                    self._result.bugs.append(
                        write_bug(bug, number, self._findings, self._folder, trials, self._options)
                    )
            except (OutOfTime, EnvironmentFault):
                self._note(f"The run ended before the bundle of a TensorRT bug was written. {_RESUME}")
            except Exception:
                self._note(record_bug(self._folder, "the bundle of a TensorRT bug"))

    def _stop(self, reason: str) -> None:
        self._builder.close()
        if self._result.status != "blocked":
            return
        failed = self._repair and self._repair.failed
        cause = failed.failure.cause if failed else reason
        self._result.remaining = [
            *self._result.remaining,
            Obstacle(cause, "What was not looked into", [], "unknown", f"{reason} {_RESUME}"),
        ]
        self._folder.set_results_aside()
        if self._repair:
            self._keep_partial(self._repair)

    def _report(self) -> Json:
        if self._findings.toolchain:
            self._findings.toolchain = self._builder.toolchain()  # Some warnings appear only after a build.
        return write_fix_report(self._findings, self._result, self._meter, self._folder)


def _quantizes_to_uint8(graph: Graph) -> bool:
    quantized = (node.output[0] for node in all_nodes(graph.nodes) if is_op(node, "QuantizeLinear"))
    return any(graph.facts[name].elem_type == TensorProto.UINT8 for name in quantized)
