"""The main job in order: baseline, reduce, diagnose, report."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trtbisect.bisect.baseline import blamed_part, build_whole
from trtbisect.bisect.isolation import Isolation
from trtbisect.bisect.machine_check import MachineCheck
from trtbisect.bisect.other_faults import other_faults
from trtbisect.bisect.repro import Repro
from trtbisect.builders.base import Builder
from trtbisect.builders.process import last_line
from trtbisect.diagnosis.precision_check import check_precision, precision_of
from trtbisect.jobs.options import Options
from trtbisect.jobs.preparation import PreparedJob, prepare_job
from trtbisect.report.findings import Findings
from trtbisect.report.folder import Folder, record_bug
from trtbisect.report.labels import named_nodes
from trtbisect.report.results import Results
from trtbisect.support.errors import EnvironmentFault, InputError
from trtbisect.support.files import Json
from trtbisect.support.text import counted
from trtbisect.trials.canaries import require_sound_machine
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.head_start import HeadStart
from trtbisect.trials.meter import Meter, OutOfTime
from trtbisect.trials.runner import EngineCheck
from trtbisect.trials.scheduler import Trials
from trtbisect.trials.verdict import ANY_FAILURE, Trial

if TYPE_CHECKING:
    from trtbisect.jobs.wrong_results import RunningBaseline
    from trtbisect.repair.workarounds import Workarounds

_OUT_OF_TIME = "The budget ran out after the repro was confirmed. The same command resumes with the rest."


class Pipeline:
    def __init__(self, options: Options, builder: Builder, meter: Meter, folder: Folder, head_start: HeadStart) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._head_start = head_start
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._findings.captured, self._note = options.captured, self._findings.notes.append
        self._running: RunningBaseline | None = None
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
        options, findings = self._options, self._findings
        job = prepare_job(options, self._builder, self._meter, self._folder, findings, stack)
        threading.Thread(target=_prepare_report, daemon=True).start()
        if options.anonymize and (self._folder.root / "bundle.zip").exists() and not self._folder.name_map.exists():
            self._results.make_room()  # Whatever happens next, a bundle with real names must not pass for this run's.
        trials, source = job.isolation.trials, job.source
        # The search cuts the lowered model, so that the Casts which lowering adds are reduced like any node.
        original = trials.lowered(source)
        findings.original = original.case
        findings.precision = precision_of(source.settings, trials.toolchain, original.graph, findings.notes)
        self._meter.count_nodes(original.graph.node_count)
        try:
            if not trials.journal.is_empty():
                job.isolation.machine.require_healthy()
            repro = self._reduce(job, original)
            if repro and not repro.confirmed and trials.forget_earlier_runs():
                self._note("The builder no longer does what an earlier run saw, so this one started afresh.")
                self._results.withdraw()
                repro = self._reduce(job, original)
        except EnvironmentFault as fault:
            trials.forget_failures(fault)
            raise
        if repro:
            self._conclude(job, original, repro)

    def _reduce(self, job: PreparedJob, original: Built) -> Repro | None:
        findings, isolation, machine = self._findings, job.isolation, job.isolation.machine
        findings.failure = None
        start, baseline = self._first_failing_baseline(job, original)
        findings.failure = baseline.machine_fault or findings.failure or ANY_FAILURE.met_by(baseline)
        require_sound_machine(baseline)
        if not (failure := findings.failure) or baseline.outcome.passed:
            self._conclude_without_failure(baseline, machine)
            self._warn_of_misreads(isolation.trials, original, original if baseline.outcome.passed else None)
            return None
        self._meter.announce_failure("The model fails", failure.cause)
        machine.suspect(failure)
        if failure.kind in ("cuda-fault", "gpu-memory"):
            self._examine_machine()

        def on_improvement(repro: Repro) -> None:
            machine.control(repro)
            self._results.checkpoint(repro)

        self._results.checkpoint(Repro(start, baseline.failure or failure))
        repro = isolation.isolate(start, baseline, on_improvement, self._results.save_case)
        machine.require_healthy(failure)
        # A crash or a hang names its layer only in a verbose log, and the repro's always is one.
        findings.failure = replace(failure, layer=failure.layer or repro.failure.layer)
        return repro

    def _first_failing_baseline(self, job: PreparedJob, original: Built) -> tuple[Candidate, Trial]:
        options, trials = self._options, job.isolation.trials
        build = partial(self._baseline, job.isolation, original.case)
        if options.goal == "build" or (options.trtexec and not (options.accuracy or job.given)):
            return build(None)
        from trtbisect.jobs.wrong_results import RunningBaseline

        workarounds = self._workarounds(job)
        self._running = RunningBaseline(options, self._findings, self._results, trials, workarounds, original, build)
        return self._running.first_failing()

    def _workarounds(self, job: PreparedJob) -> Workarounds:
        from trtbisect.accuracy.judge import Judge
        from trtbisect.accuracy.quantization.float_form import float_form_of
        from trtbisect.repair.workarounds import Workarounds

        trials, limits, form = job.isolation.trials, self._options.limits, None
        if self._options.accuracy:
            form = float_form_of(trials.runtime, job.source, job.given, limits, job.reference)
        return Workarounds(trials, self._folder, Judge(trials.runtime, job.source, job.given, limits, form))

    def _warn_of_misreads(self, trials: Trials, original: Built, parsed: Built | None) -> None:
        from trtbisect.jobs.wrong_results import misread_notes

        with self._keeping_the_repro("the search for misread nodes"):
            self._findings.notes += misread_notes(trials, original, parsed, not self._options.anonymize)

    def _baseline(
        self, isolation: Isolation, original: Candidate, check: EngineCheck | None
    ) -> tuple[Candidate, Trial]:
        with self._meter.during("baseline"):
            if logged := self._options.logged_failure:
                if found := blamed_part(isolation.trials, original, logged):
                    self._note("The nodes that the log blames fail as it says; the full model was not built.")
                    return found
                self._note("The log's blame did not reproduce its failure, so the full model was built.")
            return original, build_whole(isolation, original, self._head_start.result(), check)

    def _conclude_without_failure(self, baseline: Trial, machine: MachineCheck) -> None:
        options, findings = self._options, self._findings
        if baseline.outcome.passed and options.repeats_a_failure and not findings.failure:
            findings.fails_only_in_program = True
        elif baseline.outcome.passed and findings.failure:
            self._note("No part of the model gave a wrong engine, so there is no repro.")
            if self._running and self._running.blame:
                findings.attributions = [self._running.blame]
        elif baseline.outcome.passed:
            findings.status = "builds"
            if options.run and not options.accuracy:
                self._note("The engine also loads and runs.")
            if options.limits.given and not options.accuracy:
                self._note("Its results were not compared. Add --accuracy for that.")
        elif not (options.check and baseline.failure):
            machine.require_healthy()
            self._note("The full model's build gave no verdict. Run `trtbisect doctor`, and try again.")
        elif baseline.is_unexplained and not machine.vouches_for(baseline, "baseline"):
            raise EnvironmentFault(f"The command builds not even a tiny model: {last_line(baseline.outcome.log)}")
        else:
            findings.status, findings.failure = "builds", baseline.failure
            self._note("The command did fail, but not in the way that --fail-regex or --fail-code says.")

    def _conclude(self, job: PreparedJob, original: Built, repro: Repro) -> None:
        findings, trials = self._findings, job.isolation.trials
        if not repro.confirmed:
            self._note("The repro did not fail the same way in a fresh process, so do not rely on it.")
            self._results.record(repro)
            return
        if not repro.minimal:
            self._note("The repro is not called minimal: the builder gave no steady answer for some deletion.")
        findings.status = "reduced"
        self._results.record(repro)
        with self._keeping_the_repro("the check of the precision"):
            findings.precision = check_precision(findings.precision, trials, job.source, repro, findings.notes)
        if findings.precision and findings.precision.rewrite_at_fault:
            findings.status = "partial"
        else:
            self._follow_up(job, original, repro)

    def _follow_up(self, job: PreparedJob, original: Built, repro: Repro) -> None:
        from trtbisect.bundle.bundle import write_bundle
        from trtbisect.diagnosis.attribution import attribute
        from trtbisect.repair.diagnose import diagnose

        options, findings, isolation = self._options, self._findings, job.isolation

        if options.all_faults or options.workarounds:
            with self._keeping_the_repro("the first bundle"):
                self._answer_early(repro, isolation)

        def list_places(fault: int, keys: frozenset[str]) -> None:
            findings.places.setdefault(fault, []).extend(named_nodes(original.graph, keys))

        if options.all_faults:
            with self._keeping_the_repro("the search for other faults"):
                search = other_faults(isolation, original.case, repro, self._results.save_case, self._note, list_places)
                for number, other in search:
                    self._results.record(other, number)
        running = self._running
        if options.workarounds and not (running and running.blame):
            with self._keeping_the_repro("the search for workarounds"):
                workarounds = running.workarounds if running else self._workarounds(job)
                diagnose(findings, isolation, workarounds, running.whole_check if running else None)
        fails_any_model = False
        with self._keeping_the_repro("the check of the flags"):
            fails_any_model = isolation.machine.fails_any_model(repro)
        with self._keeping_the_repro("the choice of advice"):
            advise = partial(attribute, whole=original.case, toolchain=isolation.trials.toolchain)
            findings.attributions = [
                advise(repro.failure, repro=repro.case, diagnosis=findings.diagnosis, fails_any_model=fails_any_model),
                *(advise(other.failure, repro=other.case) for other in findings.other_faults),
            ]
            if running and running.blame:
                findings.attributions[0] = running.blame
        is_about_shapes = repro.failure.kind in ("shape", "mismatch") or repro.failure.stage == "parse"
        self._warn_of_misreads(
            isolation.trials, original, isolation.trials.lowered(repro.case) if is_about_shapes else None
        )
        with self._meter.during("report"):
            write_bundle(findings, self._folder, isolation.trials, anonymize=options.anonymize)

    def _answer_early(self, repro: Repro, isolation: Isolation) -> None:
        from trtbisect.bundle.bundle import write_first_bundle

        files = "repro.onnx is"
        if not self._options.anonymize:  # An anonymous bundle needs builds of its own.
            write_first_bundle(self._findings, self._folder, isolation.trials)
            files = "repro.onnx and bundle.zip are"
        size = counted(repro.case.graph.node_count, "node")
        self._meter.announce(f"Confirmed a repro of {size}: {files} in {self._options.output}. Going on.")

    @contextmanager
    def _keeping_the_repro(self, step: str) -> Iterator[None]:
        """Once a repro is confirmed, nothing that goes wrong in a later step may cost the user its bundle."""
        try:
            yield
        except OutOfTime:
            if _OUT_OF_TIME not in self._findings.notes:
                self._note(_OUT_OF_TIME)
        except (EnvironmentFault, InputError) as fault:
            self._note(f"The builder stopped {step}: {fault}")
        except Exception:
            self._note(record_bug(self._folder, step))

    def _examine_machine(self) -> None:
        from trtbisect.jobs.doctor.checkup import machine_findings

        if not (self._options.check or self._options.ssh):  # Those build elsewhere.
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
    import trtbisect.bundle.bundle  # noqa: F401
    from trtbisect.report.contents import compile_templates

    compile_templates()
