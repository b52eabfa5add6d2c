"""The fixes that make one fault go away, the least invasive first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from trtbisect.diagnosis.matrix import settings_matrix
from trtbisect.diagnosis.setting_changes import SettingChange, with_ample_workspace
from trtbisect.fixes import families
from trtbisect.fixes.default_shapes import MOST_SHAPES, larger_shapes
from trtbisect.fixes.fault import Fault, blamed_keys
from trtbisect.fixes.fix import Fix
from trtbisect.fixes.rewriting import rewrites
from trtbisect.graph.bodies import inline_functions
from trtbisect.graph.protos import all_nodes, called_functions, node_key
from trtbisect.trials.verdict import Verdict


@dataclass
class Cures:
    fault: Fault
    is_open: Callable[[str, str], bool]
    """Whether an action may still be tried on a node."""
    declined: list[str] = field(default_factory=list)
    """The limits that kept a rewrite from applying."""

    def __post_init__(self) -> None:
        self._failing, self._prober = self.fault.failing, self.fault.failing.prober
        self._narrower: list[Fix] = []

    def exact(self) -> Iterator[Fix]:
        yield from self._opened_functions()
        yield from self._example_shapes()
        yield from filter(self.helps, self._exact_fixes())

    def approximate(self) -> Iterator[Fix]:
        """After `exact`."""
        yield from filter(self.helps, rewrites(self._failing, self.declined, exact=False, is_open=self.is_open))
        yield from filter(self.helps, self._narrower)

    def helps(self, fix: Fix) -> bool:
        """A rewrite also helps if it only leaves another fault, which may have a cure of its own."""
        if fix.result is None and not any(self.is_open(fix.action, key) for key in fix.nodes or [""]):
            return False
        if not (part := self._failing.fixed_part(fix)):
            return False
        probed = self._prober.probe_one(part)
        if fix.result is None or probed.failure is None:
            return probed.builds
        if probed.verdict is not Verdict.FAILS:
            return probed.verdict is Verdict.FAILS_DIFFERENTLY
        blamed = blamed_keys(self._prober.trials.lowered(part).graph, probed.failure)
        is_old = blamed and blamed[-1] in {node_key(node) for node in all_nodes(self._failing.whole.graph.nodes)}
        return bool(is_old) and blamed[-1] not in {*self._failing.culprits, *fix.made}

    def _opened_functions(self) -> Iterator[Fix]:
        """No cure by itself, but the others work on nodes and not on calls."""
        whole = self._failing.whole
        calls = [node for node in all_nodes(whole.graph.nodes) if node_key(node) in self._failing.culprits]
        if called_functions(whole.graph.model, calls) and (graph := inline_functions(whole.graph)):
            yield Fix.giving("Inline the local functions, to get at the fault in them.", whole.with_graph(graph))

    def _exact_fixes(self) -> Iterator[Fix]:
        failing, prober, failure = self._failing, self._prober, self.fault.failure
        if failure.kind == "workspace":
            yield from self._larger_workspaces()
        yield from rewrites(failing, self.declined, is_open=self.is_open)
        yield from map(self._in_every_block, families.in_fp32(prober, failing))
        if failure.stage != "parse" and failure.kind not in ("unsupported", "shape"):
            yield from self._setting_changes()
            yield from map(self._in_every_block, families.fusion_breaks(prober, failing))

    def _larger_workspaces(self) -> Iterator[Fix]:
        toolchain = self._prober.trials.toolchain
        if requested := self.fault.failure.requested_bytes:
            mib = math.ceil(requested / 2**20)
            change = SettingChange("the workspace", f"{mib} MiB", lambda given: given.with_pool("workspace", mib))
            yield families.from_change(change, toolchain)
        yield Fix(
            "Lift the workspace limit.",
            lambda case, _: case.with_settings(with_ample_workspace(case.settings, toolchain)),
        )

    def _example_shapes(self) -> Iterator[Fix]:
        failing = self._failing
        for fix in islice(larger_shapes(failing.whole), MOST_SHAPES) if self.fault.failure.kind == "shape" else ():
            probed = self._prober.probe_one(fix.result and failing.built(fix.result))
            if probed.builds or (probed.failure and probed.failure.kind != "shape"):
                yield fix

    def _setting_changes(self) -> Iterator[Fix]:
        toolchain, settings = self._prober.trials.toolchain, self._failing.whole.settings
        changes = settings_matrix(self._prober, self.fault.smallest).cures
        for change in sorted(changes, key=lambda change: (change.setting == "precision", change.value != "tf32")):
            fix = families.from_change(change, toolchain)
            if change.value in ("fp16", "bf16") and not getattr(settings, change.value):
                self._narrower.append(replace(fix, exact=False))
            elif change.value != "int8":  # Placeholder ranges give an engine of no use.
                yield fix

    def _in_every_block(self, fix: Fix) -> Fix:
        return replace(fix, nodes=self._failing.in_every_block(fix.nodes))
