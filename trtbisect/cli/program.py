"""`-- COMMAND` on the command line, and in the summary."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtbisect.cli.rows import Row, print_rows
from trtbisect.jobs.api import Result
from trtbisect.support.errors import InputError
from trtbisect.support.files import Json
from trtbisect.support.system import native
from trtbisect.support.text import cause_in_a_line

_MOST_LINES = 24
_ENDINGS = {
    "passed": "passed",
    "failed": "failed",
    "crashed": "never returned",
    "timed out": "did not end within --timeout",
    "stopped": "was stopped",
}


@dataclass(frozen=True)
class TypedProgram:
    command: list[str]
    own_words: list[str]
    """What was typed before the two dashes."""


def split_at_dashes(arguments: Sequence[str]) -> tuple[list[str], TypedProgram | None]:
    """Two dashes may also stand before a model."""
    if "--" not in arguments or arguments[0] in ("explain", "sweep", "versions", "doctor", "trtexec", "polygraphy"):
        return list(arguments), None
    own, command = list(arguments[: arguments.index("--")]), list(arguments[arguments.index("--") + 1 :])
    if not command and not any(word.lower().endswith(".onnx") for word in own):
        raise InputError("no command follows the two dashes; run trtbisect -- python build.py")
    is_data = len(command) == 1 and os.path.isfile(command[0]) and not _may_be_a_program(command[0])
    if not command or is_data or command[0].lower().endswith(".onnx"):
        return list(arguments), None
    return own or ["reduce"], TypedProgram(command, own)


def _may_be_a_program(path: str) -> bool:
    return path.endswith((".py", ".sh")) or any(
        name == path and os.access(name, os.X_OK) for name in native.program_names(path)
    )


def program_rows(report: Json) -> Iterator[Row]:
    if not (captured := report.get("captured")):
        return
    made = "from an ONNX model" if captured["source"] == "onnx" else "made layer by layer"
    yield "Program", f"Its build {captured['chosen']} of {captured['builds']}, {made}, {_ENDINGS[captured['ending']]}."
    if captured["differences"]:
        if captured["cause"]:
            yield "Cause", cause_in_a_line(captured["cause"])
        yield "Differences", "\n".join(captured["differences"])
        yield "Next", report["next_step"]
    elif captured["unrecorded"]:
        yield "Not recorded", "\n".join(captured["unrecorded"])


def print_repeat(result: Result, typed: TypedProgram | None) -> None:
    if typed and (captured := result.report.get("captured")):
        print_rows(
            None, [("Repeat", "Without the program:\n" + _repeating(captured, result.directory, typed.own_words))]
        )


def change_rows(built: Json) -> Iterator[Row]:
    """The lines that the user's program needs, for a stage or a workaround."""
    changes = built.get("changes", [])
    if len(changes) > _MOST_LINES:
        yield (
            "Your program",
            "\n".join([*changes[: _MOST_LINES // 2], "# report.json has all the lines, under `changes`."]),
        )
    elif changes:
        yield "Your program", "\n".join(changes)


def _repeating(captured: Json, folder: Path, own: list[str]) -> str:
    job, words = (own[:1], own[1:]) if own[:1] in (["fix"], ["reduce"]) else ([], own)
    after_build = {at + 1 for at, word in enumerate(words) if word == "--build"}
    words = [word for at, word in enumerate(words) if word.partition("=")[0] != "--build" and at not in after_build]
    given = {word.partition("=")[0] for word in words}
    if given.isdisjoint({"--python", "--trtexec", "--check", "--ssh"}):
        words += ["--python", captured["python"]]
    if given.isdisjoint({"-o", "--output"}):
        words += ["-o", str(folder)]
    return native.command_line(["trtbisect", *job, str(folder / captured["model"]), *captured["flags"], *words])
