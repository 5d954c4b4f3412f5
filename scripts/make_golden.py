"""Write what transformers gives on every tiny model to tests/architectures/golden.npz. It needs the `peers` extra.

python scripts/make_golden.py
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import references, tiny_variants


def golden_arrays(name: str, folder: Path) -> dict[str, np.ndarray]:
    reference = references.reference_model(tiny_variants.write_variant(name, folder))
    inputs = tiny_variants.variant_inputs(name)
    output = reference(inputs)
    arrays = {name: tiny_variants.thinned(output), f"{name}.shape": np.array(output.shape, np.int32)}
    if "decoder_input_ids" in inputs:
        ids = references.generated_ids(reference.model, *tiny_variants.encoder_inputs(name), tiny_variants.NEW_TOKENS)
        arrays[f"{name}.generated"] = ids.astype(np.int16)
    elif type(reference.model).__name__.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        prompts = (ids[mask == 1] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True))
        new = [references.greedy_ids(reference.model, prompt, tiny_variants.NEW_TOKENS) for prompt in prompts]
        arrays[f"{name}.generated"] = np.array(new, np.int16)
    return arrays


def main() -> None:
    arrays: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in tiny_variants.VARIANTS:
            arrays |= golden_arrays(name, Path(scratch, name))
    np.savez_compressed(tiny_variants.GOLDEN, **arrays)
    print(f"{tiny_variants.GOLDEN}: {len(tiny_variants.VARIANTS)} models")


if __name__ == "__main__":
    main()
