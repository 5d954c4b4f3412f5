"""A public model's float outputs beside transformers', each side starting from the raw text, image or clip."""

import importlib.util
import json
from pathlib import Path

import numpy as np

import quantkit
from quantkit.checkpoint import locate
from quantkit.data import collate, single_input

TEXTS = (
    "The ferry left at 6:45, and by noon the fog over Reykjavík had lifted.",
    "Dull.",
    "def mean(xs): return sum(xs) / len(xs)  # naïve, 但是很快",
)


def largest_difference(hub_id, image, clip):
    """`image` and `clip` are files; the clip is mono, at 16 kHz."""
    from support import references

    folder, model = locate(hub_id).folder, quantkit.load(hub_id)
    traits, reference = model.network.traits, references.reference_model(folder)
    if traits.inputs[0] == "input_ids":
        texts = [f"Where did the boat go?\t{text}" for text in TEXTS] if len(traits.labels) == 1 else TEXTS
        ours = model(**collate([single_input(folder, traits, text, None) for text in texts]))
        theirs = _on_texts(reference, folder, texts, traits.task)
    else:
        inputs = collate([single_input(folder, traits, None, Path(clip if traits.task == "speech-ctc" else image))])
        ours = model(**inputs)
        theirs = (
            _on_clip(reference, folder, clip)
            if traits.task == "speech-ctc"
            else _on_image(reference, folder, image, inputs)
        )
    assert ours.shape == theirs.shape
    return float(np.abs(ours - theirs).max())


def _on_texts(reference, folder, texts, task):
    from transformers import AutoTokenizer

    if task == "embeddings":
        return reference.model.encode(list(texts))
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    columns = map(list, zip(*(text.split("\t") for text in texts), strict=True))
    return reference(dict(tokenizer(*columns, padding=True, return_tensors="np")))


def _on_clip(reference, folder, clip):
    import soundfile
    from transformers import AutoFeatureExtractor

    samples, rate = soundfile.read(clip, dtype="float32")
    return reference(
        dict(AutoFeatureExtractor.from_pretrained(folder)(samples, sampling_rate=rate, return_tensors="np"))
    )


def _on_image(reference, folder, image, our_inputs):
    """timm's models go through timm where it is installed, and else our pixels go through transformers' ResNet."""
    from PIL import Image

    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    with Image.open(image) as opened:
        picture = opened.convert("RGB")
    if "model_type" in config:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return reference(dict(AutoImageProcessor.from_pretrained(folder, backend="pil")(picture, return_tensors="np")))
    if importlib.util.find_spec("timm") is None:
        return reference(our_inputs)
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(transform(picture)[None]).detach().numpy()
