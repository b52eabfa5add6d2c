"""`trtbisect fix` in order: freeze, check the model, repair, compare, deliver."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from trtbisect.accuracy.judge import rounds
from trtbisect.accuracy.precision.profile import network_profile
from trtbisect.accuracy.quantization.float_form import float_form_of
from trtbisect.accuracy.quantization.plan import Int8Plan
from trtbisect.accuracy.step_cache import StepComparisons
from trtbisect.accuracy.varied_inputs import Inputs
from trtbisect.builders.base import Builder
from trtbisect.diagnosis.model_check import ModelCheck
from trtbisect.graph.freeze import frozen
from trtbisect.graph.layers import has_layers
from trtbisect.graph.unsigned_weights import with_unsigned_weights
from trtbisect.jobs.handover import Handover
from trtbisect.jobs.judges import judge_for, judge_of_rounding, original_runs
from trtbisect.jobs.options import Options
from trtbisect.jobs.preparation import PreparedJob, prepare_job
from trtbisect.repair.bugs import Bugs
from trtbisect.repair.contest import Contender, Contest
from trtbisect.repair.course import Course
from trtbisect.repair.delivery import checked
from trtbisect.repair.final_build import FinalBuilds
from trtbisect.repair.history import Position
from trtbisect.repair.loop import Repair
from trtbisect.repair.obstacles import too_lossy, wrong_results
from trtbisect.repair.quantized import run_quantized
from trtbisect.repair.split_advice import split_offer
from trtbisect.repair.staging import NoVerdict, Staging
from trtbisect.report.findings import Checked, Findings, FixStep, Obstacle, Repaired
from trtbisect.report.fix_report import has_finished_result, write_fix_report
from trtbisect.report.folder import Folder, record_bug
from trtbisect.support.errors import EnvironmentFault, InputError, Interrupted
from trtbisect.support.files import Json
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.lowering import half_type
from trtbisect.trials.meter import Meter, OutOfTime

_SATURATES = (
    "The results were compared in exact integer arithmetic. On an x86 processor without VNNI, onnxruntime's own "
    "products of uint8 and int8 saturate, and there the original gives other results."
)
_NOT_ANONYMOUS = (
    "Only bugs/N/bundle.zip is anonymous. Send nothing else from this folder: report.html, report.json, fixed.onnx, "
    "partial.onnx, run.py, stages/, private/, bugs/N/report.json and bugs/N/private/ have your real names or weights."
)
_RESUME = "The same command resumes from here."


class FixPipeline:
    def __init__(self, options: Options, builder: Builder, meter: Meter, folder: Folder) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._findings.captured = options.captured
        self._result, self._note = Repaired(), self._findings.notes.append
        self._repair: Repair | None = None
        self._contest: Contest | None = None
        self._int8: Int8Plan | None = None
        self._delivered: Contender | None = None
        """The candidate that the folder holds, or is about to."""
        self._best: Contender | None = None
        """The same, unless the folder has a finished result of this job, which only a whole one may replace."""
        self._keeps_earlier = self._is_cut_short = False

    def run(self) -> Json:
        with ExitStack() as stack:
            try:
                self._work(stack)
            except EnvironmentFault as fault:
                if self._repair:
                    self._repair.staging.isolation.trials.forget_failures(fault)
                if self._best:
                    self._stop(f"The builder stopped: {fault}")
                else:
                    self._findings.status, self._findings.environment_fault = "environment", str(fault)
            except NoVerdict as doubt:
                self._stop(str(doubt))
            except OutOfTime:
                self._stop("The budget ran out.")
            except KeyboardInterrupt:
                self._stop("The run was interrupted.", is_interrupt=True)
                raise Interrupted(self._options.output, self._report()) from None
            except Exception as error:
                if isinstance(error, InputError | OSError) or not self._best:
                    raise
                self._stop(record_bug(self._folder, "the search for a faster candidate"))
            return self._report()

    def _work(self, stack: ExitStack) -> None:
        options, notes = self._options, self._findings.notes
        job = prepare_job(options, self._builder, self._meter, self._folder, self._findings, stack, for_fix=True)
        trials, self._findings.original = job.isolation.trials, job.source
        trials.runtime.keeps_results = True
        start = _with_frozen_inputs(replace(job.source, drops_casts=True), job.frozen)
        if options.anonymize:
            self._note(_NOT_ANONYMOUS)
        if not trials.journal.is_empty():
            job.isolation.machine.require_healthy()
        if options.repeats_a_failure and self._builds_as_it_is(job):
            self._findings.fails_only_in_program = True
            return
        keeps_engines = bool(options.flags.save_engine)
        final_builds = FinalBuilds(job.isolation, self._folder.work / "engines", not options.no_run, keeps_engines)
        staging = Staging(job.isolation, final_builds, self._folder.work / "result")
        comparisons = StepComparisons(trials.runtime, job.given)
        self._handover = Handover(options, self._folder, staging, notes)
        self._repair = repair = Repair(Course(start, staging, comparisons, options.approximate), notes, options.split)
        with self._meter.during("checking"):
            check = repair.mend()
            judge = check and judge_for(start.case, repair.case, trials.runtime, job.given, options)
        if not (check and judge):
            self._result = self._handover.keep_partial(repair.position)
            self._result.checked = Checked(limits=options.limits, summary="Not compared: your model does not run.")
            return
        self._contest = Contest(repair, self._deliver_early)
        reference = job.reference and (frozen(job.reference, job.frozen) if job.frozen else job.reference)
        if form := float_form_of(trials.runtime, repair.case, job.given, options.limits, reference):
            self._int8 = Int8Plan(form)
            last = run_quantized(self._contest, repair, self._int8, judge, self._announce)
        elif not repair.parse(judge):
            last = None
        elif half_type(repair.case.settings) and not has_layers(repair.case.graph.model) and not original_runs(judge):
            last = self._contest.run(judge_of_rounding(repair.case, trials.runtime, job.given, options))
        else:
            last = self._contest.run(judge)
        position = last.position if last else repair.position
        if check.range_note and (note := ModelCheck(trials.runtime, position.case.graph, job.given).range_note):
            self._note(note)
        if position.steps and with_unsigned_weights(start.case.graph) is not start.case.graph.model:
            self._note(_SATURATES)
        self._conclude(position, last)
        trials.runtime.keeps_results = False
        trials.journal.forget_results()
        self._write_bugs(repair.failures.bugs)

    def _builds_as_it_is(self, job: PreparedJob) -> bool:
        with self._meter.during("baseline"):
            return job.isolation.trials.build(job.source).outcome.passed

    def _deliver_early(self, contender: Contender) -> None:
        if self._contest and self._contest.is_open:
            self._announce(contender)

    def _announce(self, contender: Contender) -> None:
        """From here on, whatever ends the run leaves the user this one."""
        if not self._in_the_results(contender):
            self._best = contender
            if not has_finished_result(self._folder, self._findings.job):
                self._deliver(contender)
                self._report(is_final=False)
                self._meter.announce(f"A right candidate, {contender.name}, is ready in {self._options.output}.")

    def _deliver(self, contender: Contender) -> None:
        if contender is not self._delivered or not self._result.stages:
            self._delivered = self._best = contender
            self._result = Repaired()
            self._result = self._handover.deliver(contender)
            self._result.int8 = self._int8.report(contender.stages, contender.loss) if self._int8 else None

    def _conclude(self, position: Position, last: Contender | None) -> None:
        built = last.result if last else None
        if not (last and built and built.is_deliverable):
            self._result = result = self._handover.keep_partial(position)
            if last and built and built.builds and not last.comparison.mismatch:
                result.split_offer, result.advises_split = split_offer(
                    built.pieces, last.comparison, last.judge.runtime
                )
            return
        if obstacle := self._in_the_results(last):
            self._result = self._handover.keep_partial(replace(position, remaining=[obstacle, *position.remaining]))
            self._result.builds = True
            self._result.checked = checked(last.judge, last.stages, last.comparison, built.on_engine, built.why_not_run)
            self._result.int8 = self._int8.report(last.stages, last.loss) if self._int8 else None
        else:
            self._deliver(last)
            self._handover.save_engines(last, self._result)
        self._add_profile(last)

    def _add_profile(self, last: Contender) -> None:
        assert self._contest and self._repair
        judge, trials = last.judge, self._repair.staging.isolation.trials
        plan = next((plan for plan in last.position.plans if plan.sentence), self._contest.plan)
        if plan and plan.choice:
            before, after = trials.lowered(plan.before), trials.lowered(last.position.case)
            changed = after if rounds([after]) and before.case.digest != after.case.digest else None
            tolerance = judge.limits.tolerance or max(judge.default_tolerances(last.stages).values())
            with self._meter.during("comparing"):
                self._result.profile = network_profile(trials.runtime, plan.choice, before, changed, tolerance)

    def _in_the_results(self, contender: Contender) -> Obstacle | None:
        comparison = contender.comparison
        if comparison.passed is None and comparison.reason and (limits := self._options.limits.given):
            flags = " and ".join(f"--{name}" for name in limits)
            advice = f"You gave {flags}, which asks for a comparison. Make one possible, or remove {flags}."
            return Obstacle(comparison.sentence(), "Unchecked results", [], "unknown", advice)
        if not comparison.mismatch or self._options.approximate:
            return None
        if comparison.mismatch.is_a_loss and self._int8:
            return too_lossy(comparison, self._int8.form)
        advice = "Each step alone keeps the results, but all of them together do not."
        if (
            any(stage.settings.fp16 for stage in contender.stages)
            and contender.judge.compare(contender.stages).mismatch
        ):
            advice = "With --fp16, which the model needs, this TensorRT rounds elsewhere. Use release 10 or later."
            return wrong_results(comparison, "unsupported", advice)
        if comparison.runner == "engine":
            advice = "The results are right in onnxruntime and wrong on the engine, and no single part shows the error."
        elif rounds(contender.stages):
            advice = "No precision was found that builds and is right."
        return wrong_results(comparison, "unknown", advice)

    def _write_bugs(self, bugs: Bugs) -> None:
        """Nothing that goes wrong here may cost the user the model."""
        if bugs.met and self._result.stages:
            self._report()
            self._meter.announce(f"The model is ready in {self._options.output}. Now writing a bug report for NVIDIA.")
        for number in range(1, len(bugs.met) + 1):
            try:
                with self._meter.during("report"):
                    if bug := bugs.write(number, self._findings, self._result, self._folder, self._options.anonymize):
                        self._result.bugs.append(bug)
            except (OutOfTime, EnvironmentFault):
                self._note(f"The run ended before the bundle of a TensorRT bug was written. {_RESUME}")
            except Exception:
                self._note(record_bug(self._folder, "the bundle of a TensorRT bug"))

    def _stop(self, reason: str, is_interrupt: bool = False) -> None:
        self._builder.close()
        repair = self._repair
        has_earlier = not self._delivered and has_finished_result(self._folder, self._findings.job)
        if self._best and not (has_earlier and is_interrupt):
            self._deliver(self._best)  # In case that it was cut off.
            self._handover.save_engines(self._best, self._result)
            self._note(f"{reason} You have the best candidate so far. {_RESUME}")
        elif not self._result.remaining:
            if has_earlier:
                self._keeps_earlier = True
            elif repair:
                self._result = self._handover.keep_partial(repair.position)
            else:
                self._folder.set_results_aside()
            failed, branching = (repair.failures.current, repair.failures.branching) if repair else (None, None)
            cause = failed.failure.cause if failed else ""
            offer = f"{branching.offer}\n" if branching and not self._options.split else ""
            rest = Obstacle(cause, "What was not looked into", [], "unknown", f"{offer}{reason} {_RESUME}")
            self._result.remaining = [*self._result.remaining, rest]
        self._is_cut_short = True

    def _report(self, is_final: bool = True) -> Json:
        findings, self._result.is_cut_short = self._findings, self._is_cut_short or not is_final
        if findings.toolchain:
            findings.toolchain = self._builder.toolchain()  # Some warnings appear only after a build.
        findings.failure = self._repair.first_failure if self._repair else None
        if self._contest:
            self._result.candidates = self._contest.rows(self._delivered)
            self._result.trouble = self._contest.plan.first_reason if self._contest.plan else ""
        return write_fix_report(findings, self._result, self._meter, self._folder, self._keeps_earlier)


def _with_frozen_inputs(source: Candidate, values: Inputs) -> Position:
    steps = []
    for name, array in values.items():
        shown = ", ".join(map(str, array.flat[:8])) + (", ..." if array.size > 8 else "")
        steps.append(FixStep(f"Made the input {name} the constant {shown}.", "--freeze", [], True, cure="freeze"))
    return Position(source.with_graph(frozen(source.graph, values)) if values else source, steps)
