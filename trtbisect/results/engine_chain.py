"""The engines that the user would get, run one after the other on sets of inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtbisect.builders.base import Outcome, RunFiles
from trtbisect.results.engine_files import engine_outputs, run_files
from trtbisect.results.judge import Judge
from trtbisect.results.measure import Comparison, deviation
from trtbisect.results.rounding import unrounded
from trtbisect.results.truth import run_on
from trtbisect.results.varied_inputs import Inputs
from trtbisect.trials.candidate import Built


@dataclass(frozen=True)
class StageRun:
    """One engine on one set of inputs."""

    stage: Built
    inputs: Inputs
    outputs: Inputs


class EngineChain:
    """Each stage gets what the stages before it gave, as it would from the user."""

    def __init__(self, judge: Judge, stages: Sequence[Built], folder: Path) -> None:
        self.judge, self.stages, self.folder = judge, stages, folder
        self.samples = judge.engine_samples(stages)
        self.values = [dict(sample.inputs) for sample in self.samples]
        self.milliseconds: float | None = 0
        """Of all the engines together, on the first set."""
        self._runs: list[list[StageRun]] = [[] for _ in self.samples]

    def files_for(self, stage: Built) -> tuple[str, tuple[RunFiles, ...]]:
        """With a digest that tells these runs from any others. There are none once an earlier stage gave too little."""
        digest = hashlib.sha256(stage.digest.encode())
        if not all(values.keys() >= stage.graph.inputs.keys() for values in self.values):
            return digest.hexdigest(), ()
        for array in (np.asarray(values[name]) for values in self.values for name in stage.graph.inputs):
            digest.update(repr(array.shape).encode() + array.tobytes())
        folder = self.folder / digest.hexdigest()[:16]
        files = (run_files(stage.graph, values, folder / str(number)) for number, values in enumerate(self.values))
        return digest.hexdigest(), tuple(files)

    def take(self, stage: Built, files: Sequence[RunFiles], outcome: Outcome) -> None:
        """After the stage's engine has run."""
        for values, runs, written in zip(self.values, self._runs, files, strict=False):
            runs.append(StageRun(stage, self.inputs_of(stage, values), engine_outputs(written, stage.graph)))
            values |= runs[-1].outputs
        is_timed = self.milliseconds is not None and outcome.milliseconds is not None
        self.milliseconds = (self.milliseconds or 0) + (outcome.milliseconds or 0) if is_timed else None

    def run_on_cpu(self, stage: Built) -> None:
        graph = unrounded(stage.graph)
        for values in self.values:
            values |= run_on(self.judge.runtime, graph, values).outputs

    @staticmethod
    def inputs_of(stage: Built, values: Inputs) -> Inputs:
        return {name: values[name] for name in stage.graph.inputs if name in values}

    def verdicts(self) -> list[Comparison]:
        """For each set."""
        tolerances = self.judge.tolerances(self.stages, on_engine=True)
        for name in tolerances:
            if not all(name in values for values in self.values):
                return [Comparison(reason=f"the builder did not give the output `{name}`.")]
        return [
            replace(self.judge.verdict(sample, values, tolerances), runner="engine")
            for sample, values in zip(self.samples, self.values, strict=True)
        ]

    def worst_run(self, number: int) -> StageRun:
        """Of the engines on that set, the one that is furthest from what onnxruntime makes of the same inputs."""

        def error(run: StageRun) -> float:
            expected = run_on(self.judge.runtime, unrounded(run.stage.graph), run.inputs).outputs
            return max(
                (deviation(expected[name], it) for name, it in run.outputs.items() if name in expected), default=0
            )

        runs = self._runs[number]
        return max(runs, key=error) if len(runs) > 1 else runs[0]
