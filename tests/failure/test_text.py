import gzip
import io
import sys
from pathlib import Path

import pytest

from models.kernels import dilated_deconv
from trtbisect import text
from trtbisect.errors import InputError
from trtbisect.text import read_text, stream_log

CLEAN = 'name = "café"\nflags = ["--fp16"]\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_way_of_saving_reads_alike(tmp_path, encoding, newline):
    path = tmp_path / "file"
    path.write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    assert read_text(path) == "".join(stream_log(path)) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_or_line_end_may_straddle_two_chunks(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "_CHUNK", 7)
    path = tmp_path / "file"
    path.write_bytes(("层é\r\n" * 50 + "x\r\n" * 9).encode(encoding))
    assert read_text(path) == "层é\n" * 50 + "x\n" * 9


def test_a_stray_byte_spoils_only_itself(tmp_path):
    path = tmp_path / "file"
    path.write_bytes("层 ".encode() + b"\xff end")
    assert read_text(path) == "层 \ufffd end"


@pytest.mark.parametrize(
    "content", [dilated_deconv().SerializeToString(), gzip.compress(CLEAN.encode(), mtime=0), bytes(99)]
)
def test_a_binary_file_is_refused(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(content)
    with pytest.raises(InputError, match="not a text file"):
        read_text(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)


def test_an_oversized_log_is_refused_before_it_is_read(tmp_path):
    path = tmp_path / "sparse.log"
    with path.open("wb") as file:
        file.truncate(text.LARGEST_LOG + 1)
    with pytest.raises(InputError, match="limit of 1024 MiB"):
        next(stream_log(path))


def test_standard_input_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(text, "LARGEST_LOG", 10)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"more than ten bytes")))
    with pytest.raises(InputError, match="standard input is larger"):
        list(stream_log(Path("-")))
