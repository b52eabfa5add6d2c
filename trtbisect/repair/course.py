"""The steps of a repair: where it stands, how it takes one, and how it takes one back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from trtbisect.accuracy.step_cache import StepComparisons
from trtbisect.repair.attempts import first_remedy
from trtbisect.repair.fault import Fault
from trtbisect.repair.history import Position, StepHistory, Taken
from trtbisect.repair.staging import Staging
from trtbisect.report.findings import FixStep
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.mismatch import Comparison


@dataclass
class Course:
    position: Position
    """Always up to date, so that it tells how far things got whenever this is stopped."""
    staging: Staging
    comparisons: StepComparisons
    approximate: bool = False
    on_engine: Comparison | None = None
    """Of this position, once its engines have run."""
    _history: StepHistory = field(default_factory=StepHistory)

    def __post_init__(self) -> None:
        self._meter = self.staging.isolation.trials.meter

    @property
    def case(self) -> Candidate:
        return self.position.case

    def start_from(self, position: Position) -> None:
        """No earlier step can be taken back from there."""
        self._history = StepHistory()
        self.go_to(position)

    def go_to(self, position: Position) -> None:
        self.position, self.staging.layout, self.on_engine = position, position.layout, None

    def move(self, **changes: Any) -> None:
        self.go_to(replace(self.position, **changes))

    def add_step(self, step: FixStep) -> None:
        self.move(steps=[*self.position.steps, step])
        self._meter.announce(f"Step {len(self.position.steps)}: {step.description}")

    def takes_a_step(self, fault: Fault) -> bool:
        def start_building(after: Candidate) -> None:
            if fault.failure.stage not in ("parse", "accuracy"):
                self.staging.start_building(after)

        fault.is_open, before = self._history.is_open, self.position
        with self._meter.during("cures"):
            remedy = first_remedy(fault, self.comparisons, self.approximate, start_building)
        if not remedy:
            return False
        if not (fault.doubt or fault.int8):
            self._history.add(Taken(remedy.fix, fault, remedy.after, before))
        self.move(case=remedy.after, plans=[*before.plans, *filter(None, [remedy.fix.plan])])
        if remedy.step.description:
            self.add_step(remedy.step)
        return True

    def goes_back(self, fault: Fault, has_no_cure: bool) -> bool:
        if taken := self._history.take_back(fault, has_no_cure):
            self.go_to(taken.before)
            self._meter.announce(f"Step {len(taken.before.steps) + 1} did not help, and is taken back.")
        return taken is not None
