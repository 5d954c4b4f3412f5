"""Time a seeded mixture of 128 experts beside dense models of its active and of its total size, in one interleaved run.

python scripts/benchmark_experts.py [--threads 2] [--repeats 7]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import quantkit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.tiny import write_model

EXPERTS, ACTIVE, EXPERT_WIDTH, PROMPT_TOKENS, NEW_TOKENS = 128, 8, 384, 512, 64
SIZES = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 4}
SIZES |= {"head_dim": 64, "max_position_embeddings": 1024}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense, of the active size": ("qwen3", {"intermediate_size": ACTIVE * EXPERT_WIDTH}),
    f"{ACTIVE} of {EXPERTS} experts": (
        "qwen3_moe",
        {"num_experts": EXPERTS, "num_experts_per_tok": ACTIVE, "moe_intermediate_size": EXPERT_WIDTH},
    ),
    "dense, of the total size": ("qwen3", {"intermediate_size": EXPERTS * EXPERT_WIDTH}),
}


def timed(model: quantkit.Model, ids: np.ndarray) -> tuple[float, float]:
    """The seconds of a prompt, and of decoding."""
    start = time.perf_counter()
    model(ids)
    middle = time.perf_counter()
    model.generate(ids[:, :1], NEW_TOKENS, temperature=2.0)  # varied tokens reach varied experts
    return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    ids = np.random.default_rng(0).integers(3, 300, (1, PROMPT_TOKENS))
    with tempfile.TemporaryDirectory() as scratch:
        models = []
        for index, (kind, own) in enumerate(MODELS.values()):
            folder = write_model(kind, Path(scratch, f"float{index}"), dtype="bf16", **SIZES, **own)
            small = quantkit.quantize(folder, Path(scratch, f"int8{index}"))
            models.append(quantkit.load(small, threads=arguments.threads))
        rounds = [[timed(model, ids) for model in models] for _ in range(arguments.repeats + 1)][1:]
    print("| model | prompt, tokens/s | time ratio | decode, tokens/s | time ratio |\n" + "|---" * 5 + "|")
    for index, name in enumerate(MODELS):
        cells = [name]
        for phase, tokens in enumerate((PROMPT_TOKENS, NEW_TOKENS)):
            cells.append(f"{tokens / statistics.median(each[index][phase] for each in rounds):.0f}")
            cells.append(f"{statistics.median(each[index][phase] / each[0][phase] for each in rounds):.2f}")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
