"""Shrinks a log of any size to the lines that can bear on a failure, at the speed of a substring search."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

LONGEST_MESSAGE = 4000

_BLOCK_CHARS = 4 << 20
_LONGEST_LINE = 1 << 20
"""Enough for the list of a ForeignNode's nodes; the rest of a longer line is dropped."""

_EDGE_LINES = 2000
_FIRST_HITS, _LAST_HITS = 8, 4
_LINES_BEFORE, _LINES_AFTER = 2, 8
_REGION_MARKER = "]} metadata:"
# Each costs one pass over the log. A flood of one of them cannot crowd out the others.
_MARKERS = (
    "[E]",
    "ERROR",
    "Error Code",
    "CHECK",
    "Could not ",
    "Skipping tactic",
    "illegal ",
    "misaligned",
    "linked against",
    "Exceeded mem",
    "Timing Runner",
    _REGION_MARKER,
    "&&&&",
    "trtbisect:",
    "core dumped",
)


def condense(pieces: Iterable[str]) -> Iterator[str]:
    """The lines worth reading, in order. The pieces may be cut anywhere, and use \\n alone to end a line."""
    blocks = _whole_lines(pieces)
    block = next(blocks, None)
    first = True
    while block is not None:
        following = next(blocks, None)
        yield from _telling_lines(block, head=first, tail=following is None)
        block, first = following, False


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    dropping = False
    for piece in pieces:
        for start in range(0, len(piece), _BLOCK_CHARS):
            part = piece[start : start + _BLOCK_CHARS]
            if dropping:
                end = part.find("\n")
                if end < 0:
                    continue
                part, dropping = part[end:], False
            held += part
            if len(held) >= _BLOCK_CHARS:
                cut = held.rfind("\n") + 1
                if cut:
                    yield held[:cut]
                dropping = len(held) - cut > _LONGEST_LINE
                held = held[cut : cut + _LONGEST_LINE]
    if held:
        yield held


def _telling_lines(block: str, *, head: bool, tail: bool) -> Iterator[str]:
    spans = []
    if head:
        spans.append((0, _forward(block, 0, _EDGE_LINES)))
    if not spans or spans[0][1] < len(block):
        spans.append((_backward(block, len(block), _EDGE_LINES if tail else _LINES_BEFORE + 1), len(block)))
        spans.append((0, _forward(block, 0, _LINES_AFTER)))
        for marker in _MARKERS:
            spans += _spans_around(block, marker)
    done = 0
    for start, end in sorted(spans):
        if end > done:
            for line in block[max(start, done) : end].removesuffix("\n").split("\n"):
                if len(line) > LONGEST_MESSAGE:
                    line = _shorten(line)
                yield line
            done = end


def _shorten(line: str) -> str:
    if _REGION_MARKER in line[:LONGEST_MESSAGE] or "&&&& RUNNING" in line[:LONGEST_MESSAGE]:
        return line[:_LONGEST_LINE]
    return line[:LONGEST_MESSAGE]


def _spans_around(block: str, marker: str) -> Iterator[tuple[int, int]]:
    low, high = 0, len(block)
    for attempt in range(_FIRST_HITS + _LAST_HITS):
        onward = attempt < _FIRST_HITS
        hit = block.find(marker, low, high) if onward else block.rfind(marker, low, high)
        if hit < 0:
            return
        start, end = _backward(block, hit + 1, _LINES_BEFORE + 1), _forward(block, hit, _LINES_AFTER + 1)
        yield start, end
        low, high = (end, high) if onward else (low, start)


def _forward(block: str, position: int, lines: int) -> int:
    for _ in range(lines):
        position = block.find("\n", position) + 1
        if not position:
            return len(block)
    return position


def _backward(block: str, position: int, lines: int) -> int:
    for _ in range(lines):
        position = block.rfind("\n", 0, max(position - 1, 0)) + 1
        if not position:
            break
    return position
