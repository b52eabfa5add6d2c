"""The corpus on Linux, and on Windows under Wine."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from models.cases import CASES
from models.haystack import haystack, shape_flags
from models.kernels import KERNELS
from scripts.bench.setup import Setup
from scripts.bench.table import head, row
from scripts.windows_python import installed_in


def windows(setup: Setup) -> bool:
    """Each case of the newest TensorRT-RTX in 1,000 nodes, on both platforms."""
    head("Case", "Nodes left on Linux", "On Windows", "Seconds on Linux", "Under Wine")
    is_alike = True
    with tempfile.TemporaryDirectory() as name:
        python = installed_in(folder := Path(name))
        for case in setup.chosen([case for case in CASES if CASES[case].release == "1.7"]):
            model = KERNELS[case]() if CASES[case].alone else haystack([case], 50, setup.seed)
            onnx.save(model, folder / "model.onnx")
            command = ["-m", "trtbisect", "model.onnx", *CASES[case].flags, *shape_flags(model), "--no-workarounds"]
            subprocess.run([sys.executable, *command, "-o", f"{case}-linux"], cwd=folder, capture_output=True)
            python.run([*command, "-o", f"{case}-windows"], folder, shows=False)
            reports = [json.loads((folder / f"{case}-{it}/report.json").read_bytes()) for it in ("linux", "windows")]
            here, there = (report["repro"]["nodes"] if report["repro"] else report["status"] for report in reports)
            is_alike &= here == there or "builds" in (here, there)
            row(f"`{case}`", here, there, *(f"{report['stats']['seconds']:.1f}" for report in reports))
    return is_alike
