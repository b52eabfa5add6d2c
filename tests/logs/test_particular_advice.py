"""Logs whose kind alone would give the wrong advice."""

import pytest

from trtbisect.jobs.explain import explain_log

ERROR = "[E] [TRT] "


@pytest.mark.parametrize(
    ("log", "at_fault", "advised", "not_advised"),
    [
        (
            ERROR + "2: [h.h::smVerHex2Dig::1] Error Code 2: Internal Error (Assertion major >= 0 failed. )",
            "machine",
            "GPU",
            "NVIDIA",
        ),
        (
            "[E]   NaN Detected | in this output\n[E]   FAILED | Errors detected in output: z",
            "unknown",
            "fix MODEL.onnx --fp16",
            "NVIDIA",
        ),
        (
            ERROR + "Error Code 4: Internal Error (r: inputs to IRecurrenceLayer have different dimensions.)",
            "unsupported",
            "buffer",
            "--minShapes",
        ),
        (
            ERROR + "Parameter check failed, condition: volume(w) < MAX_KERNEL_DIMS_PRODUCT",
            "unsupported",
            "ReduceMean",
            "workspace",
        ),
        (
            ERROR + "Error[4]: /Conv: at least 4 dimensions are required for input.",
            "unknown",
            "wrong rank",
            "--minShapes",
        ),
        (
            ERROR + "ModelImporter.cpp:1: In node 3 (parseGraph): INVALID_NODE: a: dimension mismatch",
            "unknown",
            "no flag helps",
            "--minShapes",
        ),
        (ERROR + "onnx2trt_utils.cpp:9: Failed to open file: weights.bin", "unknown", "parse_from_file", "--verbose"),
        (
            "terminate called after throwing an instance\n  what():  Attribute not found: split\nAborted",
            "unsupported",
            "opset",
            "NVIDIA",
        ),
        (
            "[ONNXRuntimeError] : 1 : FAIL : Unsupported model IR version: 13",
            "machine",
            "Upgrade onnxruntime",
            "doctor",
        ),
        ("[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Invalid input name: z", "unknown", "", "capture both"),
        ("ModuleNotFoundError: No module named 'tensorrt_libs'", "machine", "pip install tensorrt.", "LD_LIBRARY_PATH"),
        (
            "[E:onnxruntime:, tensorrt_execution_provider.h:1 log] could not find plugin Det",
            "unsupported",
            "another provider",
            "--plugins",
        ),
        ("ModuleNotFoundError: No module named 'my_helpers'", "unknown", "PYTHONPATH", "pip install"),
        ("ModuleNotFoundError: No module named 'onnx_helper'", "unknown", "PYTHONPATH", "pip install"),
        ("Export: failure after 0.1s: [WinError 127]", "machine", "doctor", "does not know"),
        ("[W] [TRT] Detected layernorm nodes in FP16: /a", None, "fix MODEL.onnx --fp16", "capture both"),
    ],
)
def test_the_advice_fits_the_log(log, at_fault, advised, not_advised, tmp_path):
    (tmp_path / "build.log").write_text(log + "\n")
    explanation = explain_log(tmp_path / "build.log")
    assert explanation.at_fault == at_fault
    assert advised in explanation.next_step and not_advised not in explanation.next_step
