"""The locale, the cores and the kernel set that a command finds itself with, and its memory as the data grows."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest

import quantkit
from quantkit.backends import availability
from support.reports import quantized_pair
from support.tiny import write_model

TEXT = "Le modèle 模型 a lu ce texte, and then read it again. " * 40
BOTH_COMMANDS = """
import os, sys
from quantkit.cli.app import run
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.exit(run(["quantize", sys.argv[1], "--json"]) or run(["eval", "--data", sys.argv[2], "--report=r.json", "--json"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_an_ascii_locale_and_one_allowed_core_change_no_figure(tmp_path):
    model, data = write_model("llama", tmp_path / "modèle 模型"), tmp_path / "données 模型.txt"
    data.write_text(TEXT, encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", BOTH_COMMANDS, model, data], cwd=tmp_path, env=ascii_only, check=True)
    found = json.loads((tmp_path / "r.json").read_text())
    assert found["environment"]["threads"] == 1
    here = quantkit.evaluate(tmp_path / "modèle 模型-int8", data=data, threads=2, cache=False).to_dict()
    assert (found["metrics"], found["float"]) == (here["metrics"], here["float"])


@pytest.mark.skipif(availability()["native"] is not None, reason="needs the native kernels")
def test_a_kernel_set_that_the_cpu_lacks_is_refused(tmp_path):
    from quantkit.backends.native import kernel_sets

    lacking = next(name for name in ("avx2", "neondot") if name not in kernel_sets())
    command = [sys.executable, "-m", "quantkit", "eval", quantized_pair(tmp_path), "--backend", "native"]
    ended = subprocess.run(command, env=os.environ | {"QUANTKIT_ISA": lacking}, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert f"QUANTKIT_ISA is '{lacking}'" in ended.stderr


def test_ten_times_the_windows_take_the_same_memory(tmp_path):
    model = quantized_pair(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT * 200, encoding="utf-8")

    def peak(limit):
        tracemalloc.start()
        try:
            report = quantkit.evaluate(model, data=tmp_path / "a.txt", window=256, limit=limit, cache=False, threads=1)
            assert report.data["units"] == limit
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # for the imports
    assert peak(200) < 1.2 * peak(20)
