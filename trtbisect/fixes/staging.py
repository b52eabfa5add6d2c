"""Building a model, or its stages, until one fails."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.builders.base import Ending
from trtbisect.findings import SavedStage
from trtbisect.fixes.fault import FailedBuild
from trtbisect.graph.stages import stages
from trtbisect.isolate.isolation import Isolation
from trtbisect.report.repro_files import save_model
from trtbisect.trials.canaries import require_sound_machine
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.scheduler import Pending
from trtbisect.trials.verdict import ANY_FAILURE, Trial

_UNMATCHED = "The command fails, but not in the way that --fail-regex or --fail-code says; leave them out."
_UNANSWERED = "A build of the full model gave no verdict; run `trtbisect doctor`."


class NoVerdict(Exception):
    """A build neither passed, nor failed in a way that can be looked into."""


@dataclass(frozen=True)
class Piece:
    case: Candidate
    in_tensorrt: bool
    file: str
    """Relative to the output folder."""


@dataclass
class Staging:
    """Each full build is of the file that the user would get, in a fresh process."""

    isolation: Isolation
    folder: Path
    """Where the files wait until all of them build."""
    outside: frozenset[str] = frozenset()
    """The keys of the nodes that TensorRT does not get."""
    unbounded: frozenset[str] = frozenset()
    """The tensors that were seen to outgrow the range which they had been given."""
    _saved: dict[str, str] = field(default_factory=dict)
    _latest: dict[tuple[object, ...], list[Piece]] = field(default_factory=dict)

    def pieces(self, whole: Candidate) -> list[Piece]:
        key = (whole, self.outside, self.unbounded)
        if key not in self._latest:
            found = stages(whole.graph, self.outside, self.unbounded)
            files = [f"stages/{number}.onnx" for number in range(1, len(found) + 1)] if self.outside else ["fixed.onnx"]
            cases = [whole if stage.graph is whole.graph else whole.with_graph(stage.graph) for stage in found]
            pieces = [
                Piece(case, stage.in_tensorrt, file) for case, stage, file in zip(cases, found, files, strict=True)
            ]
            self._latest = dict([*self._latest.items(), (key, pieces)][-3:])
        return self._latest[key]

    def stage_with(self, whole: Candidate, keys: Collection[str]) -> Candidate:
        built = [piece.case for piece in self.pieces(whole) if piece.in_tensorrt]
        return max(built, key=lambda case: len(set(keys).intersection(case.graph.keys)), default=whole)

    def first_failure(self, whole: Candidate) -> FailedBuild | None:
        """Nothing is built until everything parses, if the builder can stop there."""
        trials, pieces = self.isolation.trials, [piece for piece in self.pieces(whole) if piece.in_tensorrt]
        phases = [*[("parsing", self._parse)] * bool(trials.toolchain.python), ("building", self._build)]
        for phase, attempt in phases:
            for piece in pieces:
                with trials.meter.during(phase):
                    trial = attempt(piece)
                require_sound_machine(trial)
                if failure := ANY_FAILURE.met_by(trial):
                    return FailedBuild(whole, piece.case, trial, failure, self.stage_with)
                if not trial.outcome.passed:
                    self.isolation.machine.require_healthy()
                    raise NoVerdict(_UNMATCHED if trial.outcome.ending is Ending.UNMATCHED else _UNANSWERED)
        return None

    def start_building(self, whole: Candidate) -> None:
        """Lets a build that is likely to be wanted run beside other work."""
        if not self.outside and self.isolation.trials.lanes > 1:
            self._submit(self.pieces(whole)[0])

    def deliver(self, whole: Candidate, root: Path) -> list[SavedStage]:
        saved = []
        for piece in self.pieces(whole):
            case, path = self._save(piece)
            (root / piece.file).parent.mkdir(exist_ok=True)
            for file in path.parent.glob(path.name + "*"):
                shutil.move(file, (root / piece.file).parent)
            saved.append(SavedStage(piece.file, case.settings if piece.in_tensorrt else None, case.graph.node_count))
        return saved

    def _parse(self, piece: Piece) -> Trial:
        return self.isolation.trials.build(piece.case, goal="parse")

    def _build(self, piece: Piece) -> Trial:
        trials, pending = self.isolation.trials, self._submit(piece)
        trial = trials.result(pending)
        for repeat in range(pending.is_fresh, self.isolation.repeats):
            if trial.outcome.passed:
                trial = trials.result(self._submit(piece, f"fresh {repeat}"))
        return trial

    def _submit(self, piece: Piece, attempt: str = "") -> Pending:
        trials = self.isolation.trials
        case, path = (piece.case, None) if piece.case.graph.file else self._save(piece)
        verbose = trials.toolchain.is_worth_verbose(case.settings)
        return trials.submit(case, trials.timeout, attempt, verbose=verbose, fresh=True, path=path)

    def _save(self, piece: Piece) -> tuple[Candidate, Path]:
        case = self.isolation.trials.lowered(piece.case) if piece.in_tensorrt else piece.case
        if self._saved.get(piece.file) != case.digest:
            self.isolation.trials.abandon(but="canary")  # One of them may be reading the file.
            save_model(case, self.folder / piece.file)
            self._saved[piece.file] = case.digest
        return case, self.folder / piece.file
