"""Everything that one run found out. The report's files are all made from this."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trtbisect.bisect.repro import Repro
from trtbisect.builders.base import Toolchain
from trtbisect.flags import Settings
from trtbisect.graph.branches import When
from trtbisect.logs.model import AtFault, Failure
from trtbisect.report.captured import CapturedBuild
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.mismatch import Gap, Limits

Status = Literal["reduced", "partial", "builds", "environment"]
Effect = Literal["fails", "builds", "fails differently", "not applicable", "unknown"]


Fp32Reason = Literal[
    "overflow", "underflow", "cancellation", "position", "drift", "author", "rewrite", "build", "border"
]


@dataclass(frozen=True)
class Attribution:
    at_fault: AtFault
    next_step: str


@dataclass(frozen=True)
class Precision:
    """How --fp16 or --bf16 was applied."""

    name: str
    method: Literal["flag", "rewrite"]
    needed: bool | None = None
    """Whether the repro's failure goes away in fp32."""
    rewrite_at_fault: bool = False
    """The failure comes from a defect in trtbisect's rewrite, not from the user's model."""


@dataclass(frozen=True)
class Variation:
    """One row of the settings matrix: the repro, built with something changed."""

    setting: str
    value: str
    effect: Effect
    detail: str = ""
    """The other failure's cause, or why the setting does nothing here."""
    case: Candidate | None = None
    subject: str = ""
    """Which tactic source, preview feature or pool."""

    @property
    def label(self) -> str:
        return f"{self.setting} {self.subject}".rstrip()


@dataclass(frozen=True)
class Threshold:
    quantity: str
    builds_at: int
    fails_at: int
    on: Literal["model", "repro"]


@dataclass(frozen=True)
class Workaround:
    """Something that was tried on the user's full model."""

    description: str
    settings: Settings
    model: str | None
    """A rewritten model, relative to the output folder; None for the user's own."""
    verified: bool
    outcome: str = ""
    """What happened instead, when it is not verified."""
    names_nodes: bool = False
    """The description or the flags hold names from the model."""


@dataclass
class Diagnosis:
    matrix: list[Variation] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    """The settings that the failure needs, in sentences."""
    thresholds: list[Threshold] = field(default_factory=list)
    workarounds: list[Workaround] = field(default_factory=list)
    tried: list[Workaround] = field(default_factory=list)
    """What did not make the full model build."""
    cured_by_limits: bool = False
    """The full model built with only other shapes or a larger workspace."""
    more_faults: bool = False
    """A fix got past this failure, and met another."""


@dataclass(frozen=True)
class NamedNode:
    name: str
    op: str
    source: str | None
    """Its module and line in the user's code."""


@dataclass(frozen=True)
class FixStep:
    description: str
    cause: str
    nodes: list[NamedNode]
    exact: bool
    deviation: float | None = None
    cure: str = ""
    """Its id."""


@dataclass(frozen=True)
class Obstacle:
    """A fault without a cure, at all its places."""

    cause: str
    inventory: str
    nodes: list[NamedNode]
    at_fault: AtFault
    next_step: str
    options: list[str] = field(default_factory=list)
    """The flags that were seen to get past it."""


@dataclass(frozen=True)
class SavedStage:
    file: str
    """Relative to the output folder."""
    settings: Settings | None
    """None if it runs in onnxruntime."""
    nodes: int
    is_changed: bool = True
    """False for a copy of the user's model."""
    when: When = ()
    engine: str | None = None
    """Where --saveEngine put it."""
    needs: str | None = None
    """Why onnxruntime's CPU provider does not load it, in a sentence."""


@dataclass(frozen=True)
class MetBug:
    cause: str
    folder: str
    has_bundle: bool


@dataclass(frozen=True)
class NetworkPoint:
    """One tensor on the way through the model."""

    node: str
    peak: float
    error_before: float
    error_after: float | None
    in_fp32: bool
    is_first_wrong: bool


@dataclass(frozen=True)
class HarmRow:
    name: str
    op: str
    loss: float
    """With only this node quantized."""
    cause: str | None
    change: str | None
    """Either "float" or "scale"."""


@dataclass(frozen=True)
class Int8Report:
    loss: float | None
    loss_before: float | None
    limit: float
    layers: int
    in_int8: int
    nodes_to_exclude: list[str]
    harm: list[HarmRow]
    curve: list[tuple[float, float]]
    """The share of the work that is quantized, and the loss."""


@dataclass(frozen=True)
class Checked:
    """How the results of what is delivered compare with the original's."""

    by: Literal["engine", "onnxruntime", "nothing"] = "nothing"
    own_inputs: int = 0
    held_out: int = 0
    is_a_prediction: bool = False
    """TensorRT chooses the precisions by itself, and no engine has confirmed the result."""
    limits: Limits = field(default_factory=Limits)
    outputs: dict[str, Gap] = field(default_factory=dict)
    is_rounding: bool = False
    """The deviations are no more than the rounding of the types explains."""
    summary: str = "Not compared: there is no model to deliver yet."
    losses: list[Gap] = field(default_factory=list)
    """Of a quantized model's outputs."""
    engine_loss: float | None = None
    picks: list[tuple[str, int, int]] = field(default_factory=list)
    """An output, how many of its picks are the float model's, and of how many."""

    @property
    def passed(self) -> bool | None:
        gaps = [*self.outputs.values(), *self.losses]
        return all(gap.excess <= 1 for gap in gaps) if gaps else None


@dataclass(frozen=True)
class CandidateRow:
    name: str
    deviation: float | None
    milliseconds: float | None
    bytes: int | None
    right: bool | None
    chosen: bool
    remark: str
    """Why it is not right."""
    loss: float | None = None


@dataclass
class Repaired:
    """What `trtbisect fix` has done so far."""

    status: Literal["fixed", "split", "blocked", "builds"] = "blocked"
    is_cut_short: bool = False
    builds: bool = False
    """Also when it is blocked for its results."""
    steps: list[FixStep] = field(default_factory=list)
    remaining: list[Obstacle] = field(default_factory=list)
    stages: list[SavedStage] = field(default_factory=list)
    partial: Settings | None = None
    """Those of partial.onnx, if there is one."""
    split_offer: str = ""
    advises_split: bool = False
    share_in_tensorrt: float | None = None
    checked: Checked = field(default_factory=Checked)
    fp32_nodes: list[tuple[str, Fp32Reason]] = field(default_factory=list)
    profile: list[NetworkPoint] = field(default_factory=list)
    milliseconds: float | None = None
    candidates: list[CandidateRow] = field(default_factory=list)
    trouble: str = ""
    """The first reason why half precision alone will not do."""
    int8: Int8Report | None = None
    bugs: list[MetBug] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return self.status != "blocked" and self.checked.is_rounding and all(step.exact for step in self.steps)


@dataclass
class Findings:
    model: Path
    settings: Settings
    """As the user asked for them, completed with trtexec's default shapes."""
    timeout: float | None
    status: Status = "partial"
    toolchain: Toolchain | None = None
    original: Candidate | None = None
    """The full model as it was built, so after any precision rewrite."""
    precision: Precision | None = None
    failure: Failure | None = None
    """The full model's."""
    repro: Repro | None = None
    attributions: list[Attribution] = field(default_factory=list)
    """For the repro, and then for each of the other faults."""
    other_faults: list[Repro] = field(default_factory=list)
    places: dict[int, list[NamedNode]] = field(default_factory=dict)
    """With --all: by the number of each fault, all the nodes that have it."""
    diagnosis: Diagnosis | None = None
    nearest: str | None = None
    """How the model in nearest/, which builds, differs from the repro."""
    anonymous_settings: list[Settings] = field(default_factory=list)
    """Those of each repro, the main one first, once --anonymize has replaced its file."""
    environment_fault: str | None = None
    """What is wrong with the machine, and the fix."""
    machine: list[str] = field(default_factory=list)
    """The doctor's findings, when the failure may be the machine's."""
    notes: list[str] = field(default_factory=list)
    job: str | None = None
    """A digest of the model and the flags, which tells whether an earlier report is about them."""
    captured: CapturedBuild | None = None
    fails_only_in_program: bool = False
    has_example_sizes: bool = False
