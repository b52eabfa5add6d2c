"""What the main job was asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.errors import InputError
from trtbisect.failure.model import Failure
from trtbisect.flags import ParsedFlags


@dataclass(frozen=True)
class Options:
    model: Path
    flags: ParsedFlags
    output: Path
    python: Path | None = None
    trtexec: Path | None = None
    check: str | None = None
    fail_regex: tuple[str, ...] = ()
    fail_codes: tuple[int, ...] = ()
    timeout: float | None = None
    budget: float | None = None
    jobs: int | None = None
    repeat: int = 1
    all_faults: bool = False
    workarounds: bool = True
    anonymize: bool = False
    logged_failure: Failure | None = field(default=None, repr=False)
    """From --from-log."""

    def __post_init__(self) -> None:
        for flag in ("timeout", "budget", "jobs", "repeat"):
            value = getattr(self, flag)
            if value is not None and not 0 < value < 1e9:
                raise InputError(f"--{flag} must be a positive number, not {value}")
