import json
import subprocess
from contextlib import closing
from pathlib import Path

from trtbisect.builders.base import Toolchain
from trtbisect.builders.python import PythonBuilder
from trtbisect.graph.loader import load_graph
from trtbisect.graph.weights import WeightStore
from trtbisect.report.layer_script import LayerScript
from trtbisect.trials.prepare import prepare

PROGRAM = Path(__file__).with_name("every_layer.py")


def test_each_type_of_layer_comes_back_as_it_was(taken, bare, here):
    models = taken(bare, PROGRAM, "made.json")
    for model in models:
        toolchain = Toolchain("TensorRT-RTX", "1.7", (bare,), strongly_typed=True)
        LayerScript(model.file, model.file.with_suffix(".py"), model.settings, toolchain).write_builder("engine")
    scripts = [model.file.with_suffix(".py") for model in models]
    subprocess.run([bare, PROGRAM, "replayed.json", *scripts], check=True, capture_output=True)
    made, replayed = (json.loads((here / name).read_text()) for name in ("made.json", "replayed.json"))
    for original, copy in zip(made["networks"], replayed["networks"], strict=True):
        assert copy == original
    assert [model.omissions for model in models if model.omissions] == []
    # These bindings cannot add a plugin's layer.
    seen = {name for network in made["networks"] for name in network["types"]}
    assert set(made["types"]) - seen == {"PLUGIN", "PLUGIN_V2", "PLUGIN_V3"}
    built = {name for network in made["networks"] if network["builds"] for name in network["types"]}
    assert seen - built <= {"MOE", "NMS", "NON_ZERO"}


def test_the_shapes_of_single_layers_agree_with_those_in_the_network(taken, bare, here):
    (work := here / "work").mkdir()
    with closing(PythonBuilder(Path(bare))) as builder:
        for model in taken(bare, PROGRAM, "made.json"):
            loaded, _ = load_graph(model.file, WeightStore(work), model.settings.shapes)
            graph = prepare(loaded, model.settings, builder)[0].graph
            assert graph.faulty_nodes == {}
            for name, tensor in builder.parsed_tensors(model.file, model.settings).items():
                if name in graph.producer and min(tensor.dims, default=0) >= 0:
                    assert (graph.facts[name].elem_type, graph.facts[name].dims) == (tensor.elem_type, tensor.dims), (
                        name
                    )
