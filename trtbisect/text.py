"""Reads users' text files, however they were saved."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

from trtbisect.errors import InputError

LARGEST_TEXT = 16 << 20
LARGEST_LOG = 1 << 30

_CHUNK = 4 << 20
_SAMPLE = 4096
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    name = "standard input" if str(path) == "-" else str(path)
    too_large = InputError(f"{name} is larger than the limit of {limit >> 20} MiB. {remedy}")
    try:
        with _open(path) as file:
            if str(path) != "-" and os.fstat(file.fileno()).st_size > limit:
                raise too_large
            data = file.read(_CHUNK)
            encoding = _encoding(data[:_SAMPLE])
            if _is_binary(data[:_SAMPLE].decode(encoding, "replace")):
                raise InputError(f"{name} is not a text file. If it is compressed, unpack it first.")
            decoder = _ForgivingUtf8() if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("replace")
            newlines = io.IncrementalNewlineDecoder(None, translate=True)
            size = 0
            while data:
                size += len(data)
                if size > limit:
                    raise too_large
                # Appending to a file leaves more byte order marks, and NULs where PowerShell did it.
                yield newlines.decode(decoder.decode(data).replace("\ufeff", "").replace("\0", ""))
                data = file.read(_CHUNK)
            yield newlines.decode(decoder.decode(b"", True), True)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def _open(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if str(path) == "-" else open(path, "rb")


def _encoding(sample: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in that most characters are ASCII and so half zero.
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _is_binary(sample: str) -> bool:
    return len(_CONTROL.findall(sample)) > _MOST_CONTROL_SHARE * len(sample)


class _ForgivingUtf8(codecs.BufferedIncrementalDecoder):
    """Takes text that has no valid UTF-8 beyond ASCII for Windows-1252; elsewhere it replaces stray bytes."""

    def _buffer_decode(self, data: bytes, errors: str, final: bool) -> tuple[str, int]:  # type: ignore[override]
        try:
            return codecs.utf_8_decode(data, "strict", final)
        except UnicodeDecodeError:
            valid, used = codecs.utf_8_decode(data, "ignore", final)
        if valid.isascii():
            return data[:used].decode("cp1252", "replace"), used
        return codecs.utf_8_decode(data, "replace", final)


def visible(text: str) -> str:
    """Spells out the characters that would hide or reorder text, such as NUL and a right-to-left override."""
    return _BEYOND_PLAIN.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)
