"""Kills, interrupts and a full disk, at moments that the program does not choose."""

from __future__ import annotations

import hashlib
import random
import resource
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks.harness import COMMAND, Finding, run, seeded_llama, seeded_text, signalled
from quantkit.base.errors import InputError
from quantkit.formats.gguf.container import read_container

MOMENTS = 50


def _state(path: Path) -> dict[str, str]:
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return {str(file.relative_to(path)): hashlib.sha1(file.read_bytes()).hexdigest() for file in files}


def _is_alone(output: Path) -> bool:
    """Whether nothing lies beside the output but its model card."""
    return set(output.parent.iterdir()) <= {output, output.with_suffix(".md")}


@dataclass(frozen=True)
class Replacement:
    """Two commands that write different things to one output."""

    name: str
    output: Path
    old: list[Any]
    new: list[Any]


def _replacements(work: Path) -> list[Replacement]:
    models = [seeded_llama(work / f"model{seed}", 512, 12, seed) for seed in (0, 1)]
    quantized = [work / f"{model.name}-int8" for model in models]
    for model, output in zip(models, quantized, strict=True):
        run("quantize", model, "-o", output)

    def each(name: str, output: Path, command: str, inputs: list[Path], *flags: str) -> Replacement:
        old, new = ([command, given, *flags, "-o", output, "--force"] for given in inputs)
        return Replacement(name, output, old, new)

    return [
        each("quantize", work / "a" / "out", "quantize", models),
        each("export to float", work / "b" / "out", "export", quantized, "--format", "float"),
        each("export to GGUF", work / "c" / "out.gguf", "export", quantized, "--format", "gguf"),
        each(
            "quantize to Q4_K_M", work / "d" / "out.gguf", "quantize", models, "--scheme", "Q4_K_M", "--preset", "plain"
        ),
        each(
            "quantize to FP8",
            work / "e" / "out",
            "quantize",
            models,
            "--scheme",
            "FP8",
            "--format",
            "compressed-tensors",
        ),
    ]


def _start_up() -> float:
    """The time in which a command only imports, and a signal would find nothing under way."""
    return run("--version").seconds


def _loads_in_part(left: Path, old: dict[str, str], new: dict[str, str]) -> bool:
    """What a kill leaves in the hidden workspace must have whole weights, or not load."""
    found = _state(left)
    if all(found.get(name) in (old[name], new[name]) for name in new if name != "quantkit.json"):
        return False
    if left.is_dir():
        return run("inspect", left, expect=None).status == 0
    try:
        read_container(left)
    except InputError:
        return False
    return True


def kills(work: Path) -> Iterator[Finding]:
    moments, start_up = random.Random(0), _start_up()
    for case in _replacements(work):
        seconds = run(*case.new).seconds
        new = _state(case.output)
        run(*case.old)
        old, seen = _state(case.output), Counter[str]()
        for _ in range(MOMENTS):
            signalled(case.new, moments.uniform(start_up, 1.1 * seconds), signal.SIGKILL)
            found = _state(case.output)
            seen["old" if found == old else "new" if found == new else "damaged"] += 1
            seen["damaged"] += sum(_loads_in_part(left, old, new) for left in case.output.parent.glob(".*/new*"))
            if found != old:
                seconds = run(*case.old).seconds  # which follows the machine's load
        run(*case.new)
        clean = _state(case.output) == new and _is_alone(case.output)
        yield Finding(
            f"{case.name}, killed {MOMENTS} times: the old output or the new, and a rerun clears up",
            f"{seen['old']} old, {seen['new']} new, {seen['damaged']} damaged",
            clean and not seen["damaged"] and seen["old"] >= MOMENTS / 5,  # kills that all come too late show nothing
        )


def full_disk(work: Path) -> Iterator[Finding]:
    """A limit on the size of files stands in for the disk, since mounting a small one needs root."""
    for case in _replacements(work):
        run(*case.old)
        old, survived = _state(case.output), 0
        sizes = (0, 100, 100_000, 10_000_000)
        for size in sizes:
            ended = subprocess.run(
                [*COMMAND, *map(str, case.new)],
                capture_output=True,
                text=True,
                preexec_fn=lambda size=size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),  # type: ignore[misc]
                check=False,
            )
            intact = _state(case.output) == old and _is_alone(case.output)
            survived += intact and ended.returncode == 3 and "not written" in ended.stderr
        yield Finding(
            f"{case.name}, out of room: an error, and the old output",
            f"{survived} of {len(sizes)}",
            survived == len(sizes),
        )


def interrupts(work: Path) -> Iterator[Finding]:
    model, text = seeded_llama(work / "model", 2048, 8), seeded_text(work / "text.txt", 50_000)
    int8, int4, out, moments = work / "int8", work / "int4", work / "out", random.Random(0)
    run("quantize", model, "-o", int8)
    run("quantize", model, "--bits", 4, "-o", int4)
    commands: list[list[Any]] = [
        ["quantize", model, "--preset", "accurate", "--data", text, "-o", out],
        ["eval", int8, "--data", text, "--window", 1024, "--batch-size", 4],
        ["run", int8, "--prompt", "a", "--max-new-tokens", 1000],
        ["bench", int8],
        ["diagnose", int8, "--data", text],
        ["compare", int8, int4, "--data", text],
        ["eval", int8, "--task", "generation", "--data", text],
        ["search", model, "--max-size", "300MB", "--data", text, "-o", out],
    ]
    for command in commands:
        ends = [signalled(command, delay * moments.uniform(1, 2), signal.SIGINT) for delay in (0.3, 1, 3, 6)]
        slowest = max(seconds for _, seconds, _ in ends)
        clean = all(status == 130 and "Traceback" not in err for status, _, err in ends) and not out.exists()
        yield Finding(
            f"{command[0]}, Ctrl-C: exit 130 within 1 s",
            f"{slowest:.2f} s" + ("" if clean else f", exits {[status for status, _, _ in ends]}"),
            clean and slowest <= 1,
        )
