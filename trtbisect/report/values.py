"""The inputs and tolerances that are stored beside a repro."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SavedValues:
    tolerance: dict[str, float]
    """Empty when the outputs are not compared."""


def saved_values(folder: Path, stage: str) -> SavedValues | None:
    """None when the repro in this folder has no inputs of its own."""
    if not (folder / "inputs.npz").exists():
        return None
    if stage != "accuracy" or not (folder / "expected.npz").exists():
        return SavedValues({})
    with zipfile.ZipFile(folder / "expected.npz") as archive:
        return SavedValues(json.loads(archive.comment))
