"""Files that ask for more than the limits allow are refused within 2 s and 300 MB."""

from __future__ import annotations

import json
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from checks.harness import Finding, run
from quantkit.base import limits
from support.tiny import write_model


def _with_header(path: Path, header: bytes) -> list[Any]:
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return ["inspect", path]


def _empty_tensors(count: int) -> bytes:
    return (
        "{" + ",".join(f'"{i}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}' for i in range(count)) + "}"
    ).encode()


def _png(path: Path, side: int) -> Path:
    """A black square, a few bytes for each row of pixels."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head, rows = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), zlib.compress(bytes((side // 8 + 1) * side))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    return path


def past_the_limits(work: Path) -> Iterator[Finding]:
    llama, file = write_model("llama", work / "llama"), work / "file.safetensors"
    run("quantize", write_model("distilbert-classifier", work / "classifier"), "-o", work / "int8")

    def with_config(**values: object) -> list[Any]:
        folder = shutil.copytree(llama, work / "edited", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | values))
        return ["run", folder, "--prompt", "a"]

    def with_file(name: str, text: str, *command: object) -> list[Any]:
        (work / name).write_text(text)
        return [*command, work / name]

    cases: dict[str, Callable[[], list[Any]]] = {
        "a header of 100 MB": lambda: _with_header(file, b"{" + b" " * 10**8 + b"}"),
        "one tensor too many": lambda: _with_header(file, _empty_tensors(limits.TENSOR_COUNT + 1)),
        "a header nested 100,000 deep": lambda: _with_header(file, b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}"),
        "a header of 5 million lists": lambda: _with_header(file, b'{"a":[' + b"[]," * 5 * 10**6 + b"0]}"),
        "a width of 2^40": lambda: with_config(hidden_size=2**40),
        "a billion layers": lambda: with_config(num_hidden_layers=10**9),
        "a recipe nested 100,000 deep": lambda: with_file(
            "recipe.toml", "a=" + "[" * 10**5 + "]" * 10**5, "quantize", llama, "-o", work / "out", "--recipe"
        ),
        "a CSV line of 400 MB": lambda: with_file("a.csv", "text\n" + "a" * 4 * 10**8, "eval", work / "int8", "--data"),
        "a JSON line of 400 MB": lambda: with_file(
            "a.jsonl", '{"text": "' + "a" * 4 * 10**8 + '"}', "eval", work / "int8", "--data"
        ),
        "an image of 900 megapixels": lambda: [
            *("run", write_model("vit", work / "vit")),
            *("--input", _png(work / "large.png", 30_000)),
        ],
    }
    for what, command in cases.items():
        ran = run(*command(), expect=None)
        yield Finding(
            f"{what}: refused within 2 s and 300 MB",
            f"exit {ran.status}, {ran.seconds:.1f} s, {ran.peak_bytes / 1e6:.0f} MB",
            ran.status == 2 and ran.seconds <= 2 and ran.peak_bytes <= 300e6,
        )
