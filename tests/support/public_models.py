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
    """As a share of the largest output. `image` and `clip` are files; the clip is mono, at 16 kHz."""
    from support import references

    folder, model = locate(hub_id).folder, quantkit.load(hub_id)
    traits, reference = model.network.traits, references.reference_model(folder)
    if traits.inputs[0] == "input_ids":
        takes_pair = len(traits.labels) == 1 or traits.task == "question-answering"
        texts = [f"Where did the boat go?\t{text}" for text in TEXTS] if takes_pair else TEXTS
        inputs = collate([single_input(folder, traits, text, None) for text in texts])
    else:
        inputs = collate([single_input(folder, traits, None, Path(clip if traits.is_speech_recognizer else image))])
    target = {}
    if traits.decoding:  # the decoder reads the model's own output
        new = model.generate(inputs[traits.inputs[0]], 12, attention_mask=inputs.get("attention_mask"))
        ids = np.insert(new, 0, traits.decoding.start_token, axis=1)
        target = {"decoder_input_ids": ids, "decoder_attention_mask": np.ones_like(ids)}
    if traits.similarity:
        inputs["input_ids"] = collate([single_input(folder, traits, text, None) for text in TEXTS])["input_ids"]
    ours = model(**inputs, **target)
    if traits.similarity:
        theirs = _on_image_and_texts(reference, folder, image)
    elif traits.inputs[0] == "input_ids":
        theirs = _on_texts(reference, folder, texts, traits.task, target)
    elif traits.is_speech_recognizer:
        theirs = _on_clip(reference, folder, clip, target)
    else:
        theirs = _on_image(reference, folder, image, inputs)
    assert ours.shape == theirs.shape
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def _on_texts(reference, folder, texts, task, target):
    from transformers import AutoTokenizer

    if task == "embeddings":
        return reference.model.encode(list(texts))
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    columns = map(list, zip(*(text.split("\t") for text in texts), strict=True))
    return reference(dict(tokenizer(*columns, padding=True, return_tensors="np")) | target)


def _on_clip(reference, folder, clip, target):
    import soundfile
    from transformers import AutoFeatureExtractor

    samples, rate = soundfile.read(clip, dtype="float32")
    return reference(
        dict(AutoFeatureExtractor.from_pretrained(folder)(samples, sampling_rate=rate, return_tensors="np")) | target
    )


def _on_image_and_texts(reference, folder, image):
    from PIL import Image
    from transformers import AutoProcessor

    with Image.open(image) as opened:
        given = {"images": opened.convert("RGB"), "text": list(TEXTS), "padding": "max_length"}
    return reference(dict(AutoProcessor.from_pretrained(folder, backend="pil")(**given, return_tensors="np")))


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
