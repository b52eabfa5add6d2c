"""Where a sweep's work runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Protocol

from trtbisect.sweep.cells import BuilderSpec, Key, Result, Task
from trtbisect.sweep.history import Reduction
from trtbisect.sweep.station import Station
from trtbisect.sweep.triage import Job, reduce_group


class Site(Protocol):
    """Each method yields answers as they come. Closing the generator gives up the rest."""

    def build(self, tasks: Sequence[Task]) -> Generator[tuple[Key, Result]]: ...

    def reduce(self, jobs: Sequence[Job], output: Path) -> Generator[tuple[str, Reduction]]: ...


class ThisMachine:
    """One builder at a time, since each fills the GPUs or cores by itself."""

    def __init__(self, scratch: Path, jobs: int | None) -> None:
        self._scratch, self._jobs = scratch, jobs

    def build(self, tasks: Sequence[Task]) -> Generator[tuple[Key, Result]]:
        by_builder: dict[BuilderSpec, list[Task]] = defaultdict(list)
        for task in tasks:
            by_builder[task.cell.builder].append(task)
        for spec, share in by_builder.items():
            station, threads = Station(spec, self._scratch), None
            try:
                threads = ThreadPoolExecutor(station.warm(self._jobs), "cell")
                keys = {threads.submit(station.build, task): task.cell.key for task in share}
                for future in as_completed(keys):
                    yield keys[future], future.result()
            finally:
                if threads:
                    threads.shutdown(wait=False, cancel_futures=True)
                station.close()
                if threads:
                    threads.shutdown()

    def reduce(self, jobs: Sequence[Job], output: Path) -> Generator[tuple[str, Reduction]]:
        for job in jobs:
            yield job.group, reduce_group(job, output / job.unfinished.folder, self._jobs)
