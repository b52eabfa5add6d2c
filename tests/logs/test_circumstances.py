"""Advice is true of the run that it is given for."""

from dataclasses import replace
from pathlib import Path

import pytest

import models
from tests.hard_models import normal, parsed
from tests.jobs.test_explain import answer
from tests.logs.samples import FOLLOW_ONS, STAMP, closing, error, myelin_check, parser_error
from trtbisect.builders.base import Toolchain
from trtbisect.diagnosis.attribution import attribute
from trtbisect.flags import Settings
from trtbisect.logs.reader import read_failure
from trtbisect.report.findings import Diagnosis, Workaround
from trtbisect.trials.candidate import Candidate

ILLEGAL_ACCESS = error("an illegal memory access was encountered", 1, "Cuda Runtime", "IExecutionContext::enqueueV3:")
CONV = "g (float[1,3,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }"


def advice(log, flags):
    return answer(f"&&&& RUNNING TensorRT.trtexec [TensorRT v100300] # trtexec --onnx=a.onnx {flags}\n{log}")[
        "next_step"
    ]


@pytest.mark.parametrize(
    ("log", "flag"),
    [
        (FOLLOW_ONS, "--verbose"),
        (error("it is odd", place="IBuilder::buildSerializedNetwork:"), "--verbose"),
        (parser_error("Warp", "warp"), "--staticPlugins"),
        ("Could not load library libcudnn_ops.so.8.\n", "--tacticSources=-CUDNN"),
        (error("Default device is DLA but GPU fallback is not enabled"), "--allowGPUFallback"),
        (error("Calibration failure occurred with no scaling factors"), "--calib"),
    ],
)
def test_a_flag_is_advised_only_if_it_was_not_given(log, flag):
    assert (flag in advice(log, ""), flag in advice(log, flag)) == (True, False)


@pytest.mark.parametrize("log", [myelin_check("No."), closing("conv"), "Segmentation fault (core dumped)\n"])
def test_fp32_is_advised_only_for_a_build_below_it(log, indexed):
    logged = [advice(f"{STAMP} [I] Precision: {precision}\n{log}", "") for precision in ("FP32+FP16", "FP32")]
    case = Candidate.of(indexed(parsed(CONV, w=normal(4, 3, 3, 3))), Settings())
    failure, toolchain = read_failure(log, stage="build"), Toolchain("TensorRT", "10.3", ())
    ours = [attribute(failure, it, it, toolchain) for it in (case.with_settings(Settings(fp16=True)), case)]
    assert ["fp32" in text for text in (*logged, *(it.next_step for it in ours))] == [True, False, True, False]


@pytest.mark.parametrize("log", [myelin_check("No."), closing("conv"), "Segmentation fault\n", ILLEGAL_ACCESS])
def test_a_verified_workaround_takes_the_place_of_guesses(log, indexed):
    case = Candidate.of(indexed(parsed(CONV, w=normal(4, 3, 3, 3))), Settings(fp16=True))
    failure = replace(read_failure(log), stage="build")
    toolchain, cure = Toolchain("TensorRT", "10.3", ()), Workaround("Kept a node in fp32.", Settings(), None, True)
    found, tried = Diagnosis(workarounds=[cure]), Diagnosis(tried=[replace(cure, verified=False)])
    texts = [attribute(failure, case, case, toolchain, diagnosis).next_step for diagnosis in (found, tried)]
    assert [("the workaround" in text, "fp32" in text) for text in texts] == [(True, False), (False, True)]


def test_the_summary_sends_the_user_to_its_workaround(trtbisect):
    ran = trtbisect(Path(models.__file__).with_name("example.onnx"), "--fp16")
    assert ran.report["workarounds"] and "Build with the workaround. Report it" in ran.report["next_step"]


def test_a_fault_in_our_own_run_is_not_blamed_on_the_users_buffers(indexed):
    case = Candidate.of(indexed(parsed(CONV, w=normal(4, 3, 3, 3))), Settings())
    failure = replace(read_failure(ILLEGAL_ACCESS), stage="run")
    ours = attribute(failure, case, case, Toolchain("TensorRT", "10.3", ())).next_step
    assert "--run" in answer(ILLEGAL_ACCESS)["next_step"]
    assert not [text for text in (ours, advice(ILLEGAL_ACCESS, "")) if "--run" in text or "buffers" in text]


@pytest.mark.parametrize("flag", ["--refit", "--stripWeights"])
def test_a_flag_that_needs_a_gpu_is_named_and_not_dropped(flag, fix, trtbisect):
    proto = parsed(CONV, w=normal(4, 3, 3, 3))
    for ran in (fix(proto, flag, "--noTF32"), trtbisect(proto, flag, "--noTF32", output="main")):
        if ran.report["tensorrt"]["gpus"]:
            pytest.skip("there is a GPU")
        assert (ran.report["status"], f"With {flag}, " in ran.report["environment_fault"]) == ("environment", True)
        assert "needs a GPU" in ran.summary and not (ran.folder / "fixed.onnx").exists()
