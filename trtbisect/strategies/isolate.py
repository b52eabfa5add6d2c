"""From a failing case to a minimal one that is confirmed in a fresh process."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab, Pending, Trial
from trtbisect.bisect.reduction import Reduction, Rigour, Superseded, Verdict, is_same
from trtbisect.failure.model import Failure
from trtbisect.graph.protos import all_names
from trtbisect.graph.runtime import Runtime
from trtbisect.graph.weights import external_bytes
from trtbisect.strategies.search import locate, minimize

_FIRST_SHARE = 1 / 16
"""The part of --timeout after which a small candidate is presumed to hang, until a confirmation says otherwise."""
_RATE_SAMPLES = 24
_MISS_CHANCE = 0.01


@dataclass(frozen=True)
class Repro:
    case: Candidate
    failure: Failure
    log: str = ""
    """The verbose log of the confirming build."""
    confirmed: bool = False
    minimal: bool = False
    failed: int = 0
    attempts: int = 0
    """It failed the same way in `failed` of this many repeated builds."""

    @property
    def passes_to_trust(self) -> int:
        """How many passes in a row show that something else does not have this failure."""
        return _passes_to_trust(self.failed / self.attempts) if 0 < self.failed < self.attempts else 1


@dataclass(frozen=True)
class Isolation:
    """What every search in one run shares."""

    lab: Lab
    runtime: Runtime
    repeats: int = 1

    def scout(self, start: Candidate, baseline: Pending) -> Failure | None:
        """Reduces whatever failure small windows show while the whole model builds.

        Nothing found here is used directly. If it is the baseline's failure, the real search asks for the same
        builds and finds them done.
        """

        def open_ended(_: Candidate) -> float:
            """No shorter than the real search's is likely to be, or that would start these builds again."""
            return 2 * _generous(self.lab.meter.seconds)

        rigour = Rigour(self._hang_limit(start, _FIRST_SHARE) if self.lab.timeout else open_ended)
        reduction = Reduction(self.lab, self.runtime, start, None, rigour, until=baseline.future)
        with suppress(Superseded):
            locate(reduction)
            if reduction.failure:
                minimize(reduction)
                if not external_bytes(reduction.graph.model, reduction.graph.store.folder):
                    with self.lab.meter.during("confirm"):
                        reduction.wait_for_any([self._confirmation(reduction, 0, None).future])
                with self.lab.meter.during("repeats"):
                    for number in range(_sample_size(reduction)):
                        reduction.wait_for_any([self._repetition(reduction, number).future])
        return reduction.original_failure

    def isolate(
        self,
        start: Candidate,
        baseline: Trial,
        on_improvement: Callable[[Repro], None] = lambda _: None,
        save: Callable[[Candidate], Path | None] = lambda _: None,
    ) -> Repro:
        """`save` writes the result, and it is that file which gets confirmed."""
        assert baseline.failure
        for rigour in self._rigours(start, baseline):
            reduction = Reduction(
                self.lab,
                self.runtime,
                start,
                baseline.failure,
                rigour,
                on_improvement=lambda state: on_improvement(_best_of(state)),
            )
            repro = self._confirm(reduction, self._reduce(reduction), save)
            if repro.confirmed:
                break
        return repro

    def _rigours(self, start: Candidate, baseline: Trial) -> list[Rigour]:
        """Shortcuts first. Each later entry is for when the result of the one before could not be confirmed."""
        if baseline.outcome.timed_out:
            return [Rigour(self._hang_limit(start, share), self.repeats) for share in (_FIRST_SHARE, 1 / 4, 1)]
        limit = min(self.lab.timeout or math.inf, _generous(baseline.outcome.seconds))
        return [Rigour(lambda _: limit, self.repeats, fresh) for fresh in (False, True)]

    def _hang_limit(self, start: Candidate, share: float) -> Callable[[Candidate], float]:
        timeout, nodes = self.lab.timeout or math.inf, start.graph.node_count
        return lambda candidate: min(timeout, max(1, timeout * share) + timeout * candidate.graph.node_count / nodes)

    def _reduce(self, reduction: Reduction) -> Repro:
        locate(reduction)
        minimal = minimize(reduction)
        failed, attempts = self._sample(reduction, _sample_size(reduction))
        if failed < attempts:
            # Flaky, so the passes so far proved nothing.
            failed, attempts = self._sample(reduction, _RATE_SAMPLES)
            if failed:
                rate = failed / (attempts + 1)  # Counts the pass that gave it away, so it is below 1.
                for repeats in (math.ceil(1 / rate), _passes_to_trust(rate)):
                    reduction.rigour = replace(reduction.rigour, repeats=max(self.repeats, repeats))
                    locate(reduction)
                    minimal = minimize(reduction)
                failed, attempts = self._sample(reduction, _RATE_SAMPLES)
        return replace(
            _best_of(reduction), minimal=minimal and failed >= min(attempts, 1), failed=failed, attempts=attempts
        )

    def _sample(self, reduction: Reduction, attempts: int) -> tuple[int, int]:
        with self.lab.meter.during("repeats"):
            trials = self.lab.gather(self._repetition(reduction, number) for number in range(attempts))
        return sum(reduction.judge(trial, reduction.best) is Verdict.SAME for trial in trials), attempts

    def _confirm(self, reduction: Reduction, repro: Repro, save: Callable[[Candidate], Path | None]) -> Repro:
        """One matching failure is proof, so a flaky case gets as many tries as its last sweep did."""
        path = save(repro.case)
        with self.lab.meter.during("confirm"):
            for number in range(reduction.rigour.repeats):
                trial = self.lab.result(self._confirmation(reduction, number, path))
                repro = replace(repro, log=trial.outcome.log, attempts=repro.attempts + 1)
                if trial.failure and reduction.judge(trial, repro.case) is Verdict.SAME:
                    return replace(repro, failure=trial.failure, confirmed=True, failed=repro.failed + 1)
        return replace(repro, minimal=False)

    def _confirmation(self, reduction: Reduction, number: int, path: Path | None) -> Pending:
        attempt = f"confirm {number}"
        return self.lab.submit(reduction.best, self.lab.timeout, attempt=attempt, fresh=True, verbose=True, path=path)

    def _repetition(self, reduction: Reduction, number: int) -> Pending:
        best, rigour = reduction.best, reduction.rigour
        attempt = f"sample {number} {rigour.fresh}"
        return self.lab.submit(best, rigour.limit(best), goal=reduction.goal, attempt=attempt, fresh=rigour.fresh)


def same_fault(first: Failure, second: Failure, model: Candidate) -> bool:
    return is_same(first, second, all_names(model.graph.model.graph))


def _passes_to_trust(rate: float) -> int:
    return math.ceil(math.log(_MISS_CHANCE) / math.log(1 - rate))


def _best_of(reduction: Reduction) -> Repro:
    assert reduction.failure
    return Repro(reduction.best, reduction.failure)


def _generous(baseline_seconds: float) -> float:
    """A part of a model that takes this much longer than the whole has some other problem."""
    return max(120, 4 * baseline_seconds)


def _sample_size(reduction: Reduction) -> int:
    """How often to repeat the best case to see whether it is flaky: more often when that is cheap."""
    if reduction.failure and reduction.failure.kind == "timeout":
        return 0
    return min(12, max(3, int(0.1 / max(reduction.best_seconds, 1e-3)))) if reduction.best_seconds else 3
