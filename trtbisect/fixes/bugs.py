"""The repro and the bundle of a TensorRT bug that was met on the way."""

from __future__ import annotations

from trtbisect.diagnosis.attribution import attribute
from trtbisect.findings import Findings, MetBug
from trtbisect.fixes.fault import Fault
from trtbisect.options import Options
from trtbisect.report.document import bug_folder
from trtbisect.report.folder import Folder
from trtbisect.report.results import Results
from trtbisect.sharing.bundle import write_bundle
from trtbisect.trials.scheduler import Trials


def write_bug(fault: Fault, number: int, run: Findings, folder: Folder, trials: Trials, options: Options) -> MetBug:
    """In a folder that looks like the main command's. Notes on sharing it go to `run`."""
    assert fault.repro
    place = Folder(folder.root / bug_folder(number))
    place.private.mkdir(parents=True, exist_ok=True)
    findings = Findings(run.model, fault.built.settings, run.timeout, "reduced", trials.toolchain, fault.built)
    findings.failure = fault.failure
    findings.attributions = [attribute(fault.failure, fault.built, fault.smallest, trials.toolchain)]
    results = Results(place, findings, trials.meter, trials.builder.toolchain)
    results.make_room()
    results.save_case(fault.repro.case)
    results.record(fault.repro)
    write_bundle(findings, place, trials, anonymize=options.anonymize)
    results.write_report()
    run.notes += (note for note in findings.notes if note not in run.notes)
    return MetBug(fault.failure.cause, bug_folder(number), (place.root / "bundle.zip").exists())
