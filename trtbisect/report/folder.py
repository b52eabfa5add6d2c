"""The output folder: claiming it, and clearing what an earlier run left."""

from __future__ import annotations

import gc
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trtbisect.errors import InputError
from trtbisect.files import move, remove, try_to_lock

DATA_FILES = ("inputs.npz", "expected.npz")
_REPRO_FILES = ("repro.onnx", "repro.onnx.data", "repro.py", "build.log", *DATA_FILES)
_BUNDLE_FILES = ("issue.md", "report.html", "bundle.zip")
_FIXED_FILES = ("fixed.onnx", "fixed.onnx.data", "partial.onnx", "partial.onnx.data", "run.py", "build.py")
_RESULT_FOLDERS = ("stages", "bugs", "faults", "nearest", "private/workarounds", "private/real")


@dataclass(frozen=True)
class Folder:
    root: Path

    @property
    def private(self) -> Path:
        return self.root / "private"

    @property
    def journal(self) -> Path:
        return self.private / "journal.sqlite"

    @property
    def work(self) -> Path:
        """Candidates and their shared weights, for as long as the run lasts."""
        return self.private / "work"

    @property
    def real_repros(self) -> Path:
        """Where --anonymize moves the files that it replaces."""
        return self.private / "real"

    @property
    def name_map(self) -> Path:
        return self.private / "names.json"

    def set_results_aside(self) -> None:
        """Makes room for a new run. A finished one is moved to private/earlier/, in place of the one before it."""
        if any((self.root / name).exists() for name in ("bundle.zip", "fixed.onnx", "stages")):
            shutil.rmtree(earlier := self.private / "earlier", ignore_errors=True)
            files = ("report.json", "private/names.json", *_BUNDLE_FILES, *_REPRO_FILES, *_FIXED_FILES)
            for name in (*files, *_RESULT_FOLDERS):
                if (self.root / name).exists():
                    (earlier / name).parent.mkdir(parents=True, exist_ok=True)
                    move(self.root / name, earlier / name)
        self.clear_results()

    def clear_results(self) -> None:
        remove(self.name_map)
        for name in (*_BUNDLE_FILES, *_REPRO_FILES, *_FIXED_FILES):
            remove(self.root / name)
        for name in _RESULT_FOLDERS:
            shutil.rmtree(self.root / name, ignore_errors=True)


@contextmanager
def claimed(root: Path, model: Path) -> Iterator[Folder]:
    """Holds the folder for one run. One that this run made, and that got no result, is removed again."""
    folder = Folder(root.absolute())
    lock_file = folder.private / "lock"
    if model.resolve().is_relative_to(root.resolve()) and lock_file.exists():
        raise InputError(f"{model} lies in the output folder and could be overwritten; choose another with -o")
    try:
        is_new = not lock_file.exists()
        if (
            is_new
            and root.exists()
            and (not root.is_dir() or any(path != root / "private" for path in root.rglob("*")))
        ):
            raise InputError(f"{root} holds other files; give -o a new or empty folder")
        made = [path for path in (folder.root, *folder.root.parents) if not path.exists()]
        folder.private.mkdir(parents=True, exist_ok=True)
        lock = lock_file.open("a")
    except OSError as error:
        raise InputError(f"cannot write to {root}: {error.strerror}; choose another folder with -o") from error
    with lock:
        if not try_to_lock(lock):
            raise InputError(f"another trtbisect is using {root}; wait for it, or choose another with -o")
        try:
            shutil.rmtree(folder.work, ignore_errors=True)
            folder.work.mkdir()
            yield folder
        finally:
            _remove_work(folder)
            if is_new and list(folder.root.iterdir()) == [folder.private]:
                for path in folder.private.iterdir():  # The lock goes last: it is how a later run knows the folder.
                    if path != lock_file:
                        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else remove(path)
                lock.close()
                shutil.rmtree(folder.private, ignore_errors=True)
                with suppress(OSError):
                    for path in made:
                        path.rmdir()


def _remove_work(folder: Folder) -> None:
    shutil.rmtree(folder.work, ignore_errors=True)
    if folder.work.exists():  # Windows keeps a file for as long as an array maps it.
        gc.collect()
        shutil.rmtree(folder.work, ignore_errors=True)


def record_bug(folder: Folder, step: str) -> str:
    """Saves the exception that is being handled, and returns a note on it."""
    with (folder.private / "bug.txt").open("a", encoding="utf-8", errors="replace") as file:
        traceback.print_exc(file=file)
    return f"A bug in trtbisect ended {step}. Please report it with {folder.private / 'bug.txt'}."
