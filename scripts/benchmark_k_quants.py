"""Time `--scheme Q4_K_M --preset plain` beside llama-quantize, and `eval` of its file beside that of a Q8_0.

    python scripts/benchmark_k_quants.py WORK [--layers 40] [--rounds 1]

The seeded checkpoint has 0.1 GB in each layer. WORK keeps llama.cpp. It needs the `peers` extra.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.harness import Table, Trial, interleave, timed, times
from checks.harness import run, seeded_llama

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import trained_tokenizers

WIDTH, THREADS, EVAL_LAYERS = 2048, 2, 6


def model(folder: Path, layers: int) -> Path:
    trained_tokenizers.write_sentencepiece(
        seeded_llama(folder, WIDTH, layers, vocab_size=trained_tokenizers.SIZE), converted=True
    )
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    tools, peaks = llama_cpp.LlamaCpp(llama_cpp.build(options.work), options.work, THREADS), []
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        scratch = Path(name)

        def quantize(folder: Path, scheme: str) -> Path:
            file = scratch / f"{scheme}.gguf"
            ran = run(
                "quantize", folder, "--scheme", scheme, "--preset", "plain", "-o", file, "--force", "--threads", THREADS
            )
            peaks.append(ran.peak_bytes)
            return file

        def evaluation(file: Path) -> Trial:
            return timed(lambda: run("eval", file, "--limit", 8, "--no-cache", "--threads", THREADS))

        small = model(scratch / "small", EVAL_LAYERS)
        scored = interleave(
            {scheme: evaluation(quantize(small, scheme)) for scheme in ("Q4_K_M", "Q8_0")}, 3, warm_up=False
        )
        large = model(scratch / "large", options.layers)
        halves = tools.file(large, scratch, "BF16")
        trials = {
            "ours": timed(lambda: quantize(large, "Q4_K_M")),
            "theirs": timed(lambda: tools.quantize(halves, scratch / "theirs.gguf", "Q4_K_M")),
        }
        written, size = interleave(trials, options.rounds, warm_up=False), halves.stat().st_size
    job = f"`quantize` of {size / 1e9:.1f} GB, peaking at {max(peaks) / 1e6:.0f} MB"
    rows = {
        f"{job}, beside `llama-quantize`": written.values(),
        f"`eval` of {EVAL_LAYERS} layers as Q4_K_M, beside Q8_0": scored.values(),
    }
    cells = [(what, f"{ours:.1f}", f"{theirs:.1f}", times(ours / theirs)) for what, (ours, theirs) in rows.items()]
    print(Table(("", "seconds", "the other's", "ratio"), list(cells)).markdown())


if __name__ == "__main__":
    main()
