"""The main job in order: baseline, reduce, diagnose, report."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing
from dataclasses import replace

from trtbisect.builders.base import Builder, Outcome
from trtbisect.errors import EnvironmentFault
from trtbisect.files import Json
from trtbisect.findings import Findings
from trtbisect.fixes.precision_check import check_precision, precision_of
from trtbisect.graph.loader import load_graph
from trtbisect.graph.weights import WeightStore
from trtbisect.isolate.baseline import blamed_part, build_whole
from trtbisect.isolate.isolation import Isolation
from trtbisect.isolate.machine_check import MachineCheck
from trtbisect.isolate.other_faults import other_faults
from trtbisect.isolate.repro import Repro
from trtbisect.options import Options
from trtbisect.report.folder import Folder
from trtbisect.report.results import Results
from trtbisect.settings.releases import size_warnings
from trtbisect.trials.canaries import require_sound_machine
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.head_start import HeadStart
from trtbisect.trials.journal import Journal
from trtbisect.trials.lowering import lowered, prepare
from trtbisect.trials.meter import Meter, OutOfTime
from trtbisect.trials.runtime import Runtime
from trtbisect.trials.scheduler import Trials
from trtbisect.trials.verdict import ANY_FAILURE, Trial


class Pipeline:
    def __init__(self, options: Options, builder: Builder, meter: Meter, folder: Folder, head_start: HeadStart) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._head_start = head_start
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._note = self._findings.notes.append
        self._results = Results(folder, self._findings, meter, builder.toolchain)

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
        runtime = stack.enter_context(closing(Runtime(self._meter)))
        runtime.start()
        source = self._load()
        threading.Thread(target=_prepare_report, daemon=True).start()
        # The search cuts the lowered model, so that the Casts which lowering adds are reduced like any node.
        findings.original = original = lowered(source, self._builder.toolchain())
        findings.precision = precision_of(source.settings, self._builder.toolchain(), original.graph, findings.notes)
        self._meter.count_nodes(original.graph.node_count)
        trials = stack.enter_context(closing(self._open_trials(original, runtime)))
        isolation, machine = Isolation(trials, self._options.repeat), MachineCheck(trials, original)

        start, baseline = self._baseline(isolation, machine, original)
        findings.failure = baseline.machine_fault or ANY_FAILURE.met_by(baseline)
        require_sound_machine(baseline)
        if not (failure := findings.failure):
            self._conclude_without_failure(baseline.outcome)
            return
        machine.suspect(failure)
        if failure.kind in ("cuda-fault", "gpu-memory"):
            self._examine_machine()

        def on_improvement(repro: Repro) -> None:
            machine.control(repro.failure)
            self._results.checkpoint(repro)

        self._results.checkpoint(Repro(start, failure))
        repro = isolation.isolate(start, baseline, on_improvement, self._results.save_case)
        machine.require_healthy(failure)
        # A crash or a hang names its layer only in a verbose log, and the repro's always is one.
        findings.failure = replace(failure, layer=failure.layer or repro.failure.layer)
        findings.precision = check_precision(findings.precision, trials, source, repro, findings.notes)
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
        source, builder_notes = prepare(graph, options.flags.settings, self._builder)
        classic = toolchain.version if toolchain.product == "TensorRT" else None
        findings.notes += size_warnings(options.flags.written_sizes, classic, pasted=options.flags.model is not None)
        findings.notes += [*builder_notes, *notes]
        findings.settings = source.settings
        if options.anonymize:
            self._folder.clear_bundle()
        return source

    def _open_trials(self, original: Candidate, runtime: Runtime) -> Trials:
        options, builder = self._options, self._builder
        criteria: object = (options.fail_regex, options.fail_codes)
        check = None
        if options.goal == "run" and not options.trtexec:
            from trtbisect.accuracy.engine_run import EngineRun

            check = EngineRun(builder, options, original, runtime)
            self._findings.notes += check.notes
            self._results.save_values, criteria = check.save_values, check.criteria
        journal, jobs = Journal(self._folder.journal), options.jobs or builder.default_jobs()
        return Trials(builder, journal, runtime, self._meter, jobs, options.timeout, options.goal, criteria, check)

    def _baseline(self, isolation: Isolation, machine: MachineCheck, original: Candidate) -> tuple[Candidate, Trial]:
        options = self._options
        with self._meter.during("baseline"):
            if options.logged_failure:
                if found := blamed_part(isolation.trials, original, options.logged_failure):
                    self._note("The nodes that the log blames fail as it says; the full model was not built.")
                    return found
                self._note("The log's blame did not reproduce its failure, so the full model was built.")
            return original, build_whole(isolation, original, self._head_start.result(), machine.use_idle_time)

    def _conclude_without_failure(self, outcome: Outcome) -> None:
        options = self._options
        if not (outcome.passed or options.check):
            self._note("The full model's build gave no verdict. Run `trtbisect doctor`, and try again.")
            return
        self._findings.status = "builds"
        if not outcome.passed:
            self._note("The command did fail, but not in the way that --fail-regex or --fail-code says.")
        elif options.goal == "run":
            matches = ", and its outputs match onnxruntime's" if options.accuracy else ""
            self._note(f"The engine also loads and runs{matches}.")

    def _follow_up(self, isolation: Isolation, source: Candidate, original: Candidate, repro: Repro) -> None:
        """What comes after a confirmed repro. The bundle is written even when the budget ends the rest."""
        from trtbisect.sharing.bundle import write_bundle

        options, findings, trials = self._options, self._findings, isolation.trials
        try:
            if options.all_faults:
                for number, other in other_faults(isolation, original, repro, self._results.save_case, self._note):
                    self._results.record(other, number)
            if options.workarounds:
                from trtbisect.fixes.workarounds import diagnose

                diagnose(findings, isolation, self._folder, source, ())
        except OutOfTime:
            trials.abandon()
            self._note("The budget ran out after the repro was confirmed. The same command resumes with the rest.")
        with self._meter.during("report"):
            write_bundle(findings, self._folder, trials, anonymize=options.anonymize)

    def _examine_machine(self) -> None:
        from trtbisect.doctor.checkup import machine_findings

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
    import trtbisect.sharing.bundle  # noqa: F401
    from trtbisect.report.contents import compile_templates

    compile_templates()
