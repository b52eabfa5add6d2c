"""The main job in order: baseline, reduce, diagnose, report."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.journal import Journal
from trtbisect.bisect.lab import Lab, OutOfTime, Trial
from trtbisect.bisect.meter import Meter
from trtbisect.builders.base import Builder, Outcome
from trtbisect.diagnose.machine import MachineCheck
from trtbisect.diagnose.rewrite_check import check_precision, precision_of
from trtbisect.errors import EnvironmentFault
from trtbisect.graph.loader import load_graph
from trtbisect.graph.runtime import Runtime
from trtbisect.graph.weights import WeightStore
from trtbisect.options import Options
from trtbisect.report.document import Json
from trtbisect.report.findings import Findings
from trtbisect.report.folder import Folder
from trtbisect.report.results import Results
from trtbisect.settings.releases import size_warnings
from trtbisect.strategies.baseline import blamed_part, build_whole, with_plugin_types
from trtbisect.strategies.isolate import Isolation, Repro
from trtbisect.strategies.other_faults import other_faults
from trtbisect.strategies.precision import as_built

HeadStart = Future[Future[Outcome] | None]
"""Gives the build of the user's file if one was started before the model was read."""


class Pipeline:
    def __init__(self, options: Options, builder: Builder, meter: Meter, folder: Folder, head_start: HeadStart) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._head_start = head_start
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._note = self._findings.notes.append
        self._results = Results(folder, self._findings, meter, builder)

    def run(self) -> Json:
        with ExitStack() as stack:
            try:
                self._investigate(stack)
            except EnvironmentFault as fault:
                self._findings.status, self._findings.environment_fault = "environment", str(fault)
                self._results.withdraw()
                self._examine_machine()
            except OutOfTime:
                self._stop("The budget ran out")
            except KeyboardInterrupt:
                self._stop("Interrupted")
                self._results.write_report()
                raise
            return self._results.write_report()

    def _investigate(self, stack: ExitStack) -> None:
        findings = self._findings
        runtime = stack.enter_context(closing(Runtime()))
        runtime.start()
        source = self._load()
        threading.Thread(target=_prepare_report, daemon=True).start()
        findings.original = original = as_built(source, self._builder.toolchain())
        findings.precision = precision_of(source, original, findings.notes)
        self._meter.count_nodes(original.graph.node_count)
        lab = stack.enter_context(closing(self._open_lab(source, original, runtime)))
        isolation, machine = Isolation(lab, runtime, self._options.repeat), MachineCheck(lab, original)

        start, baseline = self._baseline(isolation, machine, source, original)
        if baseline.failure is None:
            self._conclude_without_failure(baseline.outcome)
            return
        findings.failure = baseline.failure
        machine.suspect(baseline.failure)
        if baseline.failure.kind in ("cuda-fault", "gpu-memory"):
            self._examine_machine()

        def on_improvement(repro: Repro) -> None:
            machine.control(repro.failure)
            self._results.checkpoint(repro)

        self._results.checkpoint(Repro(start, baseline.failure))
        repro = isolation.isolate(start, baseline, on_improvement, self._results.save_case)
        machine.require_healthy(baseline.failure)
        # A crash or a hang names its layer only in a verbose log, and the repro's always is one.
        findings.failure = replace(baseline.failure, layer=baseline.failure.layer or repro.failure.layer)
        findings.precision = check_precision(findings.precision, lab, source, repro, findings.notes)
        if not repro.confirmed:
            self._note("The repro did not fail the same way in a fresh process, so do not rely on it.")
        elif not (findings.precision and findings.precision.rewrite_at_fault):
            findings.status = "reduced"
        self._results.record(repro)
        if findings.status == "reduced":
            self._follow_up(isolation, source, original, repro)

    def _load(self) -> Candidate:
        """Reads the model before asking the builder for anything, so that bad input is reported as such."""
        options, findings = self._options, self._findings
        graph, notes = load_graph(options.model, WeightStore(self._folder.work), options.flags.settings.shapes)
        findings.toolchain = toolchain = self._builder.toolchain()
        settings, builder_notes = self._builder.accept(options.flags.settings)
        pasted = options.flags.model is not None
        findings.notes += [
            *size_warnings(
                options.flags.written_sizes, toolchain.version if toolchain.product == "TensorRT" else None, pasted
            ),
            *builder_notes,
            *notes,
        ]
        source = with_plugin_types(Candidate.of(graph, settings), options.model, self._builder)
        findings.settings = source.settings
        if options.anonymize:
            self._folder.clear_bundle()
        return source

    def _open_lab(self, source: Candidate, original: Candidate, runtime: Runtime) -> Lab:
        options, builder = self._options, self._builder
        criteria: object = (options.fail_regex, options.fail_codes)
        if options.goal == "run" and not options.trtexec:
            from trtbisect.diagnose.running import RunningBuilder

            self._results.builder = builder = running = RunningBuilder(
                builder, options, source.graph, original, runtime
            )
            self._findings.notes += running.notes
            criteria = running.criteria
        jobs = options.jobs or builder.default_jobs()
        return Lab(builder, Journal(self._folder.journal), self._meter, jobs, options.timeout, options.goal, criteria)

    def _baseline(
        self, isolation: Isolation, machine: MachineCheck, source: Candidate, original: Candidate
    ) -> tuple[Candidate, Trial]:
        options = self._options
        with self._meter.during("baseline"):
            if options.logged_failure:
                if found := blamed_part(isolation.lab, original, options.logged_failure):
                    self._note("The nodes that the log blames fail as it says; the full model was not built.")
                    return found
                self._note("The log's blame did not reproduce its failure, so the full model was built.")
            path = options.model if original is source and not options.check else None
            return original, build_whole(isolation, original, path, self._head_start.result(), machine.use_idle_time)

    def _conclude_without_failure(self, outcome: Outcome) -> None:
        options = self._options
        if outcome.inconclusive and not options.check:
            self._note("The full model's build gave no verdict. Run `trtbisect doctor`, and try again.")
            return
        self._findings.status = "builds"
        if outcome.inconclusive:
            self._note("The command did fail, but not in the way that --fail-regex or --fail-code says.")
        elif options.goal == "run":
            matches = ", and its outputs match onnxruntime's" if options.accuracy else ""
            self._note(f"The engine also loads and runs{matches}.")

    def _follow_up(self, isolation: Isolation, source: Candidate, original: Candidate, repro: Repro) -> None:
        """What comes after a confirmed repro. The bundle is written even when the budget ends the rest."""
        from trtbisect.report.bundle import write_bundle

        options, findings, lab = self._options, self._findings, isolation.lab
        try:
            if options.all_faults:
                for number, other in other_faults(isolation, original, repro, self._results.save_case, self._note):
                    self._results.record(other, number)
            if options.workarounds:
                from trtbisect.diagnose.workarounds import diagnose

                diagnose(findings, isolation, self._folder, source)
        except OutOfTime:
            lab.abandon()
            self._note("The budget ran out after the repro was confirmed. The same command resumes with the rest.")
        with self._meter.during("report"):
            write_bundle(findings, self._folder, lab, isolation.runtime, self._meter, anonymize=options.anonymize)

    def _examine_machine(self) -> None:
        from trtbisect.diagnose.doctor import machine_findings

        if not self._options.check:  # Its command may build anywhere.
            self._findings.machine = machine_findings(self._findings.toolchain)

    def _stop(self, reason: str) -> None:
        """Ends the builds under way, and gives the best case so far its own weights."""
        self._builder.close()
        findings = self._findings
        if findings.status == "reduced":
            self._note(f"{reason} after the repro was confirmed. The same command resumes with the rest.")
            return
        self._note(f"{reason} before a repro was confirmed. The same command resumes from here.")
        if findings.repro:
            findings.repro = replace(findings.repro, minimal=False)
            self._results.save_case(findings.repro.case)


def _prepare_report() -> None:
    """Uses time that would go to waiting for builds."""
    from trtbisect.report.bundle import prepare

    prepare()
