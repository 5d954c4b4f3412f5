"""Real models against transformers, preprocessing included. scripts/validate_models.py does so for all in models/."""

import wave

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit.checkpoint import locate
from support.public_models import TEXTS, largest_difference

pytestmark = [pytest.mark.hub, pytest.mark.peer]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCES = {  # as shares of the largest output
    SMOLLM: 1e-4,
    "distilbert/distilgpt2": 1e-4,
    "sentence-transformers/all-MiniLM-L6-v2": 1e-4,
    "sentence-transformers/all-mpnet-base-v2": 1e-4,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 1e-4,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": 1e-4,
    "FacebookAI/roberta-base": 1e-4,
    "google/vit-base-patch16-224": 1e-4,
    "microsoft/resnet-50": 1e-4,
    "timm/resnet18.a1_in1k": 1e-4,
    "facebook/wav2vec2-base-960h": 1e-3,
    "HuggingFaceTB/SmolVLM-256M-Instruct": 1e-4,
    "answerdotai/ModernBERT-base": 1e-4,
    "google/flan-t5-small": 1e-4,
    "openai/whisper-tiny": 1e-4,
    "google/siglip-base-patch16-224": 1e-4,
    "facebook/dinov2-small": 1e-4,
    "distilbert/distilbert-base-cased-distilled-squad": 1e-4,
}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("media"), np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(256, size=(9, 13, 3), dtype=np.uint8))
    coarse.resize((417, 301), Image.Resampling.BICUBIC).save(folder / "image.png")
    seconds = np.arange(24000) / 16000
    sound = np.sin(900 * seconds * (1 + seconds)) * np.sin(9 * seconds) + 0.1 * random.standard_normal(len(seconds))
    with wave.open(str(folder / "clip.wav"), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes((8000 * sound).astype("<i2").tobytes())
    return folder / "image.png", folder / "clip.wav"


@pytest.mark.parametrize("hub_id", TOLERANCES)
def test_float_outputs_match_transformers(hub_id, media):
    assert largest_difference(hub_id, *media) <= TOLERANCES[hub_id]


def test_a_padded_batch_decodes_as_transformers_does_each_prompt_without_a_cache():
    from transformers import AutoTokenizer

    from support import references

    folder = locate(SMOLLM).folder
    batch = AutoTokenizer.from_pretrained(folder, padding_side="left")(
        list(TEXTS[:2]), padding=True, return_tensors="np"
    )
    new = quantkit.load(SMOLLM).generate(batch["input_ids"], 6, attention_mask=batch["attention_mask"])
    model = references.reference_model(folder).model
    for row, ids, mask in zip(new, batch["input_ids"], batch["attention_mask"], strict=True):
        assert row.tolist() == references.greedy_ids(model, ids[mask == 1], 6).tolist()
