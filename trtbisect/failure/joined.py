"""Cuts a log that lost its newlines, as in a form or a chat, back into lines."""

from __future__ import annotations

import re
from itertools import pairwise

_STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\][ ]"
_STAMPED = re.compile(_STAMP + r"\[")
_LOGGED = rf"""
    (?:{_STAMP})?(?:\[TRT\]\ )?\[[FEWIVX!]\]\ (?:\[TRT\]\ )?
  | (?:\d{{4}}-\d\d-\d\d\ [\d:.]{{8,20}}\ )?\[[FEWIV]:onnxruntime | [FEWI]\d{{4}}\ \d\d:\d\d:\d\d\.
  | \[TensorRT\]\ [A-Z_]{{4,14}}: | \d:\d\d:\d\d\.\d{{9}}\ {{1,8}}\d
  | \d{{4}}-\d\d-\d\d\ [\d:.,]{{8,20}}\ [-|]\  | &&&&\ [A-Z] | trtbisect:\ (?:stage|crashed|timed)
"""
# After a colon or a bracket these are the text of a message that has already begun.
_UNPREFIXED = r"""(?<![:\]]\ )(?<![(_])(?:
    (?:ERROR|WARNING|INFO):\  | Traceback\ \(most | terminate\ called | what\(\):
  | (?:Attribute|Type|Value|Import|ModuleNotFound|FileNotFound|Assertion|OS)Error:\  | \b(?:Runtime|Memory)Error:
  | Internal\ Error:\  | \b\w{1,60}\.[ch]pp:\d{1,6}:\ D?CHECK | Could\ not\ (?:load\ library|open\ file)
  | \[TRT\]\  | (?:\[[\w.:~]{1,200}\]|\bI[A-Z]\w{1,40}::\w{1,60}:)\ Error\ Code | Node\ name:
)"""
_ALWAYS_APART = r"""(?:name|op_type):\ " | Segmentation\ fault | Aborted\b | Bus\ error | \bKilled\b"""
_OPENING = re.compile(f"{_LOGGED} | {_UNPREFIXED} | {_ALWAYS_APART}", re.VERBOSE)


def has_several_stamps(line: str) -> bool:
    first = _STAMPED.search(line)
    return first is not None and _STAMPED.search(line, first.end()) is not None


def unjoined(line: str) -> list[str]:
    """A new line starts wherever a log's prefix does, or a message that is known to come without one."""
    starts = [found.start() for found in _OPENING.finditer(line) if found.start()]
    pieces = (line[start:end] for start, end in pairwise([0, *starts, len(line)]))
    # A string that a program printed as it is in source code still has its newlines, as backslash and n.
    return [part for piece in pieces for part in piece.rstrip(" ").split("\\n" if piece.endswith("\\n") else "\n")]
