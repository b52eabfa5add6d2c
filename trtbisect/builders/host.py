"""The machine that a builder's processes run on."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from trtbisect.builders import capacity
from trtbisect.builders.process import Child, find_program

WORKER_FOLDER = Path(__file__).with_name("worker")


class Host:
    """This one."""

    def spawn(self, argv: Sequence[str], reply_token: bytes | None = None) -> Child:
        return Child(argv, reply_token)

    def find_python(self, given: Path | None) -> str:
        return sys.executable if given is None else find_program("--python", given, inside="bin/python")

    def find_trtexec(self, given: Path) -> str:
        return find_program("--trtexec", given, inside="trtexec")

    def worker_script(self) -> str:
        return str(WORKER_FOLDER / "start.py")

    def usable_cores(self) -> int:
        return capacity.usable_cores()

    def available_mib(self) -> int:
        return capacity.available_mib()


LOCAL = Host()
