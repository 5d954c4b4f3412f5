"""Time `diagnose` on a seeded Llama, and on one with ten times its blocks, in one interleaved run.

python scripts/benchmark_diagnose.py [--blocks 6] [--threads 2] [--repeats 3]

With under four blocks, `diagnose` measures every layer and runs no backward pass, so the two would not do like work.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import interleave, timed

import quantkit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.tiny import write_model

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"max_position_embeddings": 512}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trials = {}
        for blocks in (arguments.blocks, 10 * arguments.blocks):
            folder = write_model("llama", Path(scratch, f"float{blocks}"), num_hidden_layers=blocks, **SIZES)
            small = quantkit.quantize(folder, Path(scratch, f"int4-{blocks}"), bits=4)
            trials[blocks] = timed(partial(quantkit.diagnose, small, threads=arguments.threads))
        seconds = interleave(trials, arguments.repeats)
    for blocks, taken in seconds.items():
        print(f"{blocks} blocks: {taken:.2f} s, {taken / seconds[arguments.blocks]:.1f} times")


if __name__ == "__main__":
    main()
