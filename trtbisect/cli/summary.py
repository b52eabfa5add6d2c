"""The closing summary, made from report.json."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from trtbisect.cli.program import change_rows, program_rows
from trtbisect.cli.rows import Row, print_rows
from trtbisect.jobs.api import Result
from trtbisect.logs.circumstances import Circumstances, spelled, without
from trtbisect.logs.model import AT_FAULT, passing_verb
from trtbisect.report.build_command import build_command, flags_behind
from trtbisect.support.files import Json
from trtbisect.support.system import native
from trtbisect.support.text import counted

_MOST_NODES = 12


def print_summary(result: Result, check: str | None, given: Collection[str] = ()) -> None:
    """`given` are the names of our own options that the command had."""
    report = result.report
    colour = "green" if report["status"] == "reduced" else "yellow"
    print_rows(_headline(report), _rows(report, result.directory, check, given), colour)


def _headline(report: Json) -> str:
    repro, stats = report["repro"], report["stats"]
    effort = f"{stats['builds']} builds, {stats['seconds']:.1f} s"
    if report["status"] == "environment":
        return "The environment is at fault, not the model."
    if report["status"] == "builds":
        what = "The command does not fail in the way that you described" if report["failure"] else "The model builds"
        return f"{what}: nothing to reduce."
    if report.get("captured", {}).get("differences"):
        return "The build fails in your program, but not by itself."
    if not repro and report["at_fault"] == "model":
        return f"Half precision makes the results wrong ({effort})."
    if not repro:
        return f"Stopped without an answer for the full model ({effort})."
    sizes = f"{report['model']['nodes']:,} nodes to {repro['nodes']:,}"
    if report["status"] == "partial":
        return f"Got from {sizes}, but without a result to rely on ({effort})."
    proof = "minimal, and confirmed" if repro["minimal"] else "confirmed"
    return f"Reduced {sizes}: {proof} in a fresh process ({effort})."


def flag_rows(report: Json, built: Json) -> Iterator[Row]:
    """For a stage or a workaround whose command is a script."""
    if flags := flags_behind(report, built):
        yield "Flags", flags


def builder_rows(report: Json, check: str | None) -> Iterator[Row]:
    yield from program_rows(report)
    if tensorrt := report["tensorrt"]:
        name = " ".join(filter(None, [tensorrt["product"], tensorrt["version"]]))
        yield "Builder", check or f"{name}, for {tensorrt['target']}"
        if board := tensorrt.get("board"):
            yield "On", ", ".join(filter(None, [board["destination"], board["model"], board["system"]]))
        yield from (("Warning", warning) for warning in tensorrt["warnings"])


def _rows(report: Json, folder: Path, check: str | None, given: Collection[str]) -> Iterator[Row]:
    tensorrt = report["tensorrt"]
    yield from builder_rows(report, check)
    if report["precision"]:
        yield "Precision", _precision(report["precision"])
    if report["status"] == "environment":
        yield "Fault", report["environment_fault"]
    elif report["status"] == "builds":
        yield "Settings", (native.quoted(report["flags"]) or "none") + "; trtexec's defaults for the rest"
        captured = report.get("captured")
        advice = _BY_SOURCE[captured["source"]] if captured else (*_OTHER_BUILDS, *_OTHER_FAILURES)
        yield "Try next", spelled(advice, Circumstances([*report["flags"], *given]), "\n")
    elif report["repro"]:
        yield from _fault_rows(report["failure"], report["repro"])
        yield "Reproduce", _command(report["repro"], tensorrt, folder, check)
        yield from _diagnosis_rows(report, folder)
        yield from _advice_rows(report)
        for other in report["other_faults"]:
            yield "", ""
            yield from _fault_rows(other["failure"], other["repro"], "Also")
            yield "Reproduce", _command(other["repro"], tensorrt, folder, check)
            yield from _advice_rows(other)
        if report["inventory"]:
            faults = (report, *report["other_faults"])
            yield "", ""
            yield "Inventory", "\n".join(fault["inventory"] for fault in faults if fault["inventory"])
        if report["status"] == "reduced" and (folder / "bundle.zip").exists():
            is_a_bug = any(fault["at_fault"] == "tensorrt" for fault in (report, *report["other_faults"]))
            yield "Report", f"{folder / 'report.html'}; {'send' if is_a_bug else 'packed in'} {folder / 'bundle.zip'}"
    elif report["at_fault"] == "model":
        yield "Cause", report["failure"]["cause"]
        yield from _diagnosis_rows(report, folder)
        yield from _advice_rows(report)
    if report["machine"]:
        yield "Machine", "\n".join(report["machine"])
    yield from (("Note", note) for note in report["notes"])


_OTHER_BUILDS = (
    "Check that these are the flags of the failing build: its precision, its workspace and its real shapes.",
    without("--python --trtexec --check", "Use the failing TensorRT (--python, --trtexec)."),
    without("--check", "Or use your own program as the test (--check)."),
)
_WHILE_IT_RUNS = without("--run --accuracy --check", "For a failure while the engine runs, add --run.")
_WRONG_RESULTS = without("--accuracy --check", "For wrong results, add --accuracy.")
_RARE = without("--repeat", "For a rare failure, add --repeat N.")
_OTHER_FAILURES = (_WHILE_IT_RUNS, _WRONG_RESULTS, _RARE)
_BY_SOURCE = {"onnx": _OTHER_FAILURES, "layers": (_WHILE_IT_RUNS, _RARE)}
"""For a program's build. The results of layers cannot be compared."""


def _precision(precision: Json) -> str:
    name = precision["name"]
    if precision["method"] == "flag":
        how = f"{name}, through the builder flag"
    else:
        how = f"{name}, by rewriting the model, as this TensorRT is strongly typed"
    verdicts = {True: "; the failure needs it", False: "; the repro fails in fp32 too", None: ""}
    return how + verdicts[precision["needed"]]


def _fault_rows(failure: Json, repro: Json, label: str = "Cause") -> Iterator[Row]:
    yield label, f"{failure['cause']}\n({failure['kind']}, in the {failure['stage']} stage)"
    if failure["layer"]:
        yield "Layer", failure["layer"]
    if failure["first_fault_layer"]:
        yield "First fault", failure["first_fault_layer"]
    nodes = [f"{node['name'] or 'unnamed, writes ' + node['output']} ({node['op']})" for node in repro["node_list"]]
    more = [f"and {repro['nodes'] - _MOST_NODES:,} more"] if len(nodes) > _MOST_NODES else []
    yield "Nodes", "\n".join(nodes[:_MOST_NODES] + more)
    if sources := dict.fromkeys(node["source"] for node in repro["node_list"][:_MOST_NODES] if "source" in node):
        yield "Source", "\n".join(sources)
    yield "Settings", native.quoted(repro["flags"]) or "it needs no flags"
    if repro["failed"] < repro["attempts"]:
        yield "Flaky", f"failed in {repro['failed']} of {repro['attempts']} builds"
    if repro["weak_identity"]:
        yield "Caution", "This failure prints no cause, so another that ends the same way would look like it."


def _command(repro: Json, tensorrt: Json, folder: Path, check: str | None) -> str:
    model = folder / repro["model"]
    if check:
        return check.replace("{model}", native.quoted([str(model)])).replace("{flags}", native.quoted(repro["flags"]))
    where = ""
    if board := tensorrt.get("board"):
        model, where = Path(repro["model"]), f"\nOn {board['destination']}, in a copy of the unpacked bundle."
    arguments = [str(model.with_suffix(".py"))] if tensorrt["python"] else [f"--onnx={model}", *repro["trtexec_flags"]]
    return native.command_line([*tensorrt["command"], *arguments]) + where


def _diagnosis_rows(report: Json, folder: Path) -> Iterator[Row]:
    passes = passing_verb(report["failure"]["stage"])
    if report["needs"]:
        yield "Needs", "\n".join(report["needs"])
    for limit in report["thresholds"]:
        subject = "your model" if limit["on"] == "model" else "the repro"
        sizes = f"at {limit['builds_at']}, not at {limit['fails_at']}"
        yield "Threshold", f"{limit['quantity']}: {subject} {passes} {sizes}"
    for workaround in report["workarounds"]:
        command = build_command(report, workaround, folder)
        yield "Workaround", f"{workaround['description']} Your full model {passes} with it:\n{command}"
        yield from flag_rows(report, workaround)
        yield from change_rows(workaround)
    if (report["matrix"] or report["tried"]) and not report["workarounds"]:
        built = sum(row["effect"] != "not applicable" for row in report["matrix"])
        effort = f", in {counted(built, 'build')} of the repro under different settings" if built else ""
        yield "Workaround", f"None found{effort}."
        if tried := [f"{attempt['description']} {attempt['outcome']}" for attempt in report["tried"]]:
            yield "No help", "\n".join(tried)
        if report["more_faults"]:
            command = native.command_line(["trtbisect", "fix", report["model"]["path"], *report["flags"]])
            yield "Go on", f"This failure has a cure, but another follows it. To cure them all:\n{command}"


def _advice_rows(fault: Json) -> Iterator[Row]:
    if fault["next_step"]:
        yield "At fault", AT_FAULT[fault["at_fault"]]
        yield "Next", fault["next_step"]
