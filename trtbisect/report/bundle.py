"""issue.md, report.html and bundle.zip: the whole bug report."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jinja2 import Template

from trtbisect.bisect.lab import Lab, OutOfTime
from trtbisect.bisect.meter import Meter
from trtbisect.errors import InputError
from trtbisect.files import write_file
from trtbisect.graph.runtime import Runtime
from trtbisect.report import figures, markdown, words
from trtbisect.report.anonymous import CannotAnonymize
from trtbisect.report.archive import write_archive
from trtbisect.report.contents import NEAREST_FOLDER, Contents
from trtbisect.report.environment import stored_releases
from trtbisect.report.findings import Findings
from trtbisect.report.folder import DATA_FILES, Folder
from trtbisect.report.nearest import Nearest, nearest_that_builds
from trtbisect.report.pages import templates
from trtbisect.report.repro_files import save_model, save_script
from trtbisect.report.script import repro_script
from trtbisect.report.sharing import Shared, share_anonymous, share_real, with_scrubbed_remarks
from trtbisect.report.validity import passes_checker, runs_in_onnxruntime
from trtbisect.strategies.isolate import Repro

_GITHUB_BYTES = 25_000_000
_PAGES = ("issue.md", "report.html")


def prepare() -> None:
    """Compiles the templates ahead of time. Importing this module does the rest."""
    for name in (*_PAGES, "base.html", "base.css", "report.css", "parts.html"):
        _template(name)


def write_bundle(
    findings: Findings, folder: Folder, lab: Lab, runtime: Runtime, meter: Meter, *, anonymize: bool
) -> None:
    """For a confirmed repro. What the user should know goes to `findings.notes`."""
    try:
        shared = share_anonymous(findings, folder, lab) if anonymize else share_real(findings, folder)
    except (CannotAnonymize, OutOfTime) as obstacle:
        reason = str(obstacle) or "the budget ran out before the anonymous repro was proven"
        findings.status = "partial"
        findings.notes.append(f"No bundle was written: {reason}. repro.onnx has the real names and weights.")
        return
    root, repro = folder.root, shared.faults[0].repro
    with ThreadPoolExecutor(1, "onnxruntime") as thread:
        runs = thread.submit(runs_in_onnxruntime, repro.case.graph, runtime, meter.seconds_left())
        try:
            nearest = nearest_that_builds(repro, shared.diagnosis.matrix, lab, rows_built=not anonymize)
            _save_repros(findings, shared, root, lab)
            contents = _contents(findings, shared, folder, meter)
            if nearest:
                contents.add_nearest(nearest)
                _save_nearest(nearest, contents.nearest, shared, root / NEAREST_FOLDER, lab)
                findings.nearest = contents.nearest
            contents.add_answers(passes_checker(root / "repro.onnx"), runs.result())
        except BaseException:
            runtime.close()  # Or an interrupt would wait for its run.
            raise
    for name in _PAGES:
        page = _template(name).render(report=contents, md=markdown, words=words, figures=figures)
        write_file(root / name, page)
    size = write_archive(root, [*(fault.folder for fault in shared.faults), *[NEAREST_FOLDER] * bool(nearest)])
    findings.notes += _notes(contents, folder, size)


def _template(name: str) -> Template:
    return templates().get_template(name)


def _contents(findings: Findings, shared: Shared, folder: Folder, meter: Meter) -> Contents:
    try:
        releases = stored_releases(folder.private / "versions.json", findings.model)
    except InputError as problem:
        releases = []
        findings.notes.append(str(problem))
    return Contents(findings, shared, releases, meter, folder.root)


def _save_repros(findings: Findings, shared: Shared, root: Path, lab: Lab) -> None:
    assert findings.toolchain
    for fault in shared.faults:
        case = fault.repro.case
        shown = Repro(case.with_settings(shared.settings(case.settings)), fault.repro.failure, fault.repro.log)
        save_script(shown, findings.toolchain, findings.timeout, root / fault.folder)
        if shared.anonymous:
            lab.builder.save_values(case.graph, root / fault.folder)


def _save_nearest(nearest: Nearest, difference: str, shared: Shared, folder: Path, lab: Lab) -> None:
    save_model(with_scrubbed_remarks(nearest.case, shared.scrub), folder / "repro.onnx")
    summary = f"This copy is for comparison, and does not fail.\n{difference}"
    stage = shared.faults[0].repro.failure.stage
    write_file(folder / "repro.py", repro_script(shared.settings(nearest.case.settings), None, summary, stage))
    lab.builder.save_values(nearest.case.graph, folder)


def _notes(contents: Contents, folder: Folder, size: int) -> list[str]:
    notes = []
    if not contents.anonymous:
        notes.append("bundle.zip holds real weights and names from your model. If it is confidential, add --anonymize.")
    else:
        notes.append(
            "bundle.zip is anonymous, and its repro was built again and fails the same way. "
            "Do not send report.json or private/, which has the real repro and the map of names."
        )
        if any((folder.real_repros / name).exists() for name in DATA_FILES):
            notes.append("The real inputs and outputs are left out, in private/real; the bundle has generated ones.")
    if contents.side_files:
        notes.append(
            f"The repro needs {', '.join(contents.side_files)}, which the bundle does not include; "
            "repro.py looks beside itself." + " private/names.json says which files these are." * contents.anonymous
        )
    if size > _GITHUB_BYTES:
        notes.append(
            f"bundle.zip is {size / 1e6:,.1f} MB, over GitHub's limit of 25 MB for an attachment. Link to it instead"
            + ("." if contents.anonymous else ", or add --anonymize: generated weights compress well.")
        )
    return notes
