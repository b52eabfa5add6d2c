"""Telling the machine's faults from the model's, during a reduction."""

from __future__ import annotations

import itertools

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.lab import Lab
from trtbisect.builders.base import Goal
from trtbisect.diagnose.canary import failing_canary, start_canaries
from trtbisect.errors import EnvironmentFault
from trtbisect.failure.advice import next_step
from trtbisect.failure.model import Failure

_JOBS_TO_SPARE = 4


class MachineCheck:
    """Each check raises EnvironmentFault when the machine is at fault."""

    def __init__(self, lab: Lab, model: Candidate) -> None:
        self._lab, self._model = lab, model
        self._controls = itertools.count()

    def use_idle_time(self) -> None:
        for pending in start_canaries(self._lab, self._model):
            self._lab.result(pending)

    def suspect(self, failure: Failure) -> None:
        """Looks at the full model's failure before any time goes into reducing it."""
        if failure.kind == "environment":
            raise EnvironmentFault(f"{failure.cause}\n{next_step(failure)}")
        # A release that cannot use this GPU loads no engine at all.
        if self._lab.jobs < _JOBS_TO_SPARE or failure.stage == "load":
            self.require_healthy(failure)

    def control(self, failure: Failure) -> None:
        """Called after each step of the search."""
        if failure.kind == "cuda-fault":
            # An unstable card makes any candidate fail this way, so each step needs builds that pass.
            self._require_canaries(None, f"control {next(self._controls)}")
        elif self._lab.jobs >= _JOBS_TO_SPARE:
            # They build beside the search, once it has the workers that it needs, and are awaited last.
            list(start_canaries(self._lab, self._model, _goal_for(failure)))

    def require_healthy(self, failure: Failure) -> None:
        self._require_canaries(_goal_for(failure), "canary")

    def _require_canaries(self, goal: Goal | None, attempt: str) -> None:
        if found := failing_canary(self._lab, self._model, goal, attempt):
            name, failure = found
            fix = next_step(failure) if failure.kind == "environment" else "Run `trtbisect doctor --stress`."
            raise EnvironmentFault(f"Even a tiny {name} model fails here: {failure.cause}\n{fix}")


def _goal_for(failure: Failure) -> Goal | None:
    return "parse" if failure.stage == "parse" else None
