"""The driver's end of one worker process."""

from __future__ import annotations

import json
import os
import threading
from typing import Any, Literal

from trtbisect.builders.host import Host
from trtbisect.builders.process import ChildOutput, last_line

START_TIMEOUT = 300

WorkerMessage = dict[str, Any]
Plugins = tuple[tuple[str, ...], tuple[str, ...]]


class Worker:
    def __init__(self, host: Host, python: str, device: int, describe: bool) -> None:
        token = f"trtbisect-reply-{os.urandom(8).hex()}"
        argv = [python, host.worker_script(), token, str(device or "any"), *(["describe"] if describe else [])]
        self.child = host.spawn(argv, f"{token}:".encode())  # A wrapper that echoes its arguments prints no colon.
        self.device = device
        self.state: Literal["starting", "idle", "busy"] = "starting"
        self.untouched = True
        self.plugins: Plugins | None = None
        """Loaded for good, if any."""
        self.resident_mib_at_start = 0

    def ask(
        self,
        request: WorkerMessage | None,
        timeout: float | None,
        cancel: threading.Event | None = None,
        grace: float = 0,
        enough: bytes | None = None,
    ) -> tuple[ChildOutput, WorkerMessage]:
        """The reply is empty if there was none or it was garbled."""
        if request:
            self.child.send(json.dumps(request).encode())
        output = self.child.listen(timeout, cancel, grace, enough)
        try:
            reply = json.loads(output.reply)
        except ValueError:
            reply = None
        return output, reply if isinstance(reply, dict) and "resident_mib" in reply else {}


def start_fault(python: str, output: ChildOutput, reply: WorkerMessage) -> str:
    last = f" Its last output: {last_line(output.log)}" if output.log.strip() else ""
    if "fault" in reply:
        return " ".join(reply["fault"].split()) + last
    if output.ending == "timed out":
        how = f"did not start TensorRT within {START_TIMEOUT} s"
    else:
        how = f"ended with {output.signal or f'exit status {output.exit_code}'} before TensorRT had started"
    return f"{python} {how}. Point --python at an interpreter (3.8 or later) that can import TensorRT.{last}"
