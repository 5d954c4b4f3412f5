"""Whisper's encoder and decoder, beside CTranslate2 in int8."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import quantkit
from benchmarks.harness import Setup, Table, Trial, figure, interleave, made, run, settled, times
from quantkit.architectures.generation import decode
from quantkit.architectures.model import Model
from quantkit.checkpoint.locate import locate

MODEL = "openai/whisper-tiny"
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
NEW = 96  # about what half a minute of speech holds
BATCHES = (1, 8)


def ctranslate2_trial(folder: Path, features: np.ndarray, threads: int) -> Trial:
    """Greedy decoding of exactly NEW tokens, as the end token is suppressed."""
    import ctranslate2

    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=threads)
    end = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8")).index("<|endoftext|>")
    given, prompts = ctranslate2.StorageView.from_array(features), [list(PROMPT)] * len(features)

    def generate() -> None:  # it makes no more tokens than half of `max_length`
        results = model.generate(given, prompts, beam_size=1, max_length=2 * NEW, suppress_tokens=[end])
        assert {len(result.sequences_ids[0]) for result in results} == {NEW}

    return settled(generate)


def our_trial(model: Model, features: np.ndarray) -> Trial:
    steps = partial(decode, model.network, model.backend, {"input_features": features}, len(PROMPT) - 1 + NEW)
    return settled(lambda: list(steps()))


def tables(setup: Setup) -> Iterator[Table]:
    source, kept = locate(MODEL).weights.parent, setup.work / "whisper-tiny"

    def convert(folder: Path) -> None:
        options = ("--model", source, "--quantization", "int8", "--output_dir", folder, "--force")
        run(sys.executable, "-P", "-m", "ctranslate2.converters.transformers", *options)

    theirs, models = made(kept / "ctranslate2", convert), {}
    for preset in ("plain", "fast"):
        if not (kept / preset).exists():
            quantkit.quantize(source, kept / preset, preset=preset, limit=2)
        models[preset] = quantkit.load(kept / preset, "native", setup.threads)
    table = Table(("clips a second", "`plain`", "`fast`", "CTranslate2 int8", "`fast` to it"))
    for batch in BATCHES:
        features = np.random.default_rng(0).uniform(-1, 1, (batch, 80, 3000)).astype(np.float32)
        trials = {preset: our_trial(model, features) for preset, model in models.items()}
        seconds = interleave(trials | {"peer": ctranslate2_trial(theirs, features, setup.threads)}, setup.repeats)
        rates = (figure(batch / taken) for taken in seconds.values())
        table.rows.append((f"batch {batch}", *rates, times(seconds["peer"] / seconds["fast"])))
    yield table
