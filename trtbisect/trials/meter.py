"""Time, builds and nodes left: for the progress line, the budget and the report."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trtbisect.support.text import cause_in_a_line


class OutOfTime(Exception):
    """The budget is spent."""


@dataclass(frozen=True)
class Progress:
    """Where a run stands."""

    phase: str
    nodes: int | None
    """Nodes left; None until the model is read."""
    builds: int
    seconds: float
    news: str = ""
    """What has just been found or done. It is told once."""
    runs: int = 0
    """Of a model on the CPU."""
    best: str = ""
    """The best figure of the search under way."""


@dataclass
class Cost:
    builds: int = 0
    seconds: float = 0.0
    """Wall time, without that of the phases inside this one."""
    build_seconds: float = 0.0
    """Summed over builds, which may overlap."""


class Meter:
    def __init__(self, budget: float | None = None, listener: Callable[[Progress], None] | None = None) -> None:
        self._budget, self._listener = budget, listener
        self._start = self._phase_start = time.monotonic()
        self._lock = threading.Lock()
        self.phase = "starting"
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)
        self.builds = self.reused = self.runs = 0
        self._best = ""
        self.history: list[tuple[float, int]] = []
        """Seconds since the start, and nodes left from then on."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def seconds_left(self) -> float | None:
        return None if self._budget is None else self._budget - self.seconds

    def require_time(self) -> float | None:
        """The seconds left, if there is a budget. Raises OutOfTime once it is spent."""
        if (left := self.seconds_left()) is not None and left <= 0:
            raise OutOfTime
        return left

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def count_build(self, phase: str, seconds: float) -> None:
        with self._lock:
            self.builds += 1
            self.costs[phase].builds += 1
            self.costs[phase].build_seconds += seconds
            self._tell()

    def count_run(self) -> None:
        with self._lock:
            self.runs += 1
            self._tell()

    def note_best(self, figure: str) -> None:
        self._best = figure

    def count_reuse(self) -> None:
        self.reused += 1

    def count_nodes(self, nodes: int) -> None:
        with self._lock:
            if not self.history or self.history[-1][1] != nodes:
                self.history.append((self.seconds, nodes))
                self._tell()

    def announce(self, news: str) -> None:
        with self._lock:
            self._tell(news)

    def announce_failure(self, what: str, cause: str) -> None:
        self.announce(f"{what}: {cause_in_a_line(cause)}")

    def _switch(self, phase: str) -> str:
        with self._lock:
            outer, now = self.phase, time.monotonic()
            self.costs[outer].seconds += now - self._phase_start
            self.phase, self._phase_start = phase, now
            self._tell()
        return outer

    def _tell(self, news: str = "") -> None:
        if self._listener:
            nodes = self.history[-1][1] if self.history else None
            self._listener(Progress(self.phase, nodes, self.builds, self.seconds, news, self.runs, self._best))
