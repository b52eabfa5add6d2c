"""A child's output, kept within a fixed size."""

from __future__ import annotations

import re
from collections import deque

_HEAD_BYTES = 16 << 20
_TAIL_BYTES = 8 << 20
_MIDDLE_LINES = 2000
_LINE_BYTES = 4096
_ERROR = re.compile(rb"\[[EF]\] |trtbisect: ")
_NOT_VERBOSE = re.compile(rb"^(?![^\n]{0,40}\[V\] )[^\n]", re.M)


class BoundedLog:
    """Keeps the head and the tail whole, and from between them the first errors and other non-verbose lines."""

    def __init__(self, head_bytes: int = _HEAD_BYTES, tail_bytes: int = _TAIL_BYTES) -> None:
        self._head_bytes, self._tail_bytes = head_bytes, tail_bytes
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self._middle: list[bytes] = []
        self._open_line = b""
        self._dropped = 0
        # Errors have room of their own, so that a flood of chatter cannot push out the cause.
        self._room = {_ERROR: _MIDDLE_LINES, _NOT_VERBOSE: _MIDDLE_LINES}

    def add(self, data: bytes) -> None:
        free = 0 if self._tail else self._head_bytes - len(self._head)
        self._head += data[:free]
        if len(data) <= free:
            return
        self._tail.append(data[free:])
        self._tail_size += len(data) - free
        while self._tail_size - len(self._tail[0]) >= self._tail_bytes:
            oldest = self._tail.popleft()
            self._tail_size -= len(oldest)
            self._sift(oldest)

    def text(self) -> str:
        gap = b"\n[... %d bytes of output left out ...]\n" % self._dropped if self._dropped else b""
        data = b"".join([self._head, gap, *self._middle, self._open_line, *self._tail])
        return data.decode(errors="replace").replace("\r\n", "\n")

    def _sift(self, data: bytes) -> None:
        if not self._dropped:
            # The head's unfinished line belongs with its other half.
            start = self._head.rfind(b"\n", -_LINE_BYTES) + 1
            if start:
                self._open_line = bytes(self._head[start:])
                del self._head[start:]
        self._dropped += len(data)
        lines, newline, rest = (self._open_line + data).rpartition(b"\n")
        self._open_line = rest[:_LINE_BYTES]
        lines += newline
        if lines.count(b"[V] ") == lines.count(b"\n"):  # The usual flood, and far cheaper to count than to search.
            return
        starts: set[int] = set()
        for pattern in self._room:
            position = 0
            while self._room[pattern] and (match := pattern.search(lines, position)):
                starts.add(lines.rfind(b"\n", 0, match.start()) + 1)
                position = lines.index(b"\n", match.start()) + 1
                self._room[pattern] -= 1
        self._middle += [lines[start : lines.index(b"\n", start)][:_LINE_BYTES] + b"\n" for start in sorted(starts)]
