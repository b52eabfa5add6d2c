"""Child processes that cannot outlive the driver, block it or flood it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal

from trtbisect.builders.base import Ending, Outcome
from trtbisect.builders.output import BoundedLog
from trtbisect.errors import EnvironmentFault, InputError

# The launcher's stderr is the watcher's stdin: the watcher knows the session before the program starts.
_LAUNCHER = 'ulimit -c 0; echo $$ >&2; exec "$@" 2>&1'
# The second read returns when the driver dies, however it dies. Fields 3 and 4 are the group and the session.
_WATCHER = """read -r leader || exit; read -r _; kill -9 "-$leader"; set -- /proc/[0-9]*/stat; set -f
for stat; do read -r line <"$stat" && set -- ${line##*) } && [ "$4" = "$leader" ] && kill -9 "-$3"; done"""
# An Event cannot be polled with a pipe. Output and exits wake the reader at once; only cancelling waits for this.
CANCEL_CHECK_SECONDS = 0.02
_CHUNK_BYTES = 1 << 16
_MAX_REPLY_BYTES = 256 << 20
_DRAIN_CHUNKS = 64
_SECONDS_PAST_ENOUGH = 1.0
"""A child that ends by itself within these gives a whole answer, and a worker is not lost."""

Stop = Literal["replied", "exited", "timed out", "cancelled", "far enough"]
_ENDINGS = {"timed out": Ending.TIMED_OUT, "cancelled": Ending.CANCELLED, "far enough": Ending.PASSED}


@dataclass(frozen=True)
class ChildOutput:
    """What a child wrote until it replied or ended."""

    ending: Stop
    log: str
    seconds: float
    reply: bytes = b""
    exit_code: int | None = None
    signal: str | None = None

    def outcome(self, stage: str) -> Outcome:
        ending = _ENDINGS.get(self.ending) or (Ending.PASSED if self.exit_code == 0 else Ending.FAILED)
        return Outcome(ending, stage, self.log, self.seconds, self.signal, exit_code=self.exit_code)


class Child:
    """A process in a session of its own, with stdout and stderr merged. One thread at a time may listen."""

    def __init__(self, argv: Sequence[str], reply_token: bytes | None = None, takes_input: bool = False) -> None:
        self._token = reply_token
        self._unread = b""
        self._abandoned = False
        self._killed = False
        self._closed = False
        self._lock = threading.Lock()
        quiet = subprocess.DEVNULL
        try:
            with contextlib.ExitStack() as undo:
                self._watcher = undo.enter_context(_shell([_WATCHER], subprocess.PIPE, quiet, quiet))
                assert self._watcher.stdin
                self._exited, exit_writer = os.pipe()
                undo.callback(os.close, self._exited)
                undo.callback(os.close, exit_writer)
                stdin = subprocess.PIPE if reply_token or takes_input else quiet
                self._process = _shell([_LAUNCHER, "sh", *argv], stdin, subprocess.PIPE, self._watcher.stdin.fileno())
                undo.pop_all()
        except OSError as error:
            raise EnvironmentFault(f"Cannot start {argv[0]}: {error.strerror}. Try fewer --jobs.") from None
        assert self._process.stdout
        self._output = self._process.stdout.fileno()
        os.set_blocking(self._output, False)
        threading.Thread(target=self._announce_exit, args=(exit_writer,), daemon=True).start()

    def has_exited(self) -> bool:
        return bool(_poller(self._exited).poll(0))

    def send(self, line: bytes) -> None:
        """A child that is gone shows as an exit when listened to."""
        assert self._process.stdin
        rest = memoryview(line + b"\n")
        with contextlib.suppress(BrokenPipeError):
            while rest:
                rest = rest[os.write(self._process.stdin.fileno(), rest) :]

    def listen(
        self, timeout: float | None = None, cancel: Event | None = None, grace: float = 0, enough: bytes | None = None
    ) -> ChildOutput:
        """Reads until a reply or the end.

        The child is killed at the timeout, `grace` seconds after `cancel`, or soon after it has printed `enough`.
        """
        started = time.monotonic()
        deadlines: dict[Stop, float] = {"timed out": float("inf") if timeout is None else started + timeout}
        log, recent = BoundedLog(), b""
        poller = _poller(self._output, self._exited)
        ending: Stop = "exited"
        reply = self._take_reply(b"", log)
        while reply is None:
            now = time.monotonic()
            if cancel and cancel.is_set():
                deadlines.setdefault("cancelled", now + grace)
            if enough and enough in recent:
                deadlines.setdefault("far enough", now + _SECONDS_PAST_ENOUGH)
            due = min(deadlines, key=deadlines.__getitem__)
            wait = min(deadlines[due] - now, CANCEL_CHECK_SECONDS if cancel else 60)
            if wait <= 0:
                ending = due
                break
            ready = dict(poller.poll(wait * 1000))
            if self._exited in ready:
                break
            if self._output in ready:
                data = os.read(self._output, _CHUNK_BYTES)
                if not data:
                    poller.unregister(self._output)
                if enough:
                    recent = recent[-len(enough) :] + data
                reply = self._take_reply(data, log)
        seconds = time.monotonic() - started
        if reply is None:
            if self._abandoned:
                ending = "cancelled"
            self._kill_session()
            for data in self._drain():
                reply = self._take_reply(data, log)
                if reply is not None:
                    break
        if reply is not None and ending == "exited":
            return ChildOutput("replied", log.text(), seconds, reply)
        log.add(self._unread)
        self._unread = b""
        if ending != "exited":
            return ChildOutput(ending, log.text(), seconds)
        status = self.close()
        return ChildOutput(
            ending, log.text(), seconds, exit_code=status if status >= 0 else None, signal=_signal(status)
        )

    def kill(self) -> None:
        """Any thread may call this. Whoever is listening hears "cancelled"."""
        self._abandoned = True
        self._kill_session()

    def _kill_session(self) -> None:
        with self._lock:
            if self._killed:
                return
            self._killed = True
            # The leader is not reaped before this, so its number cannot have gone to another process.
            leader = self._process.pid
            with contextlib.suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
            # Programs such as `timeout` move to a group of their own.
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with contextlib.suppress(OSError):
                    if os.getsid(pid) == leader:
                        os.killpg(os.getpgid(pid), signal.SIGKILL)
            self._watcher.kill()

    def close(self) -> int:
        """Kills what is left, frees the pipes and returns the exit status. Not while another thread listens."""
        self._kill_session()
        status = self._process.wait()
        with self._lock:
            if not self._closed:
                self._closed = True
                self._watcher.wait()
                os.close(self._exited)
                for pipe in (self._process.stdin, self._process.stdout, self._watcher.stdin):
                    if pipe:
                        pipe.close()
        return status

    def _announce_exit(self, writer: int) -> None:
        # The output pipe's end says nothing: a grandchild can hold it open.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        os.close(writer)

    def _drain(self) -> Iterator[bytes]:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_DRAIN_CHUNKS):
                if not (data := os.read(self._output, _CHUNK_BYTES)):
                    return
                yield data

    def _take_reply(self, data: bytes, log: BoundedLog) -> bytes | None:
        """Moves output to the log, up to the first whole line that follows the token."""
        if not self._token:
            log.add(data)
            return None
        before, token, after = (self._unread + data).partition(self._token)
        if not token:
            # The token may be split between two reads.
            log.add(before[: -len(self._token)])
            self._unread = before[-len(self._token) :]
            return None
        log.add(before)
        reply, newline, rest = after.partition(b"\n")
        if newline or len(reply) > _MAX_REPLY_BYTES:
            self._unread = rest
            return reply
        self._unread = token + after
        return None


class Commands:
    """Runs commands to their end, from any number of threads, until it is closed."""

    def __init__(self, spawn: Callable[[Sequence[str]], Child] = Child) -> None:
        self._spawn = spawn
        self._running: set[Child] = set()
        self._closed = False
        self._lock = threading.Lock()

    def run(
        self,
        argv: Sequence[str],
        timeout: float | None = None,
        cancel: Event | None = None,
        enough: bytes | None = None,
    ) -> ChildOutput:
        with self._lock:
            if self._closed or (cancel and cancel.is_set()):
                return ChildOutput("cancelled", "", 0)
            child = self._spawn(argv)
            self._running.add(child)
        try:
            return child.listen(timeout, cancel, enough=enough)
        finally:
            child.close()
            with self._lock:
                self._running.discard(child)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._running:
                child.kill()


def find_program(flag: str, given: os.PathLike[str] | str, inside: str | None = None) -> str:
    """The absolute path, with links left alone: a virtual environment's python is one.

    A bare name is looked up on PATH, and a folder stands for the file `inside` it.
    """
    path = os.path.expanduser(given)
    if "/" not in path:
        on_path = (os.path.join(folder, path) for folder in os.get_exec_path())
        path = next(filter(_can_run, [path, *on_path]), path)
    if inside and os.path.isdir(path):
        path = os.path.join(path, inside)
    if not _can_run(path):
        problem = "is not an executable file" if os.path.exists(path) else "does not exist"
        raise InputError(f"{flag}: {path!r} {problem}. Give the path of the program.")
    return os.path.abspath(path)


def last_line(log: str) -> str:
    return log.rstrip().rpartition("\n")[2].strip()[:300]


def _can_run(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _shell(arguments: list[str], stdin: int, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", *arguments], stdin=stdin, stdout=stdout, stderr=stderr, bufsize=0, start_new_session=True
    )


def _poller(*descriptors: int) -> select.poll:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller


def _signal(status: int) -> str | None:
    """A wrapper script reports its program's signal as 128 plus the number."""
    number = -status if status < 0 else status - 128
    if 0 < number < 32:
        return signal.Signals(number).name
    return f"SIG{number}" if status < 0 else None
