"""Building a model, or its stages, until one fails."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.builders.base import Ending
from trtbisect.findings import SavedStage
from trtbisect.fixes.fault import FailedBuild
from trtbisect.graph.stages import Stage, stages
from trtbisect.isolate.isolation import Isolation
from trtbisect.report.repro_files import save_model
from trtbisect.settings import Settings
from trtbisect.trials.canaries import require_sound_machine
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.scheduler import Pending
from trtbisect.trials.verdict import ANY_FAILURE, Trial

_UNMATCHED = "The command fails, but not in the way that --fail-regex or --fail-code says; leave them out."
_UNANSWERED = "A build of the full model gave no verdict; run `trtbisect doctor`."


class NoVerdict(Exception):
    """A build neither passed, nor failed in a way that can be looked into."""


@dataclass(frozen=True)
class Piece:
    case: Candidate
    built: Built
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
            pieces = [self._piece(whole, stage, file) for stage, file in zip(found, files, strict=True)]
            self._latest = dict([*self._latest.items(), (key, pieces)][-3:])
        return self._latest[key]

    def stages(self, whole: Candidate) -> list[Built]:
        """What the user would get."""
        return [piece.built for piece in self.pieces(whole)]

    def stage_with(self, whole: Candidate, keys: Collection[str]) -> Candidate:
        built = [piece.case for piece in self.pieces(whole) if piece.in_tensorrt]
        return max(built, key=lambda case: len(set(keys).intersection(case.graph.keys)), default=whole)

    def first_unparsed(self, whole: Candidate) -> FailedBuild | None:
        """None also if the builder cannot stop after parsing."""
        return self._first_failure(whole, "parsing", self._parse) if self.isolation.trials.toolchain.python else None

    def first_unbuilt(self, whole: Candidate) -> FailedBuild | None:
        return self._first_failure(whole, "building", self._build)

    def start_building(self, whole: Candidate) -> None:
        """Lets a build that is likely to be wanted run beside other work."""
        if not self.outside and self.isolation.trials.lanes > 1:
            self._submit(self.pieces(whole)[0])

    def deliver(self, whole: Candidate, root: Path) -> list[SavedStage]:
        saved = []
        for piece in self.pieces(whole):
            path = self._save(piece)
            (root / piece.file).parent.mkdir(exist_ok=True)
            for file in sorted(path.parent.glob(path.name + "*"), reverse=True):  # The weights before their model.
                shutil.move(file, (root / piece.file).parent)
            settings = piece.built.settings if piece.in_tensorrt else None
            saved.append(SavedStage(piece.file, settings, piece.built.graph.node_count))
        return saved

    def _piece(self, whole: Candidate, stage: Stage, file: str) -> Piece:
        case = whole if stage.graph is whole.graph else whole.with_graph(stage.graph)
        built = self.isolation.trials.lowered(case if stage.in_tensorrt else Candidate.of(case.graph, Settings()))
        return Piece(case, built, stage.in_tensorrt, file)

    def _first_failure(self, whole: Candidate, phase: str, attempt: Callable[[Piece], Trial]) -> FailedBuild | None:
        for piece in (piece for piece in self.pieces(whole) if piece.in_tensorrt):
            with self.isolation.trials.meter.during(phase):
                trial = attempt(piece)
            require_sound_machine(trial)
            if failure := ANY_FAILURE.met_by(trial):
                return FailedBuild(whole, piece.case, trial, failure, self.stage_with)
            if not trial.outcome.passed:
                self.isolation.machine.require_healthy()
                raise NoVerdict(_UNMATCHED if trial.outcome.ending is Ending.UNMATCHED else _UNANSWERED)
        return None

    def _parse(self, piece: Piece) -> Trial:
        return self.isolation.trials.build(piece.built, goal="parse")

    def _build(self, piece: Piece) -> Trial:
        trials, pending = self.isolation.trials, self._submit(piece)
        trial = trials.result(pending)
        for repeat in range(pending.is_fresh, self.isolation.repeats):
            if trial.outcome.passed:
                trial = trials.result(self._submit(piece, f"fresh {repeat}"))
        return trial

    def _submit(self, piece: Piece, attempt: str = "") -> Pending:
        trials = self.isolation.trials
        case, path = piece.built, piece.built.graph.file or self._save(piece)
        verbose = trials.toolchain.is_worth_verbose(case.settings)
        return trials.submit(case, trials.timeout, attempt, verbose=verbose, fresh=True, path=path)

    def _save(self, piece: Piece) -> Path:
        case = piece.built
        if self._saved.get(piece.file) != case.digest:
            self.isolation.trials.abandon(but="canary")  # One of them may be reading the file.
            save_model(case, self.folder / piece.file)
            self._saved[piece.file] = case.digest
        return self.folder / piece.file
