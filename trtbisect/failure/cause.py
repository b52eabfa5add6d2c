"""Picks, from a run's messages, the one that explains why it ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trtbisect.failure.kinds import NO_IMPLEMENTATION, follow_on_stage, kind_of
from trtbisect.failure.layers import closing_layer, is_foreign
from trtbisect.failure.transcript import Message, Transcript, is_python_error

_TACTIC = re.compile(r"Skipping tactic ?(\w{1,20})")
_PARSER_FRAME = re.compile(r"While parsing node|ModelImporter\.cpp:\d{1,6}: (?:input|output|name|op_type): ")
_MEMORY = ("gpu-memory", "workspace")


@dataclass(frozen=True)
class Chain:
    root: Message | None
    """The first message that gives a reason."""
    closing: Message | None
    """The error that ended the run, which may be the root itself."""
    verbose_reason: Message | None = None


@dataclass(frozen=True)
class _Attempt:
    """One tactic that did not work. The build carries on unless the layer has no other."""

    reason: Message
    skip: Message | None


def find_chain(run: Transcript, *, died: bool, timed_out: bool) -> Chain:
    messages = run.messages
    closing = next((message for message in messages if NO_IMPLEMENTATION in message.lines[0].lower()), None)
    attempt, errors = _split(messages, closing)
    fatal = errors[0] if errors else None
    before_the_end = messages[: _position(messages, fatal) + 1] if fatal else messages
    for message in before_the_end:
        if message.severity != "info" and kind_of(message.lines[0]) == "cuda-fault":
            return Chain(message, closing or fatal)
    if timed_out:
        return Chain(None, None)
    if fatal and fatal is not closing:
        if attempt and attempt.skip is None and _wraps(fatal, attempt.reason):
            return Chain(attempt.reason, fatal)
        return Chain(_fullest(errors), closing or fatal)
    if closing:
        if attempt and _explains(attempt, closing):
            if attempt.reason.severity == "info":
                return Chain(closing, closing, attempt.reason)
            if "insufficient workspace" not in closing.text or kind_of(attempt.reason.text) == "gpu-memory":
                return Chain(attempt.reason, closing)
        return Chain(closing, closing)
    if attempt and attempt.reason.timed == run.timed and attempt.reason.severity != "info" and not run.built:
        got_past = attempt.skip is not None and attempt.skip.severity != "info"
        if not got_past or not (died or _other_error(messages, died=False)):
            return Chain(attempt.reason, None)
    return Chain(_other_error(messages, died=died), None)


def _split(messages: list[Message], closing: Message | None) -> tuple[_Attempt | None, list[Message]]:
    """The last attempt before the first error of TensorRT's that nothing recovered from, and the errors from there."""
    attempt = None
    errors: list[Message] = []
    lead_in: Message | None = None
    for message in messages:
        first = message.lines[0]
        if "Skipping tactic" in first:
            if errors and all(kind_of(error.text) in _MEMORY for error in errors):
                lead_in, errors = errors[0], []
            if not errors:
                attempt, lead_in = _Attempt(lead_in or message, message), None
        elif message is not closing and (follow_on_stage(first) or _PARSER_FRAME.search(first)):
            continue
        elif not errors and _is_lead_in(message):
            if lead_in is None or lead_in.severity != "raw" or lead_in.timed != message.timed:
                lead_in = message
            if message.severity == "raw":
                attempt = _Attempt(lead_in, None)
        elif message is closing or _is_tensorrt_error(message):
            errors.append(message)
            if message is closing:
                break
    return attempt, errors


def _is_lead_in(message: Message) -> bool:
    """Whether this is printed just before a tactic is skipped or the build is given up."""
    first = message.lines[0]
    if message.severity == "warning":
        return kind_of(first) == "gpu-memory"
    if message.severity != "raw" or "Error Code" in first or is_python_error(first.replace("MyelinCheck", " ")):
        return False
    return kind_of(first) in ("compiler", "no-kernel") and NO_IMPLEMENTATION not in first.lower()


def _is_tensorrt_error(message: Message) -> bool:
    first = message.lines[0]
    if message.severity in ("error", "raw") and ("Error Code" in first or first.startswith("In node ")):
        return True
    return message.severity == "error" and message.from_tensorrt


def _wraps(error: Message, reason: Message) -> bool:
    """Whether the error repeats what Myelin printed to standard error, which is the less truncated of the two."""
    return kind_of(error.text) == "compiler" and (
        "CHECK" not in error.text or reason.lines[0].removeprefix("Internal Error: ")[:80] in error.text
    )


def _explains(attempt: _Attempt, closing: Message) -> bool:
    if attempt.reason.timed != closing.timed:
        return False
    if not is_foreign(closing_layer(closing.text) or ""):
        return "myelin" not in attempt.reason.text.lower()
    # A ForeignNode has one tactic, number 0. Any other was some other layer's.
    tactic = _TACTIC.search(attempt.skip.lines[0]) if attempt.skip else None
    return tactic is None or not tactic[1].strip("0x") or "myelin" in attempt.reason.text.lower()


def _fullest(errors: list[Message]) -> Message:
    """Some releases print each error twice, first without its code and place."""
    if len(errors) > 1 and "Error Code" not in errors[0].text and errors[0].lines[0].strip() in errors[1].text:
        return errors[1]
    return errors[0]


def _other_error(messages: list[Message], *, died: bool) -> Message | None:
    """The best of what remains when TensorRT's logger gave no reason."""
    errors = [
        message
        for message in messages
        if "Skipping tactic" not in message.lines[0]
        and not _is_lead_in(message)
        and not follow_on_stage(message.lines[0])
        and not _PARSER_FRAME.search(message.lines[0])
        and (message.severity != "warning" or "initialization failure" in message.lines[0])
    ]
    if died:
        # Only last words count: the process outlived anything earlier.
        return errors[-1] if errors and errors[-1] is messages[-1] else None
    understood = (message for message in errors if kind_of(message.text) != "unknown")
    return next(understood, errors[0] if errors else None)


def _position(messages: list[Message], wanted: Message) -> int:
    return next(index for index, message in enumerate(messages) if message is wanted)
