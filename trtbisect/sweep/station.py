"""Builds cells with one builder on this machine, which may be a Dask worker."""

from __future__ import annotations

import hashlib
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.crowd import Crowd
from trtbisect.bisect.lab import Trial
from trtbisect.builders.base import Builder, Request
from trtbisect.builders.choose import open_builder
from trtbisect.builders.process import last_line
from trtbisect.diagnose.canary import CANARY_SECONDS, canary_models
from trtbisect.errors import EnvironmentFault, InputError
from trtbisect.failure.identity import cause_key
from trtbisect.failure.model import Failure
from trtbisect.files import file_digest
from trtbisect.graph.loader import load_graph, read_model
from trtbisect.graph.profile import complete_shapes
from trtbisect.graph.protos import all_names
from trtbisect.graph.weights import WeightStore
from trtbisect.settings import Settings
from trtbisect.strategies.baseline import with_plugin_types
from trtbisect.strategies.precision import as_built
from trtbisect.sweep.cells import BuilderSpec, Result, Task
from trtbisect.sweep.changes import NEEDS_CONFIRMING, compare, settle

_MEMORY_KINDS = ("gpu-memory", "host-memory")
_MACHINE_KINDS = (*_MEMORY_KINDS, "cuda-fault", "crash", "timeout", "unknown")
"""What a machine that breaks in mid-sweep makes of any model."""


class Station:
    """`build` may be called from several threads."""

    def __init__(self, spec: BuilderSpec, scratch: Path | None) -> None:
        self._spec, self._scratch = spec, scratch
        self._crowd, self._checking = Crowd(), threading.Lock()
        self._health: dict[Settings, str | None] = {}
        self._file_digest = cache(file_digest)
        self._opened: Builder | str
        try:
            self._opened = open_builder(spec.python, spec.trtexec)
        except (InputError, EnvironmentFault) as fault:
            self._opened = str(fault).removeprefix("--")

    @property
    def _builder(self) -> Builder:
        if isinstance(self._opened, str):
            raise EnvironmentFault(self._opened)
        return self._opened

    def warm(self, jobs: int | None) -> int:
        """Starts workers for `jobs` builds at once, by default as many as fit, and returns that number."""
        try:
            self._accept_device()
            jobs = jobs or self._builder.default_jobs()
            self._builder.warm(jobs)
        except EnvironmentFault:  # Each cell meets it again.
            return 1
        return jobs

    def close(self) -> None:
        if isinstance(self._opened, Builder):
            self._opened.close()

    def build(self, task: Task) -> Result:
        """Whatever goes wrong is this cell's result, so that the others go on."""
        try:
            return self._judge(task)
        except (EnvironmentFault, OSError) as fault:
            return Result("environment", reason=str(fault))
        except InputError as refusal:
            return Result("skipped", reason=str(refusal))
        except Exception as error:
            return Result("skipped", reason=f"A bug in trtbisect: {error!r}", traceback=traceback.format_exc())

    def _judge(self, task: Task) -> Result:
        self._accept_device()
        settings, _ = self._builder.accept(task.cell.settings)
        self._require_health(settings)
        if task.interrupted and task.interrupted.recipe == self._blank(task).recipe:
            return task.interrupted
        result = self._attempt(task, settings)
        change, kind = compare(result, task.baseline), result.failure and result.failure["kind"]
        if change in NEEDS_CONFIRMING:
            second = self._attempt(task, settings, fresh=True, alone=kind == "timeout")
            result = settle(result, second, task.baseline)
        else:
            result = replace(result, change=change)
        if result.status == "fails" and change != "same" and (change != "new" or kind in _MACHINE_KINDS):
            self._require_health(settings, again=True)
        return result

    def _accept_device(self) -> None:
        try:
            self._builder.accept(Settings(device=self._spec.device))
        except InputError as missing:
            raise EnvironmentFault(str(missing)) from None

    def _require_health(self, settings: Settings, again: bool = False) -> None:
        """A builder that has failed a canary stays broken for the rest of the sweep."""
        plain = Settings(tactic_sources=settings.tactic_sources, previews=settings.previews, device=settings.device)
        if again or plain not in self._health:
            with self._checking:
                if plain not in self._health or (again and not self._health[plain]):
                    self._health[plain] = self._failing_canary(plain)
        if fault := self._health[plain]:
            raise EnvironmentFault(fault)

    def _failing_canary(self, settings: Settings) -> str | None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            for name, model in canary_models().items():
                path = Path(folder, "canary.onnx")
                path.write_bytes(model.SerializeToString())
                if failure := self._trial(Request(path, settings, CANARY_SECONDS)).failure:
                    return f"Even a tiny {name} model fails here: {failure.cause}"
        return None

    def _attempt(self, task: Task, settings: Settings, fresh: bool = False, alone: bool = False) -> Result:
        cell = task.cell
        try:
            with self._prepared(task, settings) as (path, built_with):
                trial = self._trial(Request(path, built_with, cell.timeout, fresh=fresh), alone)
        except InputError as error:
            return self._invalid(task, str(error).replace(str(cell.path), cell.key.model))
        failure, outcome = trial.failure, trial.outcome
        if failure and task.files.problem:
            return self._invalid(task, task.files.problem)
        if failure and failure.kind == "environment":
            raise EnvironmentFault(failure.cause)
        result = replace(self._blank(task), seconds=round(outcome.seconds, 3), engine_bytes=outcome.engine_bytes)
        if not failure:
            return result
        key = cause_key(failure, all_names(read_model(cell.path).graph))
        # Silent crashes and hangs all read alike, so the cause alone would put unrelated ones together.
        group = f"{key} | {failure.crash_site or cell.key.model}" if failure.weak else key
        return replace(
            result, status="fails", failure=failure.to_json(), evidence=[*failure.evidence], cause_key=key, group=group
        )

    def _trial(self, request: Request, alone: bool = False) -> Trial:
        if alone:
            with self._crowd.alone():
                trial = Trial.of(self._builder.build(request))
        else:
            with self._crowd.join() as had_company:
                trial = Trial.of(self._builder.build(request))
            if trial.failure and trial.failure.kind in _MEMORY_KINDS and had_company():
                return self._trial(request, alone=True)
        if not trial.failure and not trial.outcome.passed:
            raise EnvironmentFault(f"The builder gave no verdict. Its last output: {last_line(trial.outcome.log)}")
        return trial

    @contextmanager
    def _prepared(self, task: Task, settings: Settings) -> Iterator[tuple[Path, Settings]]:
        """The user's own file, unless its precision has to be rewritten."""
        path, toolchain = task.cell.path, self._builder.toolchain()
        if task.files.problem:
            # TensorRT has the last word on whether it builds.
            yield path, Settings(device=settings.device)
        elif toolchain.needs_rewrite(settings):
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                rewritten = Path(folder, "rewritten.onnx")
                yield rewritten, self._rewrite(path, settings, rewritten)
        elif settings.shapes:
            yield path, replace(settings, shapes=complete_shapes(read_model(path).graph, settings.shapes)[0])
        else:
            yield path, settings

    def _rewrite(self, path: Path, settings: Settings, target: Path) -> Settings:
        graph, _ = load_graph(path, WeightStore(target.parent), settings.shapes)
        source = with_plugin_types(Candidate.of(graph, settings), path, self._builder)
        candidate = as_built(source, self._builder.toolchain())
        target.write_bytes(candidate.content)
        return candidate.settings

    def _invalid(self, task: Task, problem: str) -> Result:
        failure = Failure("setup", "unknown", problem).to_json()
        return replace(self._blank(task), status="fails", failure=failure, cause_key=problem, invalid_input=True)

    def _blank(self, task: Task) -> Result:
        """A passing result that has only what went into the build."""
        tools, settings = self._builder.toolchain(), task.cell.settings
        gpu = tools.gpus[settings.device or 0].name if (settings.device or 0) < len(tools.gpus) else None
        # On a Dask worker the calibration cache is a copy with another path.
        portable = replace(settings, calibration=settings.calibration and Path(settings.calibration).name).flags()
        plugins = [self._file_digest(Path(path)) for path in (*settings.static_plugins, *settings.dynamic_plugins)]
        calibration = settings.calibration and file_digest(Path(settings.calibration))
        recipe = (task.files.digest, portable, plugins, calibration, task.cell.timeout, tools.name, tools.driver, gpu)
        return Result(
            "builds",
            flags=portable,
            content=task.files.digest,
            tensorrt=tools.name,
            driver=tools.driver,
            gpu=gpu,
            warnings=[*tools.warnings],
            recipe=hashlib.sha256(repr(recipe).encode()).hexdigest()[:16],
        )
