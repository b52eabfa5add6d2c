"""Linux: libraries, output and crashes."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Frames that every crash has, whatever its cause.
LINUX_PLUMBING = ("libc.", "libc-", "libpthread", "libstdc++", "libgcc", "libffi", "_ctypes", "linux-vdso")
HANDLER_STACK_BYTES = 1 << 20
PR_SET_DUMPABLE = 4
F_SETSIG = 10
LINE_BUFFERED = 1


class Linux:
    cuda_library, nvml_library, library_path = "libcuda.so.1", "libnvidia-ml.so.1", "LD_LIBRARY_PATH"

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._held: list[object] = []

    def keep_output_in_order(self) -> None:
        """Some causes are printed with printf, and a crash would lose them in its buffer."""
        self._libc.setvbuf(ctypes.c_void_p.in_dll(self._libc, "stdout"), None, LINE_BUFFERED, ctypes.c_size_t(0))

    def flush_output(self) -> None:
        self._libc.fflush(None)

    def loaded_files(self) -> list[str]:
        with open("/proc/self/maps", errors="replace") as maps:
            return sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})

    def resident_mib(self) -> int:
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    @contextlib.contextmanager
    def name_for_the_parser(self, path: str) -> Iterator[bytes]:
        yield os.fsencode(path)

    def load_plugin(self, path: str) -> None:
        """Under trtexec a plugin sees TensorRT's symbols and binds lazily; ctypes.CDLL gives it neither."""
        for library in self.loaded_files():
            if os.path.basename(library).startswith(("libnvinfer.so", "libtensorrt_rtx.so")):
                ctypes.CDLL(library, os.RTLD_GLOBAL)
            if os.path.basename(library).startswith("libtensorrt_rtx.so."):
                alias_library(library, "libtensorrt_rtx.so")
        dlopen, dlerror = self._libc.dlopen, self._libc.dlerror
        dlopen.restype, dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
        if not dlopen(os.fsencode(path), os.RTLD_LAZY):
            raise OSError(os.fsdecode(dlerror()))

    def end_after(self, seconds: float) -> None:
        """Even if no Python thread can run."""
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def report_crashes(self, allow_core_dump: bool) -> None:
        """Prints the library and offset of a crash, after which the process still dies of its signal."""
        import fcntl  # Windows has none, and loads this file too.

        libc = self._libc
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
                    if library not in ("", interpreter) and not library.startswith(LINUX_PLUMBING):
                        site = f" at {library}+{offset:#x}"
                        break
                os.write(2, os.fsencode(f"\ntrtbisect: crashed with {signal.Signals(number).name}{site}\n"))
            finally:
                libc["raise"](number)

        handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(on_signal)
        for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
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
        self._held.extend([handler, stack])


def alias_library(path: str, name: str) -> None:
    """Makes a loaded library answer to another name, by loading an empty one of that name that depends on it.

    At its first plugin TensorRT-RTX's parser opens libtensorrt_rtx.so, and aborts: the wheels lack that link.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL(name)
        return
    with open(path, "rb") as library:
        identity = library.read(24)  # The ELF class, type, machine and version.
    strings = b"\0" + os.fsencode(name) + b"\0" + os.fsencode(path) + b"\0"
    dynamic_at, symbols_at, strings_at = 232, 328, 352
    size = strings_at + len(strings)
    parts = [
        identity + struct.pack("<QQQIHHHHHH", 0, 64, 0, 0, 64, 56, 3, 0, 0, 0),
        struct.pack("<II6Q", 1, 6, 0, 0, 0, size, size, 1 << 16),  # PT_LOAD
        struct.pack("<II6Q", 2, 6, dynamic_at, dynamic_at, dynamic_at, 96, 96, 8),  # PT_DYNAMIC
        struct.pack("<II6Q", 0x6474E551, 6, 0, 0, 0, 0, 0, 16),  # PT_GNU_STACK
        # DT_SONAME, DT_NEEDED, DT_STRTAB, DT_STRSZ, DT_SYMTAB and the end.
        struct.pack("<12Q", 14, 1, 1, len(name) + 2, 5, strings_at, 10, len(strings), 6, symbols_at, 0, 0),
        bytes(strings_at - symbols_at) + strings,
    ]
    import tempfile  # Slow to import, and rarely needed.

    with tempfile.NamedTemporaryFile(buffering=0) as alias:
        alias.write(b"".join(parts))
        ctypes.CDLL(alias.name)
