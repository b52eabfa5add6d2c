"""Reads users' text files, however they were saved, and fits text into messages."""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from trtbisect.support.errors import InputError

LARGEST_TEXT = 16 << 20
LARGEST_LOG = 1 << 30

_CHUNK = 4 << 20
_SAMPLE = 4096
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "gb18030", "cp932")
# Not the ones that terminals use, nor the separators in TensorRT's layer metadata.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a]")
_MOST_CONTROL_SHARE = 0.04
_BEYOND_PLAIN = re.compile(r"[^\t\n -~]")


def read_text(path: Path) -> str:
    """A small file, such as a manifest, with \\n ending each line."""
    return "".join(_stream(path, LARGEST_TEXT, "Check that it is the right file."))


def stream_log(path: Path) -> Iterator[str]:
    """A log in pieces of any length, with \\n ending each line. The path "-" is standard input."""
    return _stream(path, LARGEST_LOG, "Pass its end instead: tail -c 200M LOG > end.log")


def _stream(path: Path, limit: int, remedy: str) -> Iterator[str]:
    is_piped = str(path) == "-"
    name = "standard input" if is_piped else str(path)
    too_large = InputError(f"{name} is larger than the limit of {limit >> 20} MiB. {remedy}")
    try:
        with nullcontext(sys.stdin.buffer) if is_piped else open(path, "rb") as file:
            if not is_piped and os.fstat(file.fileno()).st_size > limit:
                raise too_large
            size, newlines = 0, io.IncrementalNewlineDecoder(None, translate=True)
            for text in _decoded(file):
                if not size and len(_CONTROL.findall(text[:_SAMPLE])) > _MOST_CONTROL_SHARE * len(text[:_SAMPLE]):
                    raise InputError(f"{name} is not a text file. If it is compressed, unpack it first.")
                if (size := size + len(text)) > limit:
                    raise too_large
                # Appending to a file leaves more byte order marks, and NULs where PowerShell did it.
                yield newlines.decode(text.replace("\ufeff", "").replace("\0", ""))
            yield newlines.decode("", final=True)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def _decoded(file: BinaryIO) -> Iterator[str]:
    import chardet

    start = file.read(_CHUNK)
    encoding = chardet.detect(start, max_bytes=_CHUNK, include_encodings=_ENCODINGS)["encoding"]
    chunks = itertools.chain([start], iter(lambda: file.read(_CHUNK), b""))
    return codecs.iterdecode(chunks, encoding or "utf-8", "replace")


def visible(text: str) -> str:
    """Spells out the characters that would hide or reorder text, such as NUL and a right-to-left override."""
    return _BEYOND_PLAIN.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def cause_in_a_line(cause: str) -> str:
    return clipped(" ".join(cause.split()), 240)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def in_words(number: int) -> str:
    """Such as "12.9 billion"."""
    for size, word in ((10**12, "trillion"), (10**9, "billion"), (10**6, "million")):
        if number >= size:
            return f"{number / size:,.1f} {word}".replace(".0 ", " ")
    return f"{number:,}"


def in_bytes(number: int) -> str:
    for size, unit in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if number >= size:
            return f"{number / size:,.1f} {unit}".replace(".0 ", " ")
    return counted(number, "byte")


def percent(share: float) -> str:
    """With two digits that matter, and no exponent."""
    rounded = float(f"{100 * share:.2g}")
    return f"{rounded:,.12f}".rstrip("0").rstrip(".") + "%"


def part_in_percent(share: float) -> str:
    """Never rounded up to the whole."""
    return "over 99%" if 0.99 < share < 1 else percent(share)


def short_number(value: float) -> str:
    """Such as "3,001" or "4.5e8"."""
    if 100 <= value < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.2g}")
