"""The main job in order: baseline, reduce, diagnose, report."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.journal import Journal
from trtbisect.bisect.lab import Lab, OutOfTime, Trial
from trtbisect.bisect.meter import Meter
from trtbisect.builders.base import Builder, Outcome
from trtbisect.diagnose.bench import Bench
from trtbisect.diagnose.machine import MachineCheck
from trtbisect.diagnose.rewrite_check import check_precision, precision_of
from trtbisect.errors import EnvironmentFault
from trtbisect.files import write_file
from trtbisect.graph.index import Graph
from trtbisect.graph.loader import load_graph
from trtbisect.graph.protos import all_names
from trtbisect.graph.runtime import Runtime
from trtbisect.graph.weights import WeightStore
from trtbisect.options import Options
from trtbisect.report.document import Json, fault_folder, report_document
from trtbisect.report.findings import Diagnosis, Findings
from trtbisect.report.folder import Folder
from trtbisect.report.repro_files import save_checkpoint, save_model, save_script
from trtbisect.strategies.baseline import blamed_part, build_whole, with_plugin_types
from trtbisect.strategies.isolate import Isolation, Repro, same_fault
from trtbisect.strategies.other_faults import without_fault
from trtbisect.strategies.precision import as_built

_MOST_ROUNDS = 32
"""Of --all, counting those that only find another instance of a known fault."""


def _prepare_report() -> None:
    from trtbisect.report.bundle import prepare

    prepare()


class Pipeline:
    def __init__(
        self,
        options: Options,
        builder: Builder,
        meter: Meter,
        folder: Folder,
        head_start: Future[Future[Outcome] | None],
    ) -> None:
        self._options, self._builder, self._meter, self._folder = options, builder, meter, folder
        self._head_start = head_start
        self._findings = Findings(options.model, options.flags.settings, options.timeout, notes=[*options.flags.notes])
        self._owns_results = False
        self._save_values: Callable[[Graph, Path], None] | None = None

    def run(self) -> Json:
        findings = self._findings
        with ExitStack() as stack:
            try:
                self._investigate(stack)
            except EnvironmentFault as fault:
                findings.status, findings.environment_fault, findings.repro = "environment", str(fault), None
                self._owns_results = False
            except OutOfTime:
                self._stop("The budget ran out")
            except KeyboardInterrupt:
                self._stop("Interrupted")
                self._write_report()
                raise
            return self._write_report()

    def _investigate(self, stack: ExitStack) -> None:
        options, findings = self._options, self._findings
        runtime = stack.enter_context(closing(Runtime()))
        runtime.start()
        source = self._load()
        # Uses the time spent waiting for builds.
        threading.Thread(target=_prepare_report, daemon=True).start()
        journal = stack.enter_context(closing(Journal(self._folder.journal)))
        jobs = options.jobs or self._builder.default_jobs()
        findings.original = original = as_built(source, self._builder.toolchain())
        criteria: object = (options.fail_regex, options.fail_codes)
        if options.goal == "run" and not options.trtexec:
            from trtbisect.diagnose.running import RunningBuilder

            running = RunningBuilder(self._builder, options, source.graph, original, runtime)
            findings.notes += running.notes
            self._save_values, criteria = running.save_values, running.criteria
            builder: Builder = running
        else:
            builder = self._builder
        lab = stack.enter_context(
            closing(Lab(builder, journal, self._meter, jobs, options.timeout, options.goal, criteria))
        )
        isolation = Isolation(lab, runtime, options.repeat)
        findings.precision = precision_of(source, original, findings.notes)
        self._meter.count_nodes(original.graph.node_count)

        machine = MachineCheck(lab, original)
        start, baseline = self._baseline(isolation, machine, source, original)
        if baseline.failure is None:
            findings.status = "builds"
            if baseline.outcome.inconclusive and options.check:
                findings.notes.append("The command did fail, but not in the way that --fail-regex or --fail-code says.")
            elif baseline.outcome.inconclusive:
                findings.status = "partial"
                findings.notes.append("The full model's build gave no verdict. Run `trtbisect doctor`, and try again.")
            elif options.goal == "run":
                matches = ", and its outputs match onnxruntime's" if options.accuracy else ""
                findings.notes.append(f"The engine also loads and runs{matches}.")
            return
        findings.failure = baseline.failure
        machine.suspect(baseline.failure)
        if baseline.failure.stage == "load":  # A release that cannot use this GPU loads no engine at all.
            machine.require_healthy(baseline.failure)

        def on_improvement(repro: Repro) -> None:
            machine.control(repro.failure)
            self._checkpoint(repro)

        self._checkpoint(Repro(start, baseline.failure))
        target = self._folder.root / "repro.onnx"
        repro = isolation.isolate(start, baseline, on_improvement, lambda case: self._save_repro(case, target))
        machine.require_healthy(baseline.failure)
        findings.repro = repro
        findings.precision = check_precision(findings.precision, lab, source, repro, findings.notes)
        if not repro.confirmed:
            findings.notes.append("The repro did not fail the same way in a fresh process, so do not rely on it.")
        elif not (findings.precision and findings.precision.rewrite_at_fault):
            findings.status = "reduced"
        self._write_script()
        self._write_report()
        if findings.status == "reduced":
            self._follow_up(isolation, source, original, repro)

    def _follow_up(self, isolation: Isolation, source: Candidate, original: Candidate, repro: Repro) -> None:
        """What comes after a confirmed repro. The bundle is written even when the budget ends the rest."""
        options, findings, lab = self._options, self._findings, isolation.lab
        try:
            if options.all_faults:
                self._find_other_faults(isolation, original, repro)
            if options.workarounds:
                from trtbisect.diagnose.workarounds import diagnose

                # The full model's log has the sizes that the full model asked for.
                failure = findings.failure or repro.failure
                bench = Bench(
                    lab, failure, all_names(original.graph.model.graph), max(options.repeat, repro.passes_to_trust)
                )
                findings.diagnosis = Diagnosis()
                diagnose(findings.diagnosis, bench, isolation.runtime, self._folder, source, original, repro.case)
        except OutOfTime:
            lab.abandon()
            findings.notes.append(
                "The budget ran out after the repro was confirmed. The same command resumes with the rest."
            )
        from trtbisect.report.bundle import write_bundle

        with self._meter.during("report"):
            write_bundle(findings, self._folder, lab, isolation.runtime, self._meter, anonymize=options.anonymize)

    def _load(self) -> Candidate:
        """Reads the model before asking the builder for anything, so that bad input is reported as such."""
        options, findings = self._options, self._findings
        graph, notes = load_graph(options.model, WeightStore(self._folder.work), options.flags.settings.shapes)
        findings.toolchain = self._builder.toolchain()
        settings, builder_notes = self._builder.accept(options.flags.settings)
        findings.notes += [*builder_notes, *notes]
        source = with_plugin_types(Candidate.of(graph, settings), options.model, self._builder)
        findings.settings = source.settings
        return source

    def _baseline(
        self, isolation: Isolation, machine: MachineCheck, source: Candidate, original: Candidate
    ) -> tuple[Candidate, Trial]:
        options = self._options
        machine.start_if_idle()
        with self._meter.during("baseline"):
            if options.logged_failure:
                if found := blamed_part(isolation.lab, original, options.logged_failure):
                    self._findings.notes.append(
                        "The nodes that the log blames fail as it says; the full model was not built."
                    )
                    return found
                self._findings.notes.append(
                    "The log's blame did not reproduce its failure, so the full model was built."
                )
            path = options.model if original is source and not options.check else None
            return original, build_whole(isolation, original, path, self._head_start.result(), machine.use_idle_time)

    def _find_other_faults(self, isolation: Isolation, model: Candidate, repro: Repro) -> None:
        findings, seen_again = self._findings, False
        assert findings.toolchain
        for _ in range(_MOST_ROUNDS):
            rest = without_fault(model, repro.case, repetitions=seen_again)
            with self._meter.during("baseline"):
                trial = rest and build_whole(isolation, rest)
            if not rest or not trial or not trial.failure:
                return
            model = rest
            known = [found.failure for found in (findings.repro, *findings.other_faults) if found]
            seen_again = any(same_fault(trial.failure, failure, findings.original or model) for failure in known)
            folder = self._folder.root / fault_folder(len(known) + 1)
            target = (self._folder.work if seen_again else folder) / "repro.onnx"
            repro = isolation.isolate(model, trial, lambda _: None, lambda case, to=target: self._save_repro(case, to))  # type: ignore[misc]
            if not seen_again:
                save_script(repro, findings.toolchain, findings.timeout, folder)
                findings.other_faults.append(repro)
                self._write_report()
        findings.notes.append(f"--all stopped after {_MOST_ROUNDS} rounds; the model may have further faults.")

    def _save_repro(self, case: Candidate, target: Path) -> Path:
        save_model(case, target)
        if self._save_values:
            self._save_values(case.graph, target.parent)
        return target

    def _checkpoint(self, repro: Repro) -> None:
        self._take_over_folder()
        self._findings.repro = repro
        self._meter.count_nodes(repro.case.graph.node_count)
        save_checkpoint(repro.case, self._folder.root / "repro.onnx")
        self._write_script()
        self._write_report()

    def _write_script(self) -> None:
        findings = self._findings
        assert findings.repro and findings.toolchain
        save_script(findings.repro, findings.toolchain, findings.timeout, self._folder.root)

    def _stop(self, reason: str) -> None:
        """Ends the builds under way, and gives the best case so far its own weights."""
        self._builder.close()
        findings = self._findings
        if findings.status == "reduced":
            findings.notes.append(f"{reason} after the repro was confirmed. The same command resumes with the rest.")
            return
        findings.notes.append(f"{reason} before a repro was confirmed. The same command resumes from here.")
        if findings.repro:
            findings.repro = replace(findings.repro, minimal=False)
            self._save_repro(findings.repro.case, self._folder.root / "repro.onnx")

    def _take_over_folder(self) -> None:
        """An earlier run's results stay until this one has something to put in their place."""
        if not self._owns_results:
            self._folder.clear_results()
            for values in (self._folder.root / "inputs.npz", self._folder.root / "expected.npz"):
                values.unlink(missing_ok=True)
            self._owns_results = True

    def _write_report(self) -> Json:
        findings, root = self._findings, self._folder.root
        if findings.toolchain:
            findings.toolchain = self._builder.toolchain()
        document = report_document(findings, self._meter)
        if findings.status == "partial" and not findings.repro and (root / "report.json").exists():
            return document
        self._take_over_folder()
        write_file(root / "report.json", json.dumps(document, indent=2) + "\n")
        return document
