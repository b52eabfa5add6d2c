"""Building variations of a failure and naming their effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab, Trial
from trtbisect.bisect.reduction import is_same
from trtbisect.failure.model import Failure
from trtbisect.report.findings import Effect

_HANG_SHARE = 1 / 8


@dataclass(frozen=True)
class Reading:
    effect: Effect
    detail: str = ""

    @property
    def builds(self) -> bool:
        return self.effect == "builds"


@dataclass(frozen=True)
class Bench:
    lab: Lab
    failure: Failure
    names: set[str]
    repeats: int = 1
    """How many passes it takes to believe one, for a flaky failure."""

    def probe(self, cases: Iterable[Candidate]) -> list[Reading]:
        """For small cases. Where the failure is a hang, they get only a part of the time limit."""
        limit = self.lab.timeout
        if limit and self.failure.kind == "timeout":
            limit = min(limit, max(2, limit * _HANG_SHARE))
        return self._read_all(list(cases), limit)

    def probe_one(self, case: Candidate | None) -> Reading:
        return self.probe([case])[0] if case else Reading("not applicable")

    def verify(self, cases: Iterable[Candidate]) -> list[Reading]:
        """For the full model, under the user's own time limit."""
        return self._read_all(list(cases), self.lab.timeout)

    def _read_all(self, cases: Sequence[Candidate], limit: float | None) -> list[Reading]:
        readings = [Reading("builds")] * len(cases)
        for repeat in range(self.repeats):
            open_cases = [index for index, reading in enumerate(readings) if reading.builds]
            attempt = f"repeat {repeat}" if repeat else ""
            trials = self.lab.gather(self.lab.submit(cases[index], limit, attempt=attempt) for index in open_cases)
            for index, trial in zip(open_cases, trials, strict=True):
                readings[index] = self._read(trial, cases[index], limit)
        return readings

    def _read(self, trial: Trial, case: Candidate, limit: float | None) -> Reading:
        if trial.outcome.passed:
            return Reading("builds")
        if trial.failure is None:
            return Reading("unknown", "the build gave no verdict")
        if trial.failure.kind == "environment":
            # Without the cause, which can name the model's operators: an anonymous bundle keeps this detail.
            return Reading("not applicable", "This machine cannot build that. `trtbisect doctor` says why.")
        if not trial.outcome.matched and not is_same(trial.failure, self.failure, self.names, case):
            return Reading("fails differently", trial.failure.cause)
        return Reading("fails", f"not done after {limit:g} s" if trial.outcome.timed_out else "")


def boundary(low: int, high: int, is_high: Callable[[int], bool]) -> tuple[int, int]:
    """Bisects until `low` and `high` are neighbours. `is_high` must be false at `low` and true at `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_high(middle) else (middle, high)
    return low, high
