"""The failures of models/cases.py that need classic TensorRT 8.5."""

import onnx
import pytest

import trtbisect
from models.cases import CASES
from models.haystack import haystack


@pytest.fixture
def reduce(tmp_path, gpu_python, on_8_5):
    def start(name, **options):
        onnx.save(haystack([name], blocks=10, seed=7), tmp_path / "model.onnx")
        result = trtbisect.reduce(
            tmp_path / "model.onnx", CASES[name].flags, output=tmp_path / "out", python=gpu_python, **options
        )
        assert result.status == "reduced" and result.report["repro"]["nodes"] <= CASES[name].nodes
        return result.report

    return start


def test_a_silent_crash(reduce):
    report = reduce("or_with_constant", workarounds=False)
    assert report["failure"]["cause"].startswith("SIGSEGV at libnvinfer")
    assert [node["op"] for node in report["repro"]["node_list"]] == ["Or", "Cast"]


def test_a_foreign_node_gets_its_workspace(reduce):
    report = reduce("masked_attention")
    threshold, workaround = report["thresholds"][0], report["workarounds"][0]
    assert (threshold["on"], threshold["builds_at"] - threshold["fails_at"]) == ("model", 1)
    assert f"--memPoolSize=workspace:{threshold['builds_at']}" in workaround["flags"] and workaround["verified"]
