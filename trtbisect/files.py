"""Reading large files, and writing so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trtbisect.errors import InputError
from trtbisect.system import native

Json = dict[str, Any]
_CHUNK_BYTES = 16 << 20


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write; it takes the target's place only once the block ends without an error."""
    draft = target.with_name(f".{target.name}.draft")
    try:
        yield draft
        move(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    native.when_not_in_use(lambda: os.replace(source, target))


def remove(path: Path) -> None:
    """A file, if it is there."""
    native.when_not_in_use(lambda: path.unlink(missing_ok=True))


def try_to_lock(file: IO[str]) -> bool:
    """False if another process has the lock. It lasts until the file is closed, or this process dies."""
    import portalocker  # Slow to import, and the first worker should start before that.

    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        return False
    return True


def write_file(target: Path, content: str | bytes) -> None:
    with replacing(target) as draft:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def write_json(target: Path, document: Json) -> None:
    write_file(target, json.dumps(document, indent=2) + "\n")


@contextmanager
def writing_to(place: Path | str) -> Iterator[None]:
    """Turns a full or read-only disk inside the block into an InputError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG):
            raise
        raise InputError(f"cannot write to {place}: {error.strerror}; free it or use another -o") from error


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def file_digest(path: Path) -> str | None:
    """Its SHA-256; None for what cannot be read."""
    if not os.path.isfile(path):
        return None
    digest = hashlib.sha256()
    try:
        for chunk in chunks(path):
            digest.update(chunk)
    except OSError:
        return None
    return digest.hexdigest()
