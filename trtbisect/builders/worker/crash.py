"""Says where a crash happened."""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import os
import signal

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# Frames that every crash has, whatever its cause.
PLUMBING = ("libc.", "libc-", "libpthread", "libstdc++", "libgcc", "libffi", "_ctypes", "linux-vdso")
HANDLER_STACK_BYTES = 1 << 20
PR_SET_DUMPABLE = 4
F_SETSIG = 10

held_for_the_handler: list[object] = []


def report_crashes(allow_core_dump: bool) -> None:
    """Prints the library and offset of a crash, after which the process still dies of its signal."""
    libc = ctypes.CDLL(None)
    frames = (ctypes.c_void_p * 128)()
    found = (ctypes.c_size_t * 4)()  # Dl_info: the file's name and base, then the symbol's.

    def locate(address: int | None) -> tuple[str, int]:
        if not address or not libc.dladdr(ctypes.c_void_p(address), found):
            return "", 0
        return os.path.basename(os.fsdecode(ctypes.string_at(found[0]))), address - found[1]

    interpreter, _ = locate(ctypes.cast(ctypes.pythonapi.Py_Initialize, ctypes.c_void_p).value)
    libc.backtrace(frames, 1)  # The first call loads the unwinder, which a signal handler must not do.

    def on_signal(number: int) -> None:
        try:
            if not allow_core_dump:  # A size limit does not stop a dump that is piped to a crash collector.
                libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
            site = ""
            for library, offset in map(locate, frames[: libc.backtrace(frames, len(frames))]):
                if library not in ("", interpreter) and not library.startswith(PLUMBING):
                    site = f" at {library}+{offset:#x}"
                    break
            os.write(2, os.fsencode(f"\ntrtbisect: crashed with {signal.Signals(number).name}{site}\n"))
        finally:
            libc["raise"](number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(on_signal)
    for number in FATAL_SIGNALS:
        libc.sysv_signal(number, handler)  # Fires once, then the default action is back.

    # Python code can deadlock in a signal handler before its first line runs, so the alarm is set without any:
    # faulthandler runs first and writes to a pipe, the pipe raises SIGQUIT, and its handler is alarm(SIGQUIT = 3).
    reader, writer = os.pipe()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    libc.signal(signal.SIGQUIT, libc.alarm)
    fcntl.fcntl(reader, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(reader, F_SETSIG, signal.SIGQUIT)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    faulthandler.enable(writer, all_threads=False)

    # After a stack overflow the handlers need a stack of their own, and faulthandler's is too small for Python.
    stack = ctypes.create_string_buffer(HANDLER_STACK_BYTES)
    libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)
    held_for_the_handler.extend([handler, stack])
