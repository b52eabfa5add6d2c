"""The search for the nodes in fp32: whole stretches, few runs, and room on sets that did not steer it."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.hard_models import parsed
from trtbisect.accuracy.judge import Judge
from trtbisect.accuracy.precision import search
from trtbisect.accuracy.precision.nodes import FloatNodes, kept_in_fp32
from trtbisect.accuracy.precision.plan import Fp32Plan, coarser
from trtbisect.accuracy.precision.stretches import stretches
from trtbisect.flags import Settings
from trtbisect.graph.loader import load_graph
from trtbisect.graph.precision import lower
from trtbisect.graph.weights import WeightStore
from trtbisect.trials.candidate import Built, Candidate
from trtbisect.trials.runtime import Runtime

LAYERS = 32
INPUTS = {"h0": np.random.default_rng(0).standard_normal((16, 8), np.float32)}


class CountingRuntime(Runtime):
    runs_made = 0

    def run(self, *arguments, **options):
        self.runs_made += 1
        return super().run(*arguments, **options)


@pytest.fixture
def runtime():
    with closing(CountingRuntime()) as runtime:
        yield runtime


def case_of(lines, folder, **weights):
    text = f"g (float[16,8] h0) => (float[16,8] h{len(lines)}) {{ {' '.join(lines)} }}"
    onnx.save(parsed(text, 17, **weights), folder / "model.onnx")
    graph, _ = load_graph(folder / "model.onnx", WeightStore(folder), ())
    return Candidate.of(graph, Settings(fp16=True, no_tf32=True))


def magnifying(layer, folder):
    """The sine in this layer magnifies every error that comes before it."""
    turn = np.linalg.qr(np.random.default_rng(1).standard_normal((8, 8)))[0].astype("f")
    lines = [
        f"p{at} = MatMul(h{at}, turn) s{at} = Mul(p{at}, {'gain' if at == layer else 'one'}) "
        f"h{at + 1} = {'Sin' if at == layer else 'Neg'}(s{at})"
        for at in range(LAYERS)
    ]
    return case_of(lines, folder, turn=turn, gain=np.float32(300), one=np.float32(1))


def deliver(case):
    graph = lower(case.graph, TensorProto.FLOAT16, case.fp32_nodes)
    return [Built(Candidate.of(graph, Settings(no_tf32=True)), TensorProto.FLOAT16)]


@pytest.mark.parametrize(("layer", "wide_layers"), [(5, range(6, 11)), (13, range(14, 19)), (29, [LAYERS])])
def test_few_tries_find_one_stretch_or_give_up(layer, wide_layers, runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SECONDS", 0)  # As for a large model.
    case = magnifying(layer, tmp_path)
    judge = Judge(runtime, case, [INPUTS])
    keys = search.choose_fp32_nodes(case, judge, deliver).keys
    found = judge.compare(deliver(kept_in_fp32(case, keys)))
    assert (found.passed, found.has_room, judge.held_out(found)) == (True, True, 4)
    assert keys == set(case.graph.keys[: len(keys)]) and len(keys) // 3 in wide_layers
    assert runtime.runs_made < 25


def test_a_second_wrong_candidate_does_not_run_the_original_again(runtime, tmp_path):
    case = magnifying(5, tmp_path)
    judge = Judge(runtime, case, [INPUTS])
    assert judge.compare(deliver(case), judge.own).mismatch
    before = runtime.runs_made
    assert judge.compare(deliver(kept_in_fp32(case, ["p9"])), judge.own).mismatch
    assert runtime.runs_made == before + 1


def test_no_stretch_begins_where_a_large_tensor_crosses(tmp_path):
    lines = [f"a{at} = MatMul(h{at}, up) b{at} = Relu(a{at}) h{at + 1} = MatMul(b{at}, down)" for at in range(21)]
    nodes = FloatNodes(case_of(lines, tmp_path, up=np.ones((8, 64), "f"), down=np.ones((64, 8), "f")))
    found = stretches(nodes)
    assert [key for stretch in found for key in stretch] == nodes.narrow
    assert len(found) > 8 and {stretch[0][0] for stretch in found} == {"a"}


def test_a_coarse_mix_leaves_out_the_nodes_that_touch_none_in_fp32(tmp_path):
    lines = [
        "a = Mul(h0, h0) gap = Sqrt(a)",
        "apart = Log(place) bucket = Cast<to=7>(apart) row = Neg(bucket) bias = Gather(table, row)",
        "b = Mul(gap, gap) p = MatMul(b, table) h3 = Add(p, bias)",
    ]
    case = case_of(lines, tmp_path, place=np.ones(1, "f"), table=np.ones((8, 8), "f"))
    choice = search.Fp32Choice(frozenset("ab"), FloatNodes(case), {}, None, None)
    (coarse,) = coarser(Fp32Plan(case, kept_in_fp32(case, choice.keys), choice, {}))
    assert coarse.after.fp32_nodes == {"a", "gap", "b"}
