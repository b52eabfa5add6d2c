"""Writing files so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write; it takes the target's place only once the block ends without an error."""
    draft = target.with_name(f".{target.name}.draft")
    try:
        yield draft
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def write_file(target: Path, content: str | bytes) -> None:
    with replacing(target) as draft:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
