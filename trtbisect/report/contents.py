"""What issue.md and report.html say. Everything here is made from what may be shared."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onnx import NodeProto

from trtbisect.bisect.meter import Meter
from trtbisect.builders.base import Toolchain
from trtbisect.failure.layers import SOURCE_TAIL
from trtbisect.failure.model import passing_verb
from trtbisect.graph.protos import all_nodes
from trtbisect.report import commands, figures, words
from trtbisect.report.drawing import Drawing, draw
from trtbisect.report.environment import Release, environment
from trtbisect.report.findings import Findings, Variation
from trtbisect.report.nearest import Nearest
from trtbisect.report.sharing import Shared, SharedFault
from trtbisect.report.validity import Answer
from trtbisect.report.values import saved_values
from trtbisect.strategies.blame import blame_in

NEAREST_FOLDER = "nearest"
_BY_KIND = {"crash": "crashes", "timeout": "hangs", "cuda-fault": "causes a CUDA fault in"}
_BY_STAGE = {
    "parse": "fails to parse in",
    "build": "fails to build in",
    "load": "builds an engine that does not load in",
    "run": "fails to run in",
    "accuracy": "gives wrong results in",
}
_LEAD = re.compile(r"^.{0,200}(?:Error Code:? \d+: [A-Za-z ]+\(|\.(?:cpp|h|cu|cc):\d+: (?:CHECK\(false\) failed\. )?)")
_SWITCH = re.compile(r"(tactic source|preview) (\S+)")
_LONGEST_LINE = 700
_MOST_LISTED_NODES = 20


class Fault:
    """One repro."""

    def __init__(self, fault: SharedFault, shared: Shared, toolchain: Toolchain, root: Path) -> None:
        self.folder, self.repro, self.places, self.kept = fault.folder, fault.repro, fault.places, fault.kept
        self.graph, self.failure = fault.repro.case.graph, fault.repro.failure
        self.settings = shared.settings(fault.repro.case.settings)
        self.flags = commands.shell(self.settings.flags())
        short = replace(self.settings, shapes=()).flags() + ["a shape range"] * bool(self.settings.shapes)
        self.flag_summary = " ".join(short)
        is_check = toolchain.product == "command"
        check = shared.scrub(toolchain.command[0]) if is_check and not shared.anonymous else None
        values = saved_values(root / fault.folder, self.failure.stage)
        self.steps = commands.steps(toolchain, self.settings, self.failure, fault.folder, check, values)
        verb = _BY_KIND.get(self.failure.kind) or _BY_STAGE.get(self.failure.stage, "fails in")
        self.headline = f"{words.operators(self.graph)} {verb} {'TensorRT' if is_check else toolchain.name}"
        self.cause = words.clipped(self.failure.cause, _LONGEST_LINE)
        self.evidence = [words.clipped(line, _LONGEST_LINE) for line in self.failure.evidence] or [self.cause]

    @cached_property
    def drawing(self) -> Drawing:
        return draw(self.graph, blame_in(self.graph, self.failure).named)

    @cached_property
    def log(self) -> list[figures.LogLine]:
        return figures.log_lines(self.repro.log, self.failure.evidence or [self.failure.cause])

    @property
    def listing(self) -> str:
        """The graph as text."""
        graph, nodes = self.graph, list(all_nodes(self.graph.nodes))
        lines = [f"input {name}: {words.tensor_type(graph, name)}" for name in graph.inputs][:_MOST_LISTED_NODES]
        lines += [f"const {name}: {words.constant(graph, name)}" for name in graph.initializers][:_MOST_LISTED_NODES]
        lines += map(self._statement, nodes[:_MOST_LISTED_NODES])
        more = [f"and {len(nodes) - _MOST_LISTED_NODES:,} more nodes"] * (len(nodes) > _MOST_LISTED_NODES)
        return "\n".join(words.clipped(line, 300).replace("\n", "\\n") for line in lines + more)

    @property
    def opset(self) -> str:
        versions = (entry.version for entry in self.graph.model.opset_import if entry.domain in ("", "ai.onnx"))
        return str(next(versions, "unknown"))

    def _statement(self, node: NodeProto) -> str:
        outputs = ", ".join(f"{name}: {words.tensor_type(self.graph, name)}" for name in node.output if name)
        operands = [words.listed([name or "none" for name in node.input], 8)] * bool(node.input)
        return f"{outputs} = {node.op_type}({', '.join([*operands, *words.attributes(node)])})"


@dataclass(frozen=True)
class Cure:
    description: str
    command: str
    rewrites: bool


class Contents:
    def __init__(self, findings: Findings, shared: Shared, releases: list[Release], meter: Meter, root: Path) -> None:
        """The repros are saved under `root` already."""
        assert findings.toolchain and findings.original
        self._toolchain, self._shared = findings.toolchain, shared
        toolchain, diagnosis, scrub = findings.toolchain, shared.diagnosis, shared.scrub
        self.anonymous, self.is_check = shared.anonymous, toolchain.product == "command"
        self.faults = [Fault(fault, shared, toolchain, root) for fault in shared.faults]
        self.main = main = self.faults[0]
        self.title = f"{main.headline}: {_gist(main.failure.cause)}"
        self.passes = passing_verb(main.failure.stage)
        self.model = "model.onnx" if shared.anonymous else scrub(findings.model.name)
        self.original_nodes = findings.original.graph.node_count
        self.original_positions = len(findings.original.graph.nodes)
        self.rewritten_to = (
            findings.precision.name if findings.precision and findings.precision.method == "rewrite" else ""
        )
        self.environment = [(label, scrub(value)) for label, value in environment(toolchain, main.settings)]
        self.warnings = list(map(scrub, toolchain.warnings))
        self.side_files = list(dict.fromkeys(main.settings.side_files()))
        # A cause that the full model gave can print its names and weights.
        self.releases = [replace(one, cause="" if shared.anonymous else scrub(one.cause)) for one in releases]
        if not any(release.name == toolchain.name for release in releases):
            self.releases.append(Release("unknown" if self.is_check else toolchain.name, "fails", ""))
        self.needs = list(map(scrub, diagnosis.needs))
        self.thresholds = [
            f"The {'full model' if limit.on == 'model' else 'repro'} {self.passes} at {limit.builds_at:,} and fails at "
            f"{limit.fails_at:,} ({limit.quantity})."
            for limit in diagnosis.thresholds
        ]
        self.matrix: dict[str, list[Variation]] = defaultdict(list)
        for row in diagnosis.matrix:
            switch = _SWITCH.fullmatch(row.setting)
            setting, value = (switch[1], f"{switch[2]} {row.value}") if switch else (row.setting, row.value)
            self.matrix[setting].append(replace(row, value=value, detail=words.clipped(scrub(row.detail), 300)))
        for rows in self.matrix.values():
            if all(row.value.isdigit() for row in rows):
                rows.sort(key=lambda row: int(row.value))
        self.cures = [
            Cure(scrub(cure.description), self._cure_command(cure.flags, cure.model), cure.model is not None)
            for cure in diagnosis.workarounds
            if cure.verified
        ]
        self.withheld_cures = len((findings.diagnosis or diagnosis).workarounds) - len(diagnosis.workarounds)
        self.tried = [
            words.clipped(scrub(f"{one.description} {one.outcome}"), _LONGEST_LINE) for one in diagnosis.tried
        ]
        self.builds, self.seconds = meter.builds, meter.seconds
        self.chart = figures.chart(meter.history or [(0, self.original_nodes)])
        self.checker = self.onnxruntime = Answer(None)
        self.nearest = self.nearest_command = ""

    def add_answers(self, checker: Answer, onnxruntime: Answer) -> None:
        self.checker, self.onnxruntime = (
            replace(answer, reason=words.clipped(self._shared.scrub(answer.reason), 300))
            for answer in (checker, onnxruntime)
        )

    def add_nearest(self, nearest: Nearest) -> None:
        self.nearest = f"The repro {self.passes} {words.clipped(nearest.difference, 300)}."
        settings = self._shared.settings(nearest.case.settings)
        check = None if self.anonymous else self._shared.scrub(self._toolchain.command[0])
        steps = commands.steps(self._toolchain, settings, self.main.failure, NEAREST_FOLDER, check)
        self.nearest_command = next(step.command for step in steps if step.command)

    def _cure_command(self, flags: tuple[str, ...], model: str | None) -> str:
        paths = self._shared.file_names
        shown = [
            f"{name}={paths[value]}" if value in paths else flag
            for flag in flags
            for name, _, value in [flag.partition("=")]
        ]
        return commands.workaround_command(self._toolchain, shown, model or self.model)


def _gist(cause: str) -> str:
    """The part of a cause that fits a title: messages end with what is specific, after their source and code."""
    text = SOURCE_TAIL.split(cause.partition("\n")[0], 1)[0]
    return words.clipped(_LEAD.sub("", text).strip() or text, 120)
