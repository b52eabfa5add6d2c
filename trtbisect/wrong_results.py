"""What the main job does about results: it runs the engine, tells rounding from bugs, and warns of misreads."""

from __future__ import annotations

from collections.abc import Iterator

from trtbisect.diagnosis.parsed_shapes import first_misparsed
from trtbisect.diagnosis.probe import Prober
from trtbisect.findings import Attribution, Diagnosis, Findings
from trtbisect.fixes.rounding_fault import RoundingFault
from trtbisect.fixes.workarounds import Workarounds
from trtbisect.options import Options
from trtbisect.report.folder import Folder
from trtbisect.report.labels import named_nodes
from trtbisect.results.engine_run import Limits
from trtbisect.results.judge import rounds
from trtbisect.results.tolerance import tolerance_for, usual_tolerance
from trtbisect.text import listed
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.misreads import known_misreads
from trtbisect.trials.scheduler import Trials
from trtbisect.trials.verdict import ANY_FAILURE, Trial

_MOST_NAMES = 3


def limits_of(options: Options, built: Built) -> Limits | None:
    """None without --accuracy. Unless the user sets a tolerance, the usual rounding of halves is no mismatch."""
    if not options.accuracy:
        return None
    is_open = options.atol is None and options.rtol is None and rounds([built])
    usual = max(tolerance_for([built.precision]), usual_tolerance(built.graph))
    return Limits(**options.accuracy_tolerances, deviation=usual if is_open else 0)


def failing_part(rounding: RoundingFault, trials: Trials, built: Built) -> tuple[Candidate, Trial] | None:
    """The first of its places whose engine is wrong by itself."""
    for part in rounding.parts(trials, built):
        failure = ANY_FAILURE.met_by(trial := trials.build(part))
        if failure and failure.kind == "mismatch":
            return part, trial
    return None


def verify_cure(rounding: RoundingFault, findings: Findings, trials: Trials, folder: Folder, repeats: int) -> None:
    """Until the full model is right with one."""
    assert findings.failure and findings.original
    prober = Prober(trials, findings.failure, findings.original.graph.names, repeats)
    findings.diagnosis = Diagnosis()
    workarounds = Workarounds(findings.diagnosis, prober, folder, rounding.judge)
    with trials.meter.during("workarounds"):
        for description, case in rounding.cures(trials):
            if workarounds.verify(description, trials.lowered(case), names_nodes=True):
                return


def blame_for(rounding: RoundingFault) -> Attribution:
    cause = "Half precision on the CPU gives the same error, so this is no bug in TensorRT."
    return Attribution(
        "model", f"{cause} {rounding.found.first_reason} `trtbisect fix` with the same flags mends the model."
    )


def lucky_engine_note(rounding: RoundingFault) -> str:
    return (
        "The full model's engine was right this time, but TensorRT chooses the precisions anew in each build. "
        f"All in half precision, the results are wrong. {rounding.found.first_reason}"
    )


def misread_notes(trials: Trials, built: Built, parsed: Built | None, with_names: bool) -> Iterator[str]:
    """`parsed` is the model, or the part of it, whose shapes are worth a look at what the parser makes of them."""
    found = list(known_misreads(built, trials.toolchain))
    if not found and parsed and (misparsed := first_misparsed(trials, parsed)):
        found = [misparsed]
    for misread in found:
        names = listed([node.name for node in named_nodes(built.graph, misread.keys)], _MOST_NAMES)
        where = f" It is at {names}." if names and with_names else ""
        yield f"{misread.cause(trials.toolchain)}{where} It gives no error for that. `trtbisect fix` mends the model."
