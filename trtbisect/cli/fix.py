"""trtbisect fix"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trtbisect.cli import reduce as main
from trtbisect.cli.program import change_rows, print_repeat
from trtbisect.cli.rows import Row, print_rows
from trtbisect.cli.summary import builder_rows, flag_rows, print_summary
from trtbisect.jobs import api
from trtbisect.logs.model import AT_FAULT
from trtbisect.report.build_command import build_command
from trtbisect.support.errors import Interrupted
from trtbisect.support.files import Json
from trtbisect.support.system import native
from trtbisect.support.text import cause_in_a_line, counted, listed, part_in_percent

_MOST_NAMES = 4
_LONGEST_LIST = 240


def fix(
    context: typer.Context,
    arguments: main.ModelAndFlags = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="[default: trtbisect-out/MODEL-fix]")
    ] = None,
    freeze: Annotated[
        list[str] | None, typer.Option(metavar="NAME=V,V", help="Make this input a constant. Repeatable.")
    ] = None,
    approximate: Annotated[bool, typer.Option("--approximate", help="Accept results outside the tolerance.")] = False,
    split: Annotated[bool, typer.Option("--split", help="Leave the nodes without a cure to onnxruntime.")] = False,
    tolerance: main.Tolerance = None,
    atol: main.Atol = None,
    rtol: main.Rtol = None,
    no_run: Annotated[bool, typer.Option("--no-run", help="Do not run the engine, even if there is a GPU.")] = False,
    load_inputs: main.LoadInputs = None,
    reference: main.Reference = None,
    dims: main.Dim = None,
    python: main.Python = None,
    trtexec: main.Trtexec = None,
    check: main.Check = None,
    ssh: main.Ssh = None,
    fail_regex: main.FailRegex = None,
    fail_codes: main.FailCode = None,
    timeout: main.Timeout = None,
    budget: main.Budget = None,
    jobs: main.Jobs = None,
    repeat: main.Repeat = 1,
    anonymize: main.Anonymize = False,
    build: main.Build = None,
    as_json: main.AsJson = False,
) -> None:
    """Change the model and flags until it builds, and gives the right results."""
    try:
        result = main.call_job(api.fix, context, run=not no_run)
    except Interrupted as stop:
        if stop.report.get("fix"):
            _print(api.Result(stop.directory, stop.report), check, as_json)
        raise
    _print(result, check, as_json)
    if not as_json:
        print_repeat(result, context.obj)
    raise typer.Exit(result.exit_code)


def _print(result: api.Result, check: str | None, as_json: bool) -> None:
    report = result.report
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["fix"] is None:
        print_summary(result, check)
    else:
        from trtbisect.report.fix_report import headline

        effort = f"{counted(report['stats']['builds'], 'build')}, {report['stats']['seconds']:.1f} s"
        rows = (*builder_rows(report, check), *_rows(report, result.directory))
        print_rows(f"{headline(report)} ({effort}).", rows, "yellow" if result.status == "blocked" else "green")


def _rows(report: Json, folder: Path) -> Iterator[Row]:
    from trtbisect.report.fix_report import candidate_table, exclusion

    fix = report["fix"]
    for number, step in enumerate(fix["steps"], 1):
        lines = [step["description"], *_details(step)]
        yield f"Step {number}", "\n".join(lines)
    for left in fix["left_to_onnxruntime"]:
        yield "No cure", "\n".join([left["inventory"], *_details(left), left["next_step"]])
    if table := candidate_table(report):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        yield "Candidates", "\n".join([*lines, fix["choice"]]).rstrip()
    if fix["builds"] or fix["stages"] or fix["partial"]:
        yield "Results", fix["checked"]["summary"]
    if names := exclusion(report):
        where = f"{folder / 'report.html'} has the {counted(len(fix['int8']['nodes_to_exclude']), 'node')} to exclude."
        yield "Quantizer", names if len(names) <= _LONGEST_LIST else where
    if fix["milliseconds"] is not None and not table:
        yield "Time", f"{fix['milliseconds']:.3g} ms on the GPU for one run, on the first set of inputs."
    for number, stage in enumerate(fix["stages"], 1):
        model = folder / stage["model"]
        how = f"{model}, in onnxruntime ({counted(stage['nodes'], 'node')})"
        label = f"Stage {number}" if len(fix["stages"]) > 1 else "Build"
        yield label, build_command(report, stage, folder) if stage["runs_on"] == "tensorrt" else how
        if "when" in stage:
            yield "When", ", ".join(f"{name} is {json.dumps(value)}" for name, value in stage["when"].items())
        if stage["runs_on"] == "tensorrt":
            yield from flag_rows(report, stage)
        if "changes" in stage:
            yield from change_rows(stage)
        elif stage["function"]:
            yield "Own builder", f"Call {stage['function']}(builder, network, config) from {folder / stage['script']}."
        if stage["engine"]:
            yield "Engine", stage["engine"]
        if stage["needs"]:
            yield "Needs", stage["needs"]
    if fix["status"] == "split":
        yield "Split", f"TensorRT does {part_in_percent(fix['share_in_tensorrt'])} of the work."
        yield "Run", native.command_line(["python", str(folder / "run.py"), "IN.npz", "OUT.npz"])
    for obstacle in fix["remaining"]:
        names = f": {listed(obstacle['nodes'], _MOST_NAMES)}" if obstacle["nodes"] else ""
        yield "Remains", "\n".join([obstacle["inventory"] + names, *_details(obstacle)])
        yield "At fault", AT_FAULT[obstacle["at_fault"]]
        yield "Next", obstacle["next_step"]
    if fix["partial"]:
        yield "So far", str(folder / fix["partial"]["model"])
    for bug in fix["bugs"]:
        yield (
            "TensorRT bug",
            f"{cause_in_a_line(bug['cause'])}\nSend {folder / (bug['bundle'] or bug['repro'])}",
        )
    yield "Report", str(folder / "report.html")
    yield from (("Note", note) for note in report["notes"])


def _details(item: Json) -> Iterator[str]:
    if item["nodes"] or (item["cause"] and "options" in item and item["cause"] not in item["next_step"]):
        yield f"Cause: {cause_in_a_line(item['cause'])}"
    yield from (f"From {source}" for source in item["sources"][:_MOST_NAMES])
