"""Forks, signals and exits while the kernels' threads are at work. Each script has a process of its own."""

import os
import signal
import subprocess
import sys
import time

import pytest

pytest.importorskip("quantkit._native")
posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")

PRELUDE = """
import os, signal, threading, warnings
import numpy as np
from quantkit.backends import Sequences, get_backend
from quantkit.backends.specs import AttentionSpec, LinearSpec
warnings.simplefilter("ignore", DeprecationWarning)
ops = get_backend("native", 3)
x = np.random.default_rng(0).standard_normal((200, 128), np.float32)
layer = ops.pack_linear(LinearSpec(x))
expected = ops.linear(x, layer)
def right():
    return np.array_equal(ops.linear(x, layer), expected)
def keep_busy():
    while right():
        pass
    os._exit(9)
def endless():
    attention = ops.pack_attention(AttentionSpec(1, 1, 4, 1.0))
    arguments = np.ones((2**20, 12), np.float32), attention, Sequences.of(ops, [2**20])
    print("starting", flush=True)
    ops.attention(*arguments)
"""


def start(script):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script], stdout=subprocess.PIPE, text=True)


def outcome(process):
    try:
        return process.communicate(timeout=60)[0].split(), process.returncode
    finally:
        process.kill()


@posix
def test_children_forked_in_the_middle_of_an_operation_compute_and_pack():
    script = """
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        inherited, layer = right(), ops.pack_linear(LinearSpec(x))
        os._exit(not (inherited and right()))
    print(os.waitpid(child, 0)[1])
"""
    assert outcome(start(script)) == (["0"] * 10, 0)


@posix
def test_ctrl_c_ends_an_operation_of_hours_and_the_backend_still_works():
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    endless()
except KeyboardInterrupt:
    print("interrupted", right())
"""
    process = start(script)
    assert process.stdout.readline() == "starting\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert outcome(process) == (["interrupted", "True"], 0)


def test_other_threads_run_and_compute_during_an_operation_and_the_process_can_exit():
    script = """
threading.Thread(target=endless, daemon=True).start()
threading.Event().wait(0.5)
print(right())
"""
    words, status = outcome(start(script))
    assert (sorted(words), status) == (["True", "starting"], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs __cxa_atexit")
def test_an_operation_may_outlive_the_interpreter():
    script = """
import ctypes
libc = ctypes.CDLL(None)
getattr(libc, "__cxa_atexit")(libc.usleep, ctypes.c_void_p(400_000), None)  # after Python has finalized
threading.Thread(target=endless, daemon=True).start()
threading.Event().wait(0.5)
"""
    assert outcome(start(script)) == (["starting"], 0)
