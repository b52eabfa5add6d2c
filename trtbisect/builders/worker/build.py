"""Builds an ONNX file with classic TensorRT 8.2 to 11 or TensorRT-RTX."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
import struct
import sys

from .configure import configure_builder, configure_parser, is_strongly_typed, member, members, serialize_plugins
from .network import (
    add_profiles,
    set_int8_ranges,
    set_io_formats,
    set_layer_options,
    set_layer_output_types,
    set_layer_precisions,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LINE_BUFFERED = 1
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


class SetupError(Exception):
    """This machine cannot build. The message names the cause and the fix."""


def say(line: str) -> None:
    sys.stdout.buffer.write(line.encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def keep_output_in_order() -> None:
    """Some causes are printed with printf, and a crash would lose them in its buffer."""
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, LINE_BUFFERED, ctypes.c_size_t(0))


def select_device(index: int) -> None:
    """Must come before anything starts CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(index) if visible is None else "".join(visible.split(",")[index:][:1])


def cuda_driver() -> Any:
    """The started CUDA driver, or None without a usable GPU."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return cuda if cuda.cuInit(0) == 0 else None


def compute_capability(device: int) -> int:
    """0 without a GPU."""
    cuda, major, minor = cuda_driver(), ctypes.c_int(), ctypes.c_int()
    if cuda is not None:
        cuda.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
    return major.value * 10 + minor.value


def mapped_files() -> list[str]:
    with open("/proc/self/maps", errors="replace") as maps:
        return sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})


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


def import_tensorrt() -> tuple[Any, list[str]]:
    """Classic TensorRT if it can build here, else TensorRT-RTX; and why any was passed over."""
    installed = [name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)]
    passed_over = []
    if len(installed) == 2 and cuda_driver() is None:
        passed_over.append("Classic TensorRT is installed but there is no usable GPU")
        del installed[0]
    for name in installed:
        try:
            trt = importlib.import_module(name)
            trt.Builder  # noqa: B018 - a folder of that name imports too.
        except Exception as error:
            passed_over.append(f"{name} is installed but does not import ({error})")
        else:
            return trt, passed_over
    if passed_over:
        raise SetupError("; ".join(passed_over) + ". Reinstall it, or add its libraries to LD_LIBRARY_PATH.")
    raise SetupError(
        f"No TensorRT in {sys.executable}. Run `pip install tensorrt` (or tensorrt-rtx, which needs no GPU), "
        "or use an interpreter that has it."
    )


class Session:
    """One logger and one builder for the whole process; a new network, parser and config for each build."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.stage = "setup"
        self.logger = trt.Logger(trt.Logger.WARNING)
        try:
            self.builder = trt.Builder(self.logger)
        except (TypeError, RuntimeError):
            if cuda_driver() is None:
                raise SetupError(
                    f"TensorRT {trt.__version__} needs a GPU and found none. Check nvidia-smi and "
                    "CUDA_VISIBLE_DEVICES, or `pip install tensorrt-rtx`, which builds without one."
                ) from None
            raise SetupError(
                f"TensorRT {trt.__version__} cannot start on this GPU. Check with nvidia-smi that it has free memory "
                "and that the driver is new enough."
            ) from None
        trt.init_libnvinfer_plugins(self.logger, "")
        self._plugins: set[str] = set()

    def set_verbose(self, verbose: bool) -> None:
        self.logger.min_severity = self.trt.Logger.VERBOSE if verbose else self.trt.Logger.INFO

    def enter(self, stage: str) -> None:
        self.stage = stage
        say(f"trtbisect: stage {stage}")

    def load_plugins(self, settings: dict[str, Any]) -> None:
        for key, load in (("static_plugins", self._open_library), ("dynamic_plugins", self._register_library)):
            for path in settings.get(key, ()):
                if path not in self._plugins:
                    load(path)
                    self._plugins.add(path)

    def _open_library(self, path: str) -> None:
        # Under trtexec a plugin sees TensorRT's symbols and binds lazily; ctypes.CDLL gives it neither.
        for library in mapped_files():
            if os.path.basename(library).startswith(("libnvinfer.so", "libtensorrt_rtx.so")):
                ctypes.CDLL(library, os.RTLD_GLOBAL)
            if os.path.basename(library).startswith("libtensorrt_rtx.so."):
                alias_library(library, "libtensorrt_rtx.so")
        libc = ctypes.CDLL(None)
        dlopen, dlerror = libc.dlopen, libc.dlerror
        dlopen.restype, dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
        if not dlopen(os.fsencode(path), os.RTLD_LAZY):
            raise SetupError(
                f"The plugin {path} does not load: {os.fsdecode(dlerror())}. Build it against "
                f"{self.trt.__name__} {self.trt.__version__}, and add what it needs to LD_LIBRARY_PATH."
            )

    def _register_library(self, path: str) -> None:
        self._open_library(path)
        if self.builder.get_plugin_registry().load_library(path) is None:
            raise SetupError(f"The plugin {path} does not load through the registry. Try --staticPlugins.")

    def create_network(self, settings: dict[str, Any]) -> Any:
        names = ["STRONGLY_TYPED"] if is_strongly_typed(self.trt, settings) else []
        if "STRONGLY_TYPED" not in members(self.trt, "NetworkDefinitionCreationFlag"):
            names.append("EXPLICIT_BATCH")
        flags = [1 << int(member(self.trt, "NetworkDefinitionCreationFlag", name)) for name in names]
        return self.builder.create_network(sum(flags))

    def parse(self, model: str, settings: dict[str, Any]) -> tuple[Any, Any, bool]:
        """The network, the parser that owns its weights, and whether all of the model was read."""
        self.enter("parse")
        network = self.create_network(settings)
        parser = self.trt.OnnxParser(network, self.logger)
        configure_parser(self.trt, parser, settings)
        if "OnnxParserFlag.REPORT_CAPABILITY_DLA" in settings:
            config = self.builder.create_builder_config()
            configure_builder(self.trt, config, settings)
            parser.set_builder_config(config)
        parsed = parser.parse_from_file(os.fsencode(model))
        for index in range(parser.num_errors):
            say(f"[E] {parser.get_error(index)}")
        return network, parser, parsed

    def build(self, model: str, settings: dict[str, Any]) -> Any:
        """The serialized engine, or None."""
        network, parser, parsed = self.parse(model, settings)
        if not parsed:
            return None
        self.enter("build")
        config = self.builder.create_builder_config()
        set_io_formats(self.trt, network, settings)
        add_profiles(self.builder, network, config, settings)
        configure_builder(self.trt, config, settings)
        if settings.get("best") and "BF16" in members(self.trt, "BuilderFlag") and compute_capability(0) >= 80:
            config.set_flag(self.trt.BuilderFlag.BF16)
        serialize_plugins(parser, config, settings)
        set_layer_precisions(self.trt, network, settings)
        set_layer_output_types(self.trt, network, settings)
        set_layer_options(self.trt, network, config, settings)
        _calibrator = set_int8_ranges(self.trt, network, config, settings)
        return self.serialize(network, config)

    def serialize(self, network: Any, config: Any) -> Any:
        return self.builder.build_serialized_network(network, config)
