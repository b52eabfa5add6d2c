"""Keeps the output folder in step with the findings, so that a kill at any moment leaves a whole result."""

from __future__ import annotations

import json
from pathlib import Path

from trtbisect.bisect.candidate import Candidate
from trtbisect.bisect.meter import Meter
from trtbisect.builders.base import Builder
from trtbisect.files import write_file
from trtbisect.report.document import Json, fault_folder, report_document
from trtbisect.report.findings import Findings
from trtbisect.report.folder import Folder
from trtbisect.report.repro_files import save_checkpoint, save_model, save_script
from trtbisect.strategies.isolate import Repro


class Results:
    """An earlier run's results stay until this one has something to put in their place."""

    def __init__(self, folder: Folder, findings: Findings, meter: Meter, builder: Builder) -> None:
        self._folder, self._findings, self._meter = folder, findings, meter
        self.builder = builder
        self._cleared = False

    def checkpoint(self, repro: Repro) -> None:
        """A step on the way."""
        self._clear_once()
        self._meter.count_nodes(repro.case.graph.node_count)
        save_checkpoint(repro.case, self._folder.root / "repro.onnx")
        self.record(repro)

    def save_case(self, case: Candidate, fault: int = 1) -> Path:
        """The model with its own weights, and any values that it runs on."""
        path = save_model(case, self._folder_of(fault) / "repro.onnx")
        self.builder.save_values(case.graph, path.parent)
        return path

    def record(self, repro: Repro, fault: int = 1) -> None:
        """For a repro whose model is saved."""
        findings = self._findings
        if fault == 1:
            findings.repro = repro
        else:
            findings.other_faults.append(repro)
        save_script(repro, self.builder.toolchain(), findings.timeout, self._folder_of(fault))
        self.write_report()

    def withdraw(self) -> None:
        """Removes a repro that turned out to be of a broken machine."""
        findings = self._findings
        findings.repro, findings.diagnosis, findings.other_faults = None, None, []
        self._folder.clear_results()

    def write_report(self) -> Json:
        findings, path = self._findings, self._folder.root / "report.json"
        if findings.toolchain:
            findings.toolchain = self.builder.toolchain()  # Some warnings appear only after a build.
        document = report_document(findings, self._meter)
        if findings.status != "partial" or findings.repro or not path.exists():
            self._clear_once()
            write_file(path, json.dumps(document, indent=2) + "\n")
        return document

    def _folder_of(self, fault: int) -> Path:
        return self._folder.root if fault == 1 else self._folder.root / fault_folder(fault)

    def _clear_once(self) -> None:
        if not self._cleared:
            self._folder.clear_results()
            self._cleared = True
