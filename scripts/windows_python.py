"""A Windows Python with trtbisect's wheel and TensorRT-RTX, outside the checkout. On Linux it runs under Wine."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_RTX = re.findall(r"newest_rtx=(\S+)", (ROOT / "scripts/setup.sh").read_text())[0]
_WINE = Path("/usr/lib/wine/wine64")
_HOME = ROOT / ".envs/windows"
_MICROSOFT_RUNTIME = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,concrt140,vcruntime140,vcruntime140_1"
"""It comes with Python. NumPy needs its C library, and with that, Wine's C++ library crashes when it prints."""
_NOT_INHERITED = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
"""The first would hide the wheel. With the second, each process would compile NumPy and ONNX again."""
_PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")


@dataclass(frozen=True)
class WindowsPython:
    command: tuple[str, ...]
    variables: dict[str, str]

    def run(self, arguments: Sequence[object], folder: Path, shows: bool = True) -> tuple[int, str]:
        """The exit code and the output. Under Wine, Python starts only if its streams are pipes."""
        argv, pipe, lines = [*self.command, *map(str, arguments)], subprocess.PIPE, []
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | self.variables
        with subprocess.Popen(argv, cwd=folder, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as it:
            for line in it.stdout or ():
                lines.append(line.decode(errors="replace").replace("\r\n", "\n"))
                if shows:
                    print(lines[-1], end="", flush=True)
        return it.returncode, "".join(lines)

    def require(self, arguments: Sequence[object], folder: Path) -> None:
        if code := self.run(arguments, folder)[0]:
            raise SystemExit(f"{' '.join(map(str, arguments))} ended with {code}")


def installed_in(folder: Path) -> WindowsPython:
    """In a new virtual environment there."""
    subprocess.run([sys.executable, *_PIP, "wheel", "--no-deps", "-w", folder, ROOT], check=True)
    wheel, python = next(folder.glob("*.whl")), str(folder / "venv/Scripts/python.exe")
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        installed, more = WindowsPython((python,), {}), ["pytest", f"tensorrt-rtx=={_RTX}"]
    else:
        base = _under_wine(wheel)
        base.require(["-m", "venv", "--system-site-packages", "--without-pip", "venv"], folder)
        installed, more = WindowsPython((str(_WINE), python), base.variables), ["--no-index"]
    installed.require([*_PIP, "install", wheel.name, *more], folder)
    return installed


def _under_wine(wheel: Path) -> WindowsPython:
    """With all that the wheel needs. It is made once for each pyproject.toml."""
    variables = {"WINEPREFIX": str(_HOME / "prefix"), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    stamp = _HOME / hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + _RTX.encode()).hexdigest()
    if not (_WINE.exists() and shutil.which("micromamba")):
        raise SystemExit("This needs micromamba, and Debian's packages wine and wine64. Install them first.")
    if not stamp.exists():
        shutil.rmtree(_HOME, ignore_errors=True)
        conda = ["micromamba", "create", "--yes", "--quiet", "--platform=win-64", "--channel=conda-forge"]
        subprocess.run([*conda, "--prefix", _HOME / "python", "python=3.11"], check=True)
        packages = _HOME / "python/Lib/site-packages"
        install = [sys.executable, *_PIP, "install", "--no-compile", "--target", str(packages)]
        for_windows = [*install, "--only-binary=:all:", "--platform=win_amd64", "--python-version=3.11"]
        parts = (f"tensorrt-rtx-cu13-{part}=={_RTX}" for part in ("libs", "bindings"))
        # This pip takes markers as Linux does, so it misses colorama.
        subprocess.run([*for_windows, wheel, "pip", "pytest", "colorama"], check=True)
        subprocess.run([*for_windows, "--no-deps", *parts], check=True)
        subprocess.run([*install, "--no-deps", f"tensorrt-rtx-cu13=={_RTX}"], check=True)
        for own in packages.glob("trtbisect*"):
            shutil.rmtree(own)
        quiet = subprocess.DEVNULL
        subprocess.run([_WINE, "winecfg", "-v", "win10"], env=os.environ | variables, stderr=quiet, check=True)
        stamp.touch()
    overrides = {"WINEDLLOVERRIDES": f"{_MICROSOFT_RUNTIME}=n,b"}
    return WindowsPython((str(_WINE), str(_HOME / "python/python.exe")), variables | overrides)
