"""What may build beside what, and when the user hears of it."""

import os
import threading
from contextlib import closing

import onnx
import pytest

from models.haystack import haystack
from tests.builders.support import script
from tests.fake import FakeBuilder, has, ops, reduce_with
from trtbisect.builders import capacity
from trtbisect.builders.choose import open_builder

FAULT = has("/blocks.1/Softmax_31")


class OneGpu(FakeBuilder):
    """Records the sizes of the models that were under way together."""

    def __init__(self, overlaps_small):
        super().__init__(FAULT, delay=lambda: 0.02)
        self._overlaps_small, self._running, self._watch = overlaps_small, [], threading.Lock()
        self.together = []

    def lanes(self, jobs, small=False):
        return jobs if small and self._overlaps_small else 1

    def build(self, request, cancel=None):
        size = len(onnx.load(request.model, load_external_data=False).graph.node)
        with self._watch:
            self._running.append(size)
            self.together += [sorted(self._running)] * (len(self._running) > 1)
        try:
            return super().build(request, cancel)
        finally:
            with self._watch:
                self._running.remove(size)


@pytest.mark.parametrize("overlaps_small", [False, True])
def test_on_one_gpu_no_guess_builds_beside_a_large_model(tmp_path, overlaps_small):
    builder = OneGpu(overlaps_small)
    assert reduce_with(builder, haystack([], 2), tmp_path, jobs=4).report["repro"]["nodes"] == 1
    assert max(map(max, builder.together)) <= (8 if overlaps_small else 1)


def test_the_bundle_is_announced_before_the_diagnosis_and_a_workaround_once_verified(tmp_path):
    heard = []

    def fails(model, request):
        return request.settings.refit and "Softmax" in ops(model)

    def listen(progress):
        if progress.news:
            heard.append((progress.news.split()[0], (tmp_path / "out/bundle.zip").exists(), len(builder.built)))

    builder = FakeBuilder(fails)
    reduce_with(builder, haystack([], 1), tmp_path, ["--refit"], progress=listen, workarounds=True)
    (first, has_bundle, builds_before), (second, _, builds_later), *_ = heard
    assert (first, has_bundle, second) == ("Confirmed", True, "Verified")
    assert not any(request.settings.fp16 for _, request in builder.built[:builds_before])
    assert any(request.settings.fp16 for _, request in builder.built[:builds_later])


def test_a_long_first_build_is_said_to_be_awaited(tmp_path):
    told = threading.Event()

    class Slow(FakeBuilder):
        def build(self, request, cancel=None):
            if request.model.name == "model.onnx":
                assert told.wait(60)
            return super().build(request, cancel)

    def listen(progress):
        if "Waiting for the full build" in (progress.news or ""):
            told.set()

    assert (
        reduce_with(
            Slow(lambda model, _: "Softmax" in ops(model)), haystack([], 2), tmp_path, jobs=2, progress=listen
        ).status
        == "reduced"
    )


@pytest.mark.parametrize(("listed", "jobs", "lanes"), [("81559\\n24564", 2, (1, 4)), ("[N/A]", 1, (4, 4))])
def test_trtexec_overlaps_as_many_small_builds_as_the_gpu_holds(tmp_path, monkeypatch, listed, jobs, lanes):
    script(tmp_path / "nvidia-smi", f"printf '{listed}\\n'")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(capacity, "usable_cores", lambda: 16)
    monkeypatch.setattr(capacity, "available_mib", lambda: 1 << 17)
    with closing(open_builder(trtexec=script(tmp_path / "trtexec", "echo '[TensorRT v8503] --onnx'"))) as builder:
        assert (builder.default_jobs(), (builder.lanes(4), builder.lanes(4, small=True))) == (jobs, lanes)
