"""Running the command line as a user does, and seeded models to run it on."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.checkpoint.container import write_streams
from quantkit.quant.arrays import BFLOAT16

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support.tiny import plan_model

COMMAND = (sys.executable, "-P", "-m", "quantkit")

# A child's peak memory starts from its parent's, so a parent that has imported nothing starts each measured run.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss * 1024, file=file)
"""


@dataclass(frozen=True)
class Finding:
    what: str
    measured: str
    held: bool


@dataclass(frozen=True)
class Ran:
    status: int
    seconds: float
    peak_bytes: int
    out: str
    err: str


def run(*arguments: object, expect: int | None = 0) -> Ran:
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-I", "-S", "-c", _MEASURE, figures.name, *COMMAND, *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, check=True)
        status, seconds, peak = figures.read().split()
    if expect is not None and int(status) != expect:
        sys.exit(f"quantkit {' '.join(map(str, arguments))} exited {status}:\n{ended.stderr}")
    return Ran(int(status), float(seconds), int(peak), ended.stdout, ended.stderr)


def interleaved(*commands: list[Any], rounds: int = 3) -> list[Ran]:
    """For each command, its run of median time, with the highest peak of them all."""
    runs = zip(*([run(*command) for command in commands] for _ in range(rounds)), strict=True)
    medians = [(sorted(ran, key=lambda one: one.seconds)[rounds // 2], max(r.peak_bytes for r in ran)) for ran in runs]
    return [Ran(one.status, one.seconds, peak, one.out, one.err) for one, peak in medians]


def signalled(arguments: list[Any], delay: float, signal: int) -> tuple[int, float, str]:
    """The exit status, the seconds from the signal to the exit, and stderr."""
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        time.sleep(delay)
        sent = time.perf_counter()
        process.send_signal(signal)
        err = process.communicate()[1]
    return process.returncode, time.perf_counter() - sent, err


def seeded_llama(folder: Path, width: int, layers: int, seed: int = 0, **settings: Any) -> Path:
    """In bf16, about 24 * width^2 bytes a layer. One pool of random numbers serves all tensors, to write it quickly."""
    heads = width // 64
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers} | settings
    plan = plan_model("llama", **sizes, num_attention_heads=heads, num_key_value_heads=max(heads // 2, 1))
    random = np.random.default_rng(seed)
    pool = random.standard_normal(4 * width * width + 2**20, np.float32)

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, (shape, mean, deviation) in plan.draws.items():
            values = pool[random.integers(width * width) :][: np.prod(shape)]
            yield name, (mean + deviation * values).astype(BFLOAT16)

    folder.mkdir(parents=True)
    for name, content in plan.files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    kinds = {name: ("BF16", shape) for name, (shape, _, _) in plan.draws.items()}
    write_streams(folder / "model.safetensors", kinds, {}, tensors())
    os.sync()
    return folder


def seeded_text(path: Path, words: int) -> Path:
    random = np.random.default_rng(0)
    vocabulary = ["".join(random.choice(list("abcdefghijklmnop"), random.integers(2, 8))) for _ in range(500)]
    lines = (" ".join(random.choice(vocabulary, 20)) + "\n" for _ in range(words // 20))
    path.write_text("".join(lines), encoding="utf-8")
    return path
