"""`trtbisect -- COMMAND` on Windows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[1] / "programs"
LAYERS, OWN_BUILDER = PROGRAMS / "layers.py", PROGRAMS / "own_builder.py"
UNDER_WINE = "WINEPREFIX" in os.environ
"""Its cmd ignores chcp, and so needs an interpreter whose path is ASCII."""
IN_A_CHILD = """
import multiprocessing, os, runpy, sys

def build(*arguments):
    sys.argv = list(arguments)
    runpy.run_path(arguments[0])

if __name__ == "__main__":
    os.environ["CUDA_MODULE_LOADING"] = "LAZY"
    for kind in ("healthy", "dilated_deconv"):
        child = multiprocessing.Process(target=build, args=(sys.argv[1], kind, "3"))
        child.start()
        child.join()
"""


@pytest.fixture
def watch(trtbisect):
    def run(*command, options=("--no-workarounds",)):
        ran = trtbisect(*options, "-o", "out", "--", *command)
        assert ran.code == 0, ran.text
        return ran

    return run


@pytest.mark.short
def test_layers_through_a_batch_file(watch):
    Path("build.cmd").write_text('@"%~1" "%~2" dilated_deconv 3\n')
    report = watch("build.cmd", sys.executable, LAYERS).report
    assert [node["name"] for node in report["repro"]["node_list"]] == ["decoder.up"]
    assert "Dilated Deconv" in subprocess.run([sys.executable, "out/repro.py"], capture_output=True, text=True).stderr


def test_a_child_with_its_own_environment_after_a_healthy_build(watch):
    Path("export.py").write_text(IN_A_CHILD)
    report = watch(sys._base_executable if UNDER_WINE else sys.executable, "export.py", LAYERS).report
    assert (report["captured"]["chosen"], report["repro"]["nodes"], report["repro"]["confirmed"]) == (2, 1, True)
    assert report["captured"]["python"].endswith(".cmd")


def test_a_segfault(watch, kernel):
    report = watch(sys.executable, OWN_BUILDER, kernel("reshape_into_loop", "сеть.onnx")).report
    assert (report["captured"]["ending"], report["failure"]["kind"], report["repro"]["nodes"]) == (
        "crashed",
        "crash",
        2,
    )


def test_a_hang(watch, kernel, new_processes):
    ran = watch(sys.executable, OWN_BUILDER, kernel("gru_final_state"), options=["--timeout", "8", "--no-workarounds"])
    assert (ran.report["captured"]["ending"], ran.report["failure"]["kind"]) == ("timed out", "timeout")
    assert not new_processes()


def test_fix_names_the_file_to_parse(watch, kernel):
    ran = watch(sys.executable, OWN_BUILDER, kernel("dilated_deconv"), options=["fix"])
    (line,) = (line for line in ran.report["fix"]["stages"][0]["changes"] if line.startswith("parser."))
    named = eval(line.removeprefix("parser.parse_from_file"))
    assert subprocess.run([sys.executable, OWN_BUILDER, named]).returncode == 0
