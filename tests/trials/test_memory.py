"""Nothing that we start may fill the machine. The tests only pretend that little is free."""

import json
from contextlib import closing

import numpy as np
import onnx
import pytest

import trtbisect
from models.parts import model, node, value, weights
from tests.fake import FakeBuilder
from tests.hard_models import parsed
from tests.rewrites.rewriting import everywhere
from trtbisect.builders.process import Child
from trtbisect.jobs import api
from trtbisect.rewrites.constants import fold_constants
from trtbisect.rewrites.dilated_kernels import spread_dilated_kernels
from trtbisect.support.system import memory
from trtbisect.trials.runtime import Runtime

pytestmark = pytest.mark.own_processes
ROOM = 200_000_000


@pytest.fixture
def small_machine(monkeypatch):
    """All that the children hold comes out of ROOM."""
    held, measure = {}, Child.held_bytes

    def held_bytes(child):
        held[child] = measure(child)
        return held[child]

    monkeypatch.setattr(Child, "held_bytes", held_bytes)
    monkeypatch.setattr(memory, "free_bytes", lambda: max(0, ROOM - sum(n for c, n in held.items() if measure(c))))


@pytest.fixture
def runtime(small_machine):
    with closing(Runtime()) as started:
        yield started


def spread(elements):
    steps = "a = Expand(x, size) b = Sin(a) c = Add(a, b) y = ReduceMax<keepdims=0>(c)"
    return parsed(f"g (float[1] x) => (float y) {{ {steps} }}", size=np.array([elements]))


@pytest.mark.parametrize("elements", [30_000_000, 1 << 50])
def test_a_model_that_needs_too_much_is_stopped_and_the_next_one_runs(runtime, indexed, elements):
    run = runtime.run(indexed(spread(elements)))
    assert not run.finished and run.loaded and run.lacked_memory
    assert run.reason == "onnxruntime needs too much memory for this model, and only 200 MB is free"
    assert runtime.run(indexed(spread(10)), {"x": np.zeros(1, np.float32)}).outputs == {"y": 0}


def test_the_memory_is_not_filled_twice_for_one_model(runtime, indexed, monkeypatch):
    graph = indexed(spread(30_000_000))
    first = runtime.run(graph)
    monkeypatch.delattr(Runtime, "start")
    assert runtime.run(graph, {"x": np.ones(1, np.float32)}) == first


def test_results_that_the_driver_has_no_room_for_stay_on_disk(runtime, indexed):
    graph = indexed(parsed("g (float[1] x) => (float[n] y) { y = Expand(x, size) }", size=np.array([7_000_000])))
    assert runtime.run(graph).reason.startswith("working with the results needs about 224 MB of memory, and ")
    assert runtime.run(graph, outputs=False).error is None


def test_inputs_that_do_not_fit_are_not_drawn(runtime, indexed):
    run = runtime.run(indexed(parsed("g (float[100000, 100000] x) => (float[n, m] y) { y = Neg(x) }")))
    assert (run.finished, run.reason) == (False, "drawing the inputs needs about 320 GB of memory, and 200 MB is free")


def dilated(size=64, channels=2, step=2):
    nodes = [node("ConvTranspose", "x w", "y", dilations=[step, step])]
    x, y = value("x", "FLOAT", [1, channels, size, size]), value("y", "FLOAT", [1, channels, "h", "w"])
    return model(nodes, [x], [y], [weights("w", [channels, channels, 3, 3])], 18)


def test_a_rewrite_declines_a_constant_that_does_not_fit(runtime, indexed):
    result = everywhere(spread_dilated_kernels, indexed(dilated(channels=64, step=24)), runtime)
    assert result.graph is None
    assert result.reasons == ["a constant of 9,834,496 elements needs about 314.7 MB of memory, and 200 MB is free."]


def test_folding_says_that_it_lacked_memory(runtime, indexed):
    text = "g (float[1] x) => (float[n] y) { a = ConstantOfShape(size) y = Add(a, x) }"
    result = everywhere(fold_constants, indexed(parsed(text, size=np.array([7_000_000]))), runtime)
    assert result.graph is None and result.reasons[0].startswith("a cannot be computed ahead of time: ")


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (dilated(size=4096), "drawing the inputs needs about 1.1 GB of memory"),
        # Only the rewritten model is too large, which is no sign that it is wrong.
        (dilated(size=128, step=20), "onnxruntime needs too much memory"),
    ],
)
def test_fix_goes_on_without_the_comparison_and_says_so(small_machine, tmp_path, monkeypatch, proto, reason):
    def fails(built, _):
        return any(max(it.ints) > 1 for one in built.graph.node for it in one.attribute if it.name == "dilations")

    onnx.save(proto, tmp_path / "model.onnx")
    monkeypatch.setattr(api, "_builder_for", lambda _: FakeBuilder(fails))
    trtbisect.fix(tmp_path / "model.onnx", output=tmp_path / "out")
    fix = json.loads((tmp_path / "out/report.json").read_bytes())["fix"]
    assert (tmp_path / "out/fixed.onnx").exists() and fix["checked"]["passed"] is None
    assert [(row["right"], row["remark"], row["chosen"]) for row in fix["candidates"]] == [(None, "not compared", True)]
    assert f"Not compared: {reason}" in fix["checked"]["summary"]


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        ("0::/", "", ("memory.max", "memory.current", "")),
        ("4:memory:/docker/abc", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_what_a_container_has_left_counts(tmp_path, monkeypatch, line, folder, files):
    (group := tmp_path / folder).mkdir(exist_ok=True)
    limit, use, prefix = files
    (group / limit).write_text("9000\n")
    (group / use).write_text("5000\n")
    (group / "memory.stat").write_text(f"anon 4700\n{prefix}active_file 100\n{prefix}inactive_file 200\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_bytes() == 4300
    (group / limit).write_text("max\n")
    assert memory.free_bytes() > 1 << 20
