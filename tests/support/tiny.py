"""Whole seeded model folders, tiny unless told otherwise, which transformers loads too.

`plan_model` says what a folder holds, and `write_model` writes it. A script imports them with tests/ on its path.
"""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from support import tiny_decoders, tiny_encoders, tiny_families, tiny_seq2seq, tiny_vision

_PLANNERS = {
    **{kind: partial(tiny_families.llama, kind) for kind in ("llama", "mistral", "qwen2", "qwen3")},
    **{kind: partial(tiny_decoders.decoder, kind) for kind in tiny_decoders.DECODERS},
    **{kind: partial(tiny_decoders.wrapper, kind) for kind in tiny_decoders.WRAPPERS},
    "gpt2": tiny_families.gpt2,
    **{family: partial(tiny_encoders.encoder, family, None) for family in tiny_encoders.FAMILIES},
    **{
        f"{family}-{head}": partial(tiny_encoders.encoder, family, head)
        for family in tiny_encoders.FAMILIES
        for head in tiny_encoders.HEADS
    },
    **{f"modernbert-{head}": partial(tiny_encoders.modernbert, head) for head in tiny_encoders.HEADS},
    "t5": tiny_seq2seq.t5,
    "bart": partial(tiny_seq2seq.bart, False),
    "bart-classifier": partial(tiny_seq2seq.bart, True),
    "whisper": tiny_seq2seq.whisper,
    "dinov2": tiny_vision.dinov2,
    **{kind: partial(tiny_vision.clip, kind) for kind in ("clip", "siglip")},
    "vit": tiny_families.vit,
    "resnet": tiny_families.resnet,
    "resnet-timm": partial(tiny_families.plain_resnet, True),
    "resnet-torchvision": partial(tiny_families.plain_resnet, False),
    "wav2vec2": tiny_families.wav2vec2,
}
_DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

# Every family and every head at least once. Any other encoder and head go together too, as in "mpnet-tagger".
KINDS = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    *tiny_decoders.DECODERS,
    "llava",
    "gpt2",
    "bert",
    "bert-embeddings",
    "bert-reranker",
    "bert-tagger",
    "roberta-masked-lm",
    "xlm-roberta-classifier",
    "distilbert-classifier",
    "mpnet-embeddings",
    "distilbert-answers",
    "modernbert-masked-lm",
    "t5",
    "bart",
    "bart-classifier",
    "whisper",
    "dinov2",
    "clip",
    "siglip",
    "vit",
    "resnet",
    "resnet-timm",
    "resnet-torchvision",
    "wav2vec2",
)


def plan_model(kind, **config_overrides):
    """The small files and the tensors' shapes. No weight is drawn yet."""
    return _PLANNERS[kind](config_overrides)


def write_model(kind, folder, seed=0, dtype="f32", **config_overrides) -> Path:
    return write_plan(plan_model(kind, **config_overrides), folder, seed, dtype)


def write_plan(plan, folder, seed=0, dtype="f32") -> Path:
    from safetensors.numpy import save_file

    folder = Path(folder)
    for name, content in plan.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    for place, part in {"": plan, **plan.parts}.items():
        (folder / place).mkdir(parents=True, exist_ok=True)
        tensors = dict(part.tensors(seed, _DTYPES[dtype]))
        save_file(tensors, folder / place / "model.safetensors", metadata={"format": "pt"})
    return folder
