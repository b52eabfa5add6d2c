"""Picks, from a run's messages, the one that explains why it ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trtbisect.logs.kinds import NO_IMPLEMENTATION, follow_on_stage, kind_of, poisoning_code, stage_of
from trtbisect.logs.layers import closing_layer, is_foreign
from trtbisect.logs.transcript import Message, Transcript, is_alarm, is_python_error

_PARSER_FRAME = re.compile(r"While parsing node|ModelImporter\.cpp:\d{1,6}: (?:input|output|name|op_type): ")
# A refused setting is left at its default and the build goes ahead. The reason for an invalid node, or for one that
# has no shape, comes in another message.
_LESSER_ERROR = re.compile(
    r"(?:builderConfig\.cpp|IBuilderConfig)::set|Invalid Node - [^\n]{0,1000}\Z|shape can not be computed for node"
)
_FATAL_WARNINGS = ("initialization failure", "Failed to create TensorrtExecutionProvider")
_MEMORY = ("gpu-memory", "workspace")
_KILLERS = ("environment", "host-memory", "gpu-memory", "assertion")


@dataclass(frozen=True)
class Chain:
    root: Message | None
    """The first message that gives a reason."""
    closing: Message | None
    """The error that ended the run, which may be the root itself."""
    verbose_reason: Message | None = None
    is_survivable: bool = False
    """True if the root only cost a layer one of its tactics, which is a normal part of a build."""


@dataclass(frozen=True)
class _LostTactic:
    """One tactic that did not work. The build carries on unless the layer has no other."""

    reason: Message
    skip: Message | None


def find_chain(run: Transcript, *, died: bool, stopped: bool) -> Chain:
    """`stopped` means from outside, by a time limit or the kernel, so that no message led up to it."""
    closing = next((message for message in run.messages if NO_IMPLEMENTATION in message.lines[0].lower()), None)
    messages = [message for message in run.messages if message is closing or not _is_echo(message)]
    attempt, errors = _split(messages, closing)
    fatal = errors[0] if errors else None
    if poison := _first_poison(messages, fatal):
        return Chain(poison, closing or fatal)
    if stopped:
        return Chain(None, None)
    if fatal and fatal is not closing:
        if attempt and attempt.skip is None and _wraps(fatal, attempt.reason):
            return Chain(attempt.reason, closing or fatal)
        return Chain(fatal, closing or fatal)
    if closing:
        if attempt and _explains(attempt, closing):
            if attempt.reason.severity == "info":
                return Chain(closing, closing, attempt.reason)
            if closing.kind != "workspace" or attempt.reason.kind == "gpu-memory":
                return Chain(attempt.reason, closing)
        return Chain(closing, closing)
    other = _last_words(messages) if died else _other_error(messages)
    if attempt and attempt.reason.timed == run.timed and attempt.reason.severity != "info":
        survived = attempt.skip is not None and attempt.skip.severity != "info"
        if not (survived and (died or other)) and not (died and other and other.kind != "compiler"):
            return Chain(attempt.reason, None, is_survivable=_is_survivable(attempt))
    return Chain(other, None)


def _is_survivable(attempt: _LostTactic) -> bool:
    skip = attempt.skip
    if skip is None or (attempt.reason.severity == "raw" and not attempt.reason.is_skip):
        return False
    return skip.severity == "warning" or skip.skips_a_later_tactic or attempt.reason.kind in _MEMORY


def _is_echo(message: Message) -> bool:
    first = message.lines[0]
    return not message.is_skip and bool(follow_on_stage(first[:600]) or _PARSER_FRAME.search(first))


def _first_poison(messages: list[Message], fatal: Message | None) -> Message | None:
    """A fault on the GPU is reported late, so a CUDA error just before it is the same fault."""
    for message in messages:
        if message.severity != "info" and message.kind == "cuda-fault" and poisoning_code(message.lines[0]):
            return message
        if message is fatal and fatal.kind != "cuda-fault":
            break
    return None


def _split(messages: list[Message], closing: Message | None) -> tuple[_LostTactic | None, list[Message]]:
    """The errors of TensorRT's that nothing recovered from, and the last attempt before them."""
    attempt = None
    errors: list[Message] = []
    lead_in: Message | None = None
    for message in messages:
        if message is closing:
            errors = [error for error in errors if stage_of(error.text) not in ("setup", "parse", "load")]
            errors.append(message)
            break
        if message.is_skip:
            if errors and all(error.kind in _MEMORY for error in errors):
                lead_in, errors = errors[0], []
            if closing or not errors:
                if lead_in and lead_in.timed != message.timed:
                    lead_in = None
                attempt, lead_in, errors = _LostTactic(lead_in or message, message), None, []
        elif not errors and _is_lead_in(message):
            if lead_in is None or lead_in.severity != "raw" or lead_in.timed != message.timed:
                lead_in = message
            if message.severity == "raw":
                attempt = _LostTactic(lead_in, None)
        elif _is_tensorrt_error(message):
            errors.append(message)
    return attempt, [error for error in errors if not _LESSER_ERROR.search(error.text)] or errors


def _is_lead_in(message: Message) -> bool:
    """Whether this is printed just before a tactic is skipped or the build is given up."""
    first = message.lines[0]
    if message.severity == "warning":
        return message.kind == "gpu-memory"
    if message.severity != "raw" or "Error Code" in first or is_python_error(first.replace("MyelinCheck", " ")):
        return False
    return is_alarm(first) and (message.kind in ("compiler", "no-kernel") or "CHECK" in first)


def _is_tensorrt_error(message: Message) -> bool:
    first = message.lines[0]
    if message.severity not in ("error", "raw"):
        return False
    if "Error Code" in first or " In function " in first or first.startswith(("In node ", "Accuracy mismatch")):
        return True
    return message.severity == "error" and message.from_tensorrt


def _wraps(error: Message, reason: Message) -> bool:
    """Whether the error repeats what Myelin printed to standard error, which is the less truncated of the two."""
    if "CHECK" in error.text:
        return reason.lines[0].removeprefix("Internal Error: ")[:80] in error.text
    return "CHECK" in reason.text and kind_of(error.text) == "compiler"


def _explains(attempt: _LostTactic, closing: Message) -> bool:
    if attempt.reason.timed != closing.timed:
        return False
    from_myelin = "myelin" in attempt.reason.text.lower()
    if not is_foreign(closing_layer(closing.text) or ""):
        return not from_myelin
    return from_myelin or not (attempt.skip and attempt.skip.skips_a_later_tactic)


def _is_other_error(message: Message) -> bool:
    if message.severity == "warning":
        return any(phrase in message.lines[0] for phrase in _FATAL_WARNINGS)
    return not message.is_skip and not _is_lead_in(message)


def _other_error(messages: list[Message]) -> Message | None:
    """The best of what remains when TensorRT's logger gave no reason."""
    errors = [message for message in messages if _is_other_error(message)]
    return min(errors, key=lambda error: (error.kind == "unknown", not _is_sure(error)), default=None)


def _is_sure(message: Message) -> bool:
    """An unprefixed line with a telling phrase may be no more than the rest of a verbose message."""
    first = message.lines[0]
    return message.severity != "raw" or is_alarm(first) or is_python_error(first) or message.kind in _KILLERS


def _last_words(messages: list[Message]) -> Message | None:
    """What a process said as it died. It outlived anything that it said earlier."""
    sure = [message for message in messages if _is_sure(message) and message.severity != "info"]
    # With trtexec's two streams pasted one after the other, warnings may come last.
    last = next((message for message in reversed(sure) if message.severity != "warning" or message.is_skip), None)
    return last if last and _is_other_error(last) else None
