"""Faults injected into real workers, and the pool's answer to each."""

import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.builders.plugin import compile_library
from tests.builders.support import eventually, is_alive, launcher, script
from trtbisect.builders import python
from trtbisect.builders.base import Ending, Request
from trtbisect.flags import Settings
from trtbisect.support.errors import EnvironmentFault

pytestmark = pytest.mark.own_processes


class Rig:
    def __init__(self, folder, opened, saved):
        self.record, self._saved = folder / "record", saved
        self.record.touch()
        # Like many wrappers, this one stays alive as the worker's parent.
        self.python = launcher(folder / "python", "faults.py", how="")
        self.builder = opened(python=self.python)

    def build(self, fault="healthy", cancel=None, device=None, **options):
        return self.builder.build(Request(self._saved(fault), Settings(device=device), **options), cancel)

    def pids(self, event):
        return [int(line.split()[1]) for line in self.record.read_text().splitlines() if line.startswith(event)]


@pytest.fixture
def rig(tmp_path, monkeypatch, opened, saved):
    def start(gpus=""):
        monkeypatch.setenv("STARTS", str(tmp_path / "record"))
        monkeypatch.setenv("GPUS", gpus)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return Rig(tmp_path, opened, saved)

    return start


def pid(outcome):
    return int(re.search(r"pid (\d+)", outcome.log)[1])


def test_a_wrapper_may_echo_its_arguments(tmp_path, opened, saved):
    python = script(tmp_path / "python", f'set -x\nexec {shlex.quote(sys.executable)} "$@"')
    assert opened(python=python).build(Request(saved("healthy"), Settings())).passed


def test_one_warm_worker_serves_until_a_fresh_one_is_asked_for(rig):
    rig = rig()
    rig.builder.warm(1)
    outcomes = [rig.build(fault) for fault in ("healthy", "dilated_deconv", "noise", "mismatch")]
    assert [outcome.passed for outcome in outcomes] == [True, False, True, True]
    assert rig.pids("start") == [pid(outcomes[-1])]
    assert "TensorRT was linked against cuDNN 8.6.0 but loaded cuDNN 8.2.1" in rig.builder.toolchain().warnings
    assert pid(rig.build(fresh=True)) != pid(outcomes[-1])


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("abort", {"signal": "SIGABRT", "stage": "parse"}),
        ("kill", {"signal": "SIGKILL", "crash_site": None}),
        ("thread", {"signal": "SIGSEGV"}),
        ("deadlock", {"signal": "SIGALRM", "ending": Ending.FAILED}),
        ("exit", {"exit_code": 0, "ending": Ending.FAILED}),
        ("garbage", {"ending": Ending.NO_ANSWER}),
        ("poison", {"stage": "build", "signal": None}),
    ],
)
def test_a_fault_is_an_outcome_and_the_next_build_has_a_new_worker(rig, fault, expected):
    rig = rig()
    outcome, following = rig.build(fault, timeout=30), rig.build()
    assert not outcome.passed
    assert {name: getattr(outcome, name) for name in expected} == expected
    assert ("printed before the end" in outcome.log) == (fault == "abort")
    assert following.passed
    eventually(lambda: not is_alive(pid(outcome)))


def test_a_stack_overflow_is_located(rig, tmp_path, monkeypatch):
    source = 'extern "C" int descend(int depth) { return descend(depth + 1) + 1; }'
    monkeypatch.setenv("OVERFLOW_LIBRARY", str(compile_library(source, tmp_path / "libdeep.so")))
    outcome = rig().build("overflow")
    assert (outcome.signal, outcome.crash_site.partition("+")[0]) == ("SIGSEGV", "libdeep.so")


def test_a_flood_is_bounded_and_keeps_its_error(rig):
    outcome = rig().build("flood")
    assert outcome.passed
    assert len(outcome.log) < 26 << 20
    assert "\n[TRT] [E] the needle\n" in outcome.log


def test_the_noise_of_having_no_gpu_retires_nobody(opened, rtx, saved):
    old = opened(python=rtx("1.4"))
    log = old.build(Request(saved("dilated_deconv"), Settings())).log
    assert not python._has_cuda_error(log, on_gpu=False)
    assert python._has_cuda_error(log, on_gpu=True) == ("catchCudaError" in log)


def test_a_worker_that_has_grown_is_retired(rig, monkeypatch):
    rig = rig()
    monkeypatch.setattr(python, "_GROWTH_MIB", 60)
    assert pid(rig.build(goal="parse")) == pid(rig.build("leak", goal="parse")) != pid(rig.build())


def test_a_cancelled_build_may_end_by_itself_but_not_hang(rig, monkeypatch):
    rig = rig()

    def cancelled(fault, event):
        cancel = threading.Event()
        with ThreadPoolExecutor() as threads:
            outcome = threads.submit(rig.build, fault, cancel)
            eventually(lambda: rig.pids(event))
            cancel.set()
        return outcome.result()

    assert cancelled("hang", "grandchild").ending is Ending.CANCELLED
    eventually(lambda: not is_alive(rig.pids("grandchild")[0]))
    rig.build()
    monkeypatch.setattr(rig.builder._pool, "start_seconds", 30)
    assert cancelled("slow", "slow").passed


def test_builds_never_wait_for_each_other_and_closing_ends_them(rig):
    rig = rig()
    with ThreadPoolExecutor() as threads:
        model = rig._saved("hang")
        outcomes = [threads.submit(rig.builder.build, Request(model, Settings())) for _ in range(3)]
        eventually(lambda: len(rig.pids("grandchild")) == 3)
        rig.builder.close()
    assert all(outcome.result().ending is Ending.CANCELLED for outcome in outcomes)
    assert len(rig.pids("start")) == 3
    assert rig.build().ending is Ending.CANCELLED
    eventually(lambda: not any(map(is_alive, rig.pids("start") + rig.pids("grandchild"))))


def test_nothing_outlives_a_driver_killed_in_mid_hang(rig, saved):
    rig = rig()
    rig.builder.close()
    program = """
import sys
from trtbisect.builders.base import Request, Settings
from trtbisect.builders.choose import open_builder
builder = open_builder(python=sys.argv[1])
builder.warm(2)
builder.build(Request(sys.argv[2], Settings()))
"""
    with subprocess.Popen([sys.executable, "-c", program, rig.python, saved("hang")]) as driver:
        try:
            eventually(lambda: rig.pids("grandchild"))
        finally:
            driver.kill()
    eventually(lambda: not any(map(is_alive, rig.pids("start") + rig.pids("grandchild"))))


def test_workers_that_stop_starting_are_the_environments_fault_until_they_start_again(rig):
    rig = rig()
    rig.builder.toolchain()
    refusal = rig.record.with_suffix(".refuse")
    refusal.touch()
    rig.build("kill")
    with pytest.raises(EnvironmentFault, match="out of memory"):
        rig.build()
    refusal.unlink()
    assert rig.build().passed


def test_on_a_gpu_spares_wait_without_building_and_the_dead_are_replaced(rig):
    rig = rig(gpus="A")
    rig.builder.warm(2)
    eventually(lambda: [worker.state for worker in rig.builder._pool._workers] == ["idle"] * 4)
    spares = rig.pids("start")
    assert not rig.pids("build")
    assert len({pid(rig.build("abort")), pid(rig.build()), pid(rig.build(fresh=True))}.intersection(spares)) == 3
    eventually(lambda: len(rig.pids("start")) >= 5)
    assert re.search(r"supports CUDA 11.2, but this TensorRT uses CUDA 1\d", rig.builder.toolchain().warnings[0])


def test_waiting_requests_are_served_in_order(rig):
    pool = rig().builder._pool
    held, served = pool.take(None, None, False, None), []
    pool._start_for = lambda need: None

    def use(number):
        worker = pool.take(None, None, False, None)
        served.append(number)
        pool.give_back(worker, True, False)

    with ThreadPoolExecutor(6) as threads:
        for number in range(6):
            threads.submit(use, number)
            eventually(lambda number=number: len(pool._waiting) == number + 1)
        pool.give_back(held, True, False)
    assert served == list(range(6))


def test_workers_spread_over_identical_gpus_unless_one_is_chosen(rig, saved):
    rig = rig(gpus="A B A")
    assert [gpu.name for gpu in rig.builder.toolchain().gpus] == ["A", "B", "A"]
    with ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(rig.builder.build, [Request(saved("hang"), Settings(), timeout=1)] * 2))
    assert {re.search(r"pid \d+ on (\d)", outcome.log)[1] for outcome in outcomes} == {"0", "2"}
    assert " on 1\n" in rig.build(device=1).log
