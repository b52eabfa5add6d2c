"""Stands in for an interpreter: runs the real worker on real TensorRT-RTX, with faults injected by model name.

GPUS in the environment lists pretend GPUs, and STARTS names a file that gets a line for each event.
"""

import ctypes
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import tensorrt_rtx as trt

del sys.argv[0], sys.path[0]
TOKEN = f"{sys.argv[1]}:"
libc = ctypes.CDLL(None)
poisoned = False


def record(event):
    with open(os.environ["STARTS"], "a") as file:
        file.write(f"{event} {os.getpid()}\n")


def poison():
    global poisoned
    poisoned = True


def flood():
    for block in range(40):
        os.write(1, b"[TRT] [V] Tactic: 0x0 Time: 0.01\n" * 30_000)
        if block == 22:
            os.write(1, b"[TRT] [E] the needle\n")


def hang():
    record(f"grandchild {subprocess.Popen(['sleep', '600'], preexec_fn=os.setpgrp).pid}")
    time.sleep(600)


def crash_where_the_handler_cannot_run():
    """Another thread crashes while this one holds the GIL and waits for it."""
    holding_the_gil, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    holding_the_gil.pthread_create(ctypes.byref(thread), None, libc.abort, None)
    holding_the_gil.pthread_join(thread, None)


FAULTS = {
    "abort": lambda: (libc.printf(b"printed before the end\n"), libc.abort()),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
    "garbage": lambda: os.write(1, TOKEN.encode() + b"\xff{not json\n"),
    "noise": lambda: os.write(1, b'\x00\xff{"passed": false}\nno newline'),
    "flood": flood,
    "poison": poison,
    "hang": hang,
    "slow": lambda: (record("slow"), time.sleep(0.3)),
    "leak": lambda: libc.memset(ctypes.c_void_p(libc.malloc(64 << 20)), 1, 64 << 20),
    "overflow": lambda: ctypes.CDLL(os.environ["OVERFLOW_LIBRARY"]).descend(0),
    "thread": lambda: (thread := threading.Thread(target=libc.strlen, args=(None,)), thread.start(), thread.join()),
    "deadlock": crash_where_the_handler_cannot_run,
    "mismatch": lambda: os.write(1, b"[TRT] [W] TensorRT was linked against cuDNN 8.6.0 but loaded cuDNN 8.2.1\n"),
}
libc.malloc.restype = ctypes.c_void_p
parse, build = trt.OnnxParser.parse_from_file, trt.Builder.build_serialized_network


def parse_with_fault(parser, path):
    print(f"pid {os.getpid()} on {os.environ.get('CUDA_VISIBLE_DEVICES', '0')}", flush=True)
    FAULTS.get(Path(os.fsdecode(path)).stem, lambda: None)()
    return parse(parser, path)


def build_unless_poisoned(builder, network, config):
    if poisoned:
        print("[TRT] [E] Error Code 1: Cuda Runtime (an illegal memory access was encountered)", flush=True)
        return None
    record("build")
    return build(builder, network, config)


class Driver:
    """As much of libcuda as the worker uses."""

    names = os.environ.get("GPUS", "").split()

    def __getattr__(self, function):
        def call(*arguments):
            if function == "cuDeviceGetName":
                arguments[0].value = self.names[arguments[2].value].encode()
            elif function != "cuInit":
                answers = {"cuDeviceGetCount": len(self.names), "cuDeviceTotalMem_v2": 24 << 30}
                answers |= {"cuDriverGetVersion": 11020, "cuDeviceGet": arguments[-1]}
                arguments[0]._obj.value = answers.get(function, 8)
            return 0

        return call


trt.OnnxParser.parse_from_file, trt.Builder.build_serialized_network = parse_with_fault, build_unless_poisoned
if Driver.names:
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *rest: Driver() if name == "libcuda.so.1" else load(name, *rest)
if os.path.exists(os.environ["STARTS"] + ".refuse"):
    sys.exit("out of memory")
record("start")
runpy.run_path(sys.argv[0], run_name="__main__")
