"""What every job on one model does first: read it, and open the trials."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from trtbisect.builders.base import Builder
from trtbisect.findings import Findings
from trtbisect.graph.freeze import read_frozen_values
from trtbisect.graph.loader import load_graph
from trtbisect.graph.weights import WeightStore
from trtbisect.isolate.isolation import Isolation
from trtbisect.isolate.machine_check import MachineCheck
from trtbisect.options import Options
from trtbisect.report.folder import Folder
from trtbisect.results.varied_inputs import Inputs
from trtbisect.settings.releases import size_warnings
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.journal import Journal
from trtbisect.trials.meter import Meter
from trtbisect.trials.prepare import prepare
from trtbisect.trials.runtime import Runtime
from trtbisect.trials.scheduler import Trials


@dataclass(frozen=True)
class Opened:
    source: Candidate
    """The user's model, not lowered."""
    frozen: Inputs
    """The values of the inputs that are to be constants."""
    given: list[Inputs]
    """The user's own inputs."""
    isolation: Isolation


def open_job(
    options: Options, builder: Builder, meter: Meter, folder: Folder, findings: Findings, stack: ExitStack
) -> Opened:
    """Reads the model before asking the builder for anything, so that bad input is reported as such."""
    runtime = stack.enter_context(closing(Runtime(meter)))
    runtime.start()
    settings = options.flags.settings
    if options.goal == "build":
        settings = replace(settings, shapes=tuple(replace(shape, run=None) for shape in settings.shapes))
    graph, notes = load_graph(options.model, WeightStore(folder.work), settings.shapes, options.dims)
    job = (Candidate(graph, settings).digest, options.goal, options.accuracy_tolerances, options.anonymize)
    findings.job = hashlib.sha256(repr(job).encode()).hexdigest()[:16]
    frozen, given = read_frozen_values(graph, options.freeze), list[Inputs]()
    if options.load_inputs:
        from trtbisect.results.user_inputs import load_inputs

        given, more_notes = load_inputs(options.load_inputs, graph, frozen)
        notes += more_notes
    findings.toolchain = toolchain = builder.toolchain()
    source, builder_notes = prepare(graph, settings, builder, runtime)
    classic = toolchain.version if toolchain.product == "TensorRT" else None
    findings.notes += size_warnings(options.flags.written_sizes, classic, pasted=options.flags.model is not None)
    findings.notes += [*builder_notes, *notes]
    findings.settings = source.settings
    journal, jobs = Journal(folder.journal), options.jobs or builder.default_jobs()
    criteria = (options.fail_regex, options.fail_codes)
    trials = Trials(builder, journal, runtime, meter, jobs, options.timeout, options.goal, criteria)
    stack.enter_context(closing(trials))
    return Opened(source, frozen, given, Isolation(trials, MachineCheck(trials, source), options.repeat))
