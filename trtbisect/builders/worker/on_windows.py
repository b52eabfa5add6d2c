"""Windows: libraries, output and crashes."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Frames that every crash has, whatever its cause.
WINDOWS_PLUMBING = ("ntdll", "kernel", "ucrtbase", "vcruntime", "msvcp", "python", "_ctypes", "libffi", "ffi")
NO_DIALOGS = 0x8003
BY_ADDRESS_AND_NOT_HELD = 0x6
END_THE_PROCESS = 1
UNBUFFERED = 4
STACK_FOR_THE_FILTER = 1 << 18
THIS_PROCESS = ctypes.c_void_p(-1)


class Windows:
    cuda_library, nvml_library, library_path = "nvcuda.dll", "nvml.dll", "PATH"

    def __init__(self) -> None:
        self._kernel, self._runtime = ctypes.CDLL("kernel32"), ctypes.CDLL("ucrtbase")
        self._held: list[object] = []

    def keep_output_in_order(self) -> None:
        stream = self._runtime["__acrt_iob_func"]
        stream.restype = ctypes.c_void_p
        self._runtime.setvbuf(ctypes.c_void_p(stream(1)), None, UNBUFFERED, ctypes.c_size_t(0))

    def flush_output(self) -> None:
        self._runtime.fflush(None)

    def loaded_files(self) -> list[str]:
        modules, size = (ctypes.c_void_p * 4096)(), ctypes.c_uint32()
        self._kernel.K32EnumProcessModules(THIS_PROCESS, modules, ctypes.sizeof(modules), ctypes.byref(size))
        return sorted(map(self._path_of, modules[: size.value // ctypes.sizeof(ctypes.c_void_p)]))

    def resident_mib(self) -> int:
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS; the third word is the working set.
        self._kernel.K32GetProcessMemoryInfo(THIS_PROCESS, counters, ctypes.sizeof(counters))
        return int(counters[2]) >> 20

    @contextlib.contextmanager
    def name_for_the_parser(self, path: str) -> Iterator[bytes]:
        """It reads a path in the system's code page, so it is given no folder."""
        (folder, name), before = os.path.split(os.path.abspath(path)), os.getcwd()
        os.chdir(folder)
        try:
            yield os.fsencode(name)
        finally:
            os.chdir(before)

    def load_plugin(self, path: str) -> None:
        """As under trtexec, its own libraries are looked for on PATH. They may lie beside it too."""
        beside_it = 0x8 if os.path.isabs(path) else 0
        self._held.append(ctypes.CDLL(os.path.normpath(path), winmode=beside_it))

    def end_after(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True)

    def report_crashes(self, allow_core_dump: bool) -> None:
        """Prints the exception code, the module and the offset. The process ends with that code, and no dialog."""
        walk_stack, frames = ctypes.CDLL("ntdll").RtlCaptureStackBackTrace, (ctypes.c_void_p * 62)()
        walk_stack.restype = ctypes.c_ushort

        def on_exception(pointers: int) -> int:
            record = ctypes.c_size_t.from_address(pointers).value
            code, address = ctypes.c_uint32.from_address(record).value, ctypes.c_size_t.from_address(record + 16).value
            sites = map(self._site, [address, *frames[: walk_stack(0, len(frames), frames, None)]])
            site = next(filter(None, sites), "")
            os.write(2, f"\ntrtbisect: crashed with 0x{code:08X}{site}\n".encode())
            return END_THE_PROCESS

        handler = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_size_t)(on_exception)
        self._held.append(handler)
        self._kernel.SetErrorMode(NO_DIALOGS)
        self._kernel.SetThreadStackGuarantee(ctypes.byref(ctypes.c_uint32(STACK_FOR_THE_FILTER)))
        self._kernel.SetUnhandledExceptionFilter(handler)

    def _site(self, address: int | None) -> str:
        module = ctypes.c_void_p()
        self._kernel.GetModuleHandleExW(BY_ADDRESS_AND_NOT_HELD, ctypes.c_void_p(address), ctypes.byref(module))
        name = os.path.basename(self._path_of(module.value))
        if not (address and module.value) or name.lower().startswith(WINDOWS_PLUMBING):
            return ""
        return f" at {name}+{address - module.value:#x}"

    def _path_of(self, module: int | None) -> str:
        path = ctypes.create_unicode_buffer(32768)
        self._kernel.GetModuleFileNameW(ctypes.c_void_p(module), path, len(path))
        return str(path.value)
