"""Keeping track of which builds overlap."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Overlap:
    """Lets builds run together, or one of them alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = self._arrivals = self._waiting_alone = 0
        self._turn = threading.Lock()

    @contextmanager
    def join(self) -> Iterator[Callable[[], bool]]:
        """Yields a function that says whether any other build has overlapped this one."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting_alone)
            self._running += 1
            self._arrivals += 1
            crowded, arrival = self._running > 1, self._arrivals
        try:
            yield lambda: crowded or self._arrivals > arrival
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._waiting_alone += 1
            self._changed.wait_for(lambda: not self._running)
        try:
            with self._turn:
                yield
        finally:
            with self._changed:
                self._waiting_alone -= 1
                self._changed.notify_all()
