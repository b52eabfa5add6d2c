"""What only classic TensorRT has, against recording doubles. scripts/check_bindings.py checks the names used."""

from enum import IntEnum
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.builders.support import settings
from trtbisect.builders.abilities import Abilities, honour
from trtbisect.builders.base import Gpu, Toolchain
from trtbisect.builders.python import worker_settings
from trtbisect.builders.worker import configure
from trtbisect.builders.worker.network import add_profiles, set_int8_ranges, set_io_formats, set_layer_precisions
from trtbisect.builders.worker.timings import CachingSession

ENUMS = {
    "BuilderFlag": "FP16 INT8 TF32 GPU_FALLBACK DIRECT_IO OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS",
    "TacticSource": "CUBLAS CUBLAS_LT CUDNN",
    "DataType": "FLOAT HALF INT8 INT32",
    "TensorFormat": "LINEAR CHW2 HWC8",
    "LayerType": "CONVOLUTION POOLING CONCATENATION QUANTIZE DEQUANTIZE",
}
trt = SimpleNamespace(
    __name__="tensorrt",
    __version__="8.5.3.1",
    IInt8EntropyCalibrator2=object,
    **{name: IntEnum(name, names, start=0) for name, names in ENUMS.items()},
)


def data(flags):
    return worker_settings(settings(flags))


def chain(*layer_types, dtype="FLOAT"):
    """A network of layers in a row, its layers and its tensors."""
    tensors = [Mock(dtype=trt.DataType[dtype], is_shape_tensor=False) for _ in range(len(layer_types) + 1)]
    layers = [Mock(type=trt.LayerType[kind], num_inputs=1, num_outputs=1, precision=None) for kind in layer_types]
    for index, tensor in enumerate(tensors):
        tensor.name = f"t{index}"
    for index, layer in enumerate(layers):
        layer.name = f"layer{index}"
        layer.get_input.return_value, layer.get_output.return_value = tensors[index : index + 2]
    network = Mock(num_layers=len(layers), get_layer=layers.__getitem__, num_inputs=1, num_outputs=1)
    network.get_input.return_value, network.get_output.return_value = tensors[0], tensors[-1]
    return network, layers, tensors


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--best", {"FP16", "INT8"}),
        ("--useDLACore=0", {"FP16", "DIRECT_IO", "PREFER_PRECISION_CONSTRAINTS"}),
        ("--useDLACore=0 --int8 --allowGPUFallback", {"INT8", "GPU_FALLBACK", "PREFER_PRECISION_CONSTRAINTS"}),
        ("--precisionConstraints=obey --sparsity=disable", {"OBEY_PRECISION_CONSTRAINTS"}),
    ],
)
def test_builder_flags(flags, expected):
    assert set(configure.builder_flags(trt, data(flags))) == expected


@pytest.mark.parametrize(("flags", "size"), [("", 16 << 20), ("--workspace=1G", 1 << 30)])
def test_the_workspace_on_8_2(flags, size):
    config = SimpleNamespace()
    configure.configure_builder(trt, config, data(flags))
    assert config.max_workspace_size == size


def test_a_tactic_source_changes_only_its_own_bit():
    config = Mock(**{"get_tactic_sources.return_value": 0b111})
    configure.configure_builder(trt, config, data("--tacticSources=-CUBLAS_LT"))
    config.set_tactic_sources.assert_called_once_with(0b101)


@pytest.mark.parametrize(("last", "limits"), [("POOLING", [2, 4, 2]), ("CONVOLUTION", [2, 4, 4]), ("QUANTIZE", [])])
def test_int8_placeholder_ranges_unless_there_is_qdq(last, limits):
    network, _, tensors = chain("CONVOLUTION", last)
    set_int8_ranges(trt, network, Mock(), data("--int8"))
    calls = [call.args for tensor in tensors for call in tensor.set_dynamic_range.call_args_list]
    assert calls == [(-limit, limit) for limit in limits]


def test_a_calibration_cache_replaces_the_placeholders(tmp_path):
    cache = tmp_path / "cache"
    cache.write_text("TRT-8503-EntropyCalibration2\nt0: 3f000000\n")
    (network, _, tensors), config = chain("CONVOLUTION", dtype="INT8"), Mock()
    calibrator = set_int8_ranges(trt, network, config, data(f"--int8 --calib={cache}"))
    assert config.int8_calibrator is calibrator
    assert (calibrator.read_calibration_cache(), calibrator.get_batch(["t0"])) == (cache.read_bytes(), None)
    tensors[0].set_dynamic_range.assert_called_once_with(-63.5, 63.5)
    tensors[1].set_dynamic_range.assert_not_called()


def test_io_types_and_formats():
    network, _, (first, last) = chain("CONVOLUTION", dtype="INT8")
    set_io_formats(trt, network, data("--outputIOFormats=fp16:chw+hwc8"))
    assert (first.dtype.name, first.allowed_formats) == ("FLOAT", 0b001)
    assert (last.dtype.name, last.allowed_formats) == ("HALF", 0b101)


@pytest.mark.parametrize(("dtype", "wildcard"), [("FLOAT", trt.DataType.HALF), ("INT32", None)])
def test_a_layers_own_precision_beats_the_wildcard_which_spares_integers(dtype, wildcard):
    network, layers, _ = chain("CONVOLUTION", "POOLING", dtype=dtype)
    flags = "--precisionConstraints=obey --layerPrecisions=*:fp16,layer1:fp32"
    set_layer_precisions(trt, network, data(flags))
    assert [layer.precision for layer in layers] == [wildcard, trt.DataType.FLOAT]


@pytest.mark.parametrize(("capability", "flags"), [(75, "--fp16 --int8"), (86, "--fp16 --bf16 --int8")])
def test_best_is_spelled_out_for_the_gpu(capability, flags):
    toolchain = Toolchain("TensorRT", "10.3.0", (), gpus=(Gpu("GPU", capability, 8192),))
    assert honour(settings("--best"), toolchain, Abilities(frozenset(), (), 0))[0] == settings(flags)


@pytest.mark.parametrize(("size", "profiles"), [(-1, 1), (4, 0)])
def test_an_output_whose_size_depends_on_the_data_gets_an_empty_profile(size, profiles):
    (network, _, (first, last)), config = chain("POOLING"), Mock(**{"add_optimization_profile.return_value": 0})
    first.shape, last.shape = (4,), (1, size)
    add_profiles(builder := Mock(), network, config, {})
    assert config.add_optimization_profile.call_count == profiles
    builder.create_optimization_profile().set_shape.assert_not_called()


def test_an_int8_input_stays_int8_after_10_0(monkeypatch):
    monkeypatch.setattr(trt, "__version__", "10.3.0")
    network, _, (first, _) = chain("CONVOLUTION", dtype="INT8")
    set_io_formats(trt, network, {})
    assert first.dtype.name == "INT8"


def test_a_timing_cache_passes_from_worker_to_worker_and_only_on_request(tmp_path):
    def attached(path, timings):
        session, config = (
            CachingSession(Mock()),
            Mock(**{"create_timing_cache.return_value.serialize.return_value": timings}),
        )
        session.timing_cache = path and str(path)
        session.serialize(Mock(), config)
        return config.set_timing_cache.called and config.create_timing_cache.call_args.args[0]

    cache = tmp_path / "cache"
    assert [attached(cache, b"one"), attached(None, b"none"), attached(cache, b"two")] == [b"", False, b"one"]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"two"]
