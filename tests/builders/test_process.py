import os
import random
import sys
import threading

import pytest

from tests.builders.support import eventually, is_alive
from trtbisect.builders.base import Gpu
from trtbisect.builders.capacity import job_count
from trtbisect.builders.output import BoundedLog
from trtbisect.builders.process import Child, Commands


def run(script, **options):
    return Commands().run(["/bin/sh", "-c", script], **options)


def test_both_streams_arrive_in_order_and_core_dumps_are_off():
    heard = run("echo a; echo b >&2; ulimit -c; exit 3")
    assert (heard.log, heard.exit_code, heard.signal) == ("a\nb\n0\n", 3, None)


@pytest.mark.parametrize("script", ["kill -SEGV $$", "exit 139"])
def test_a_signal_is_named_also_through_a_wrapper(script):
    assert run(script).signal == "SIGSEGV"


def test_a_grandchild_that_holds_the_pipe_neither_delays_the_end_nor_survives():
    heard = run("sleep 600 & echo $!")
    assert heard.exit_code == 0
    eventually(lambda: not is_alive(int(heard.log)))


@pytest.mark.parametrize("script", ["exec >&- 2>&-; sleep 600", "yes", "timeout 600 sleep 600; :"])
def test_the_timeout_holds_whatever_the_child_does(script):
    assert run(script, timeout=0.1).ending == "timed out"


def test_cancelling_and_closing_end_a_command():
    cancel, commands = threading.Event(), Commands()
    threading.Timer(0.05, cancel.set).start()
    assert commands.run(["sleep", "600"], cancel=cancel).ending == "cancelled"
    threading.Timer(0.05, commands.close).start()
    assert commands.run(["sleep", "600"]).ending == "cancelled"
    assert commands.run(["true"]).ending == "cancelled"


def test_no_descriptor_is_left_open():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        run("true")
    assert len(os.listdir("/proc/self/fd")) < before + 5


def test_a_reply_split_between_reads_is_put_together():
    child = Child(["/bin/sh", "-c", "printf logTO; sleep .05; printf KENab; sleep .05; echo c; echo more"], b"TOKEN")
    first, second = child.listen(), child.listen()
    assert (first.log, first.reply, second.log, second.ending) == ("log", b"abc", "more\n", "exited")


def test_a_child_that_replied_and_exited_was_not_cancelled():
    child = Child(["echo", "TOKENreply"], b"TOKEN")
    eventually(child.has_exited)
    assert (child.listen().reply, child.listen().exit_code) == (b"reply", 0)


def test_a_20_mb_log_survives_whole():
    heard = Commands().run([sys.executable, "-c", "print(('[V] ' + 'x' * 95 + '\\n') * 200_000, end='')"])
    assert heard.log == ("[V] " + "x" * 95 + "\n") * 200_000


@pytest.mark.parametrize("seed", range(5))
def test_a_flood_keeps_its_ends_and_its_errors_however_it_is_cut(seed):
    errors = [f"[E] error {number}" for number in range(20)]
    lines = [line for error in errors for line in ["[TRT] [V] tactic"] * 500 + ["chatter"] * 500 + [error]]
    data = "\n".join(["first", *lines, "last"]).encode()
    log, rng, position = BoundedLog(1000, 1000), random.Random(seed), 0
    while position < len(data):
        size = rng.randint(1, 700)
        log.add(data[position : position + size])
        position += size
    kept = log.text().splitlines()
    assert [line for line in kept if "[E]" in line] == errors
    assert (kept[0], kept[-1]) == ("first", "last")
    assert len(kept) < 2500


def test_one_endless_line_is_bounded():
    log = BoundedLog(1000, 1000)
    for _ in range(1000):
        log.add(b"x" * 1000)
    log.add(b"\nend")
    assert len(log.text()) < 10_000
    assert log.text().endswith("\nend")


@pytest.mark.parametrize(
    ("gpu_gib", "cores", "host_gib", "jobs"),
    [
        ([], 2, 64, 2),
        ([], 64, 64, 8),
        ([], 64, 3, 3),
        ([80], 16, 128, 4),
        ([80, 80], 16, 128, 8),
        ([8], 16, 128, 1),
        ([80], 16, 4, 1),
    ],
)
def test_jobs_fit_the_machine(gpu_gib, cores, host_gib, jobs):
    assert job_count([Gpu("GPU", 90, gib << 10) for gib in gpu_gib], cores, host_gib << 10) == jobs
