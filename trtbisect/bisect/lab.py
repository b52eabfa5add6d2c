"""Runs candidates on the builder: in parallel, never twice, and within the budget."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.crowd import Crowd
from trtbisect.bisect.journal import Journal, is_longer
from trtbisect.bisect.meter import Meter
from trtbisect.builders.base import Builder, Goal, Outcome, Request
from trtbisect.failure.model import Failure
from trtbisect.failure.reader import read_failure
from trtbisect.files import file_digest


class OutOfTime(Exception):
    """The budget is spent."""


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    failure: Failure | None
    """None when it passed, or says nothing."""

    @staticmethod
    def of(outcome: Outcome) -> Trial:
        if outcome.passed or outcome.cancelled or outcome.inconclusive:
            return Trial(outcome, None)
        failure = read_failure(
            outcome.log,
            stage=outcome.stage,
            signal=outcome.signal,
            crash_site=outcome.crash_site,
            timed_out=outcome.timed_out,
        )
        return Trial(outcome, failure)


@dataclass(frozen=True)
class Pending:
    future: Future[Trial]
    cancel: threading.Event
    timeout: float | None

    def answers(self, timeout: float | None) -> bool:
        """Whether this build, finished or not, can stand for one with the given limit."""
        if not self.future.done():
            return not self.cancel.is_set() and not is_longer(timeout, self.timeout)
        if self.future.cancelled() or self.future.exception():
            return False
        outcome = self.future.result().outcome
        return not outcome.cancelled and not (outcome.timed_out and is_longer(timeout, self.timeout))


class Lab:
    """Called from one thread; the builds run on others."""

    def __init__(
        self,
        builder: Builder,
        journal: Journal,
        meter: Meter,
        jobs: int,
        timeout: float | None,
        goal: Goal = "build",
        criteria: object = None,
    ) -> None:
        """`criteria` is whatever else decides an outcome, such as a check's --fail-regex; its repr keys the journal."""
        self.builder, self.meter, self.jobs = builder, meter, jobs
        self.timeout, self.goal = timeout, goal
        self._journal = journal
        # Callers keep to `jobs`. The extra threads are for abandoned builds that are still winding down.
        self._threads = ThreadPoolExecutor(3 * jobs + 4, "build")
        self._pending: dict[tuple[str, str], Pending] = {}
        self._serial = itertools.count()
        self._crowd = Crowd()
        self._file_digest = cache(file_digest)
        self.toolchain = tools = builder.toolchain()
        programs = [_stamp(word) for word in tools.command]
        self._context = (programs, tools.name, tools.driver, tools.gpus, sorted(tools.libraries), criteria)

    def submit(
        self,
        candidate: Candidate,
        timeout: float | None,
        *,
        goal: Goal | None = None,
        attempt: str = "",
        fresh: bool = False,
        verbose: bool = False,
        path: Path | None = None,
        started: Future[Outcome] | None = None,
    ) -> Pending:
        """Starts a build, unless the same one is finished or under way.

        A named `attempt` bypasses the journal. `path` is a file that already holds the candidate, and `started`
        a build of it that is already running.
        """
        goal = goal or self.goal
        files = [self._file_digest(Path(name)) for name in candidate.settings.side_files()]
        identifying = (candidate.digest, goal, verbose, self._context, files)
        key = hashlib.sha256(repr(identifying).encode()).hexdigest()
        pending = self._pending.get((key, attempt))
        if pending and pending.answers(timeout):
            return pending
        cancel = threading.Event()
        future: Future[Trial] = Future()
        if not attempt and (outcome := self._journal.find(key, timeout)):
            self.meter.count_reuse()
            future.set_result(Trial.of(outcome))
        else:
            model = path or candidate.graph.store.folder / f"candidate{next(self._serial)}.onnx"
            request = Request(model, candidate.settings, timeout, goal, verbose, fresh)
            content = None if path else candidate.content
            job = _Job(request, content, None if attempt else key, self.meter.phase, cancel, started)
            future = self._threads.submit(self._run, job)
        self._pending[key, attempt] = pending = Pending(future, cancel, timeout)
        return pending

    def build(self, candidate: Candidate, goal: Goal | None = None) -> Trial:
        """One build under the user's own time limit."""
        return self.result(self.submit(candidate, self.timeout, goal=goal))

    def gather(self, submissions: Iterable[Pending]) -> list[Trial]:
        """Draws on a lazy series of submissions so that `jobs` run at a time."""
        submitted = []
        for pending in submissions:
            submitted.append(pending)
            while len(running := [other.future for other in submitted if not other.future.done()]) >= self.jobs:
                self.wait_for_any(running)
        return [self.result(pending) for pending in submitted]

    def result(self, pending: Pending) -> Trial:
        self.wait_for_any([pending.future])
        return pending.future.result()

    def wait_for_any(self, futures: Iterable[Future[Any]]) -> None:
        left = self.meter.seconds_left()
        if (left is not None and left <= 0) or not wait(futures, left, FIRST_COMPLETED).done:
            raise OutOfTime

    def abandon(self, but: str | None = None) -> None:
        """Gives up the builds under way, except for the attempt named `but`."""
        for (_, attempt), pending in self._pending.items():
            if attempt != but and not pending.future.done():
                pending.cancel.set()

    def close(self) -> None:
        self.abandon()
        self.builder.close()
        self._threads.shutdown(cancel_futures=True)
        self._journal.close()

    def _run(self, job: _Job) -> Trial:
        if job.content is not None:
            job.request.model.write_bytes(job.content)
        try:
            with self._crowd.join() as had_company:
                trial = Trial.of(job.started.result() if job.started else self.builder.build(job.request, job.cancel))
            if had_company() and trial.failure and trial.failure.kind in ("gpu-memory", "host-memory"):
                # The other builds may have taken the memory.
                with self._crowd.alone():
                    trial = Trial.of(self.builder.build(job.request, job.cancel))
        finally:
            if job.content is not None:
                job.request.model.unlink(missing_ok=True)
        if not trial.outcome.cancelled:
            self.meter.count_build(job.phase, trial.outcome.seconds)
            # A fault of the machine says nothing about the candidate once the machine is mended.
            if job.key and not (trial.failure and trial.failure.kind in ("environment", "gpu-memory", "host-memory")):
                self._journal.record(job.key, job.request.timeout, trial.outcome)
        return trial if job.request.verbose else replace(trial, outcome=replace(trial.outcome, log=""))


def _stamp(word: str) -> object:
    """A word of the builder's command; an edited script is another builder."""
    return (word, os.stat(word).st_mtime_ns) if os.path.isfile(word) else word


@dataclass(frozen=True)
class _Job:
    request: Request
    content: bytes | None
    key: str | None
    phase: str
    cancel: threading.Event
    started: Future[Outcome] | None
