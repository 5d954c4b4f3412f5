"""Preprocesses the single prompt or file that `quantkit run` takes."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError, warn
from quantkit.data.media import modality_for
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.chat import ChatTemplate
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.readers.text import read_whole
from quantkit.data.registry import open_samples
from quantkit.data.samples import Inputs
from quantkit.data.zero_shot import TextInputs


def prompt_tokens(folder: Path, text: str, chat: bool = False) -> list[int]:
    """Tokenize a prompt for a causal model. With `chat`, it is a user's message in the model's chat template."""
    tokenizer = load_tokenizer(folder)
    if chat:
        messages = [{"role": "user", "content": text}]
        return tokenizer.encode(ChatTemplate(tokenizer).render(messages, str(folder), reply=True), False)
    ids, prefix = tokenizer.encode(text, False), tokenizer.prefix
    ids = ids if ids[: len(prefix)] == prefix else prefix + ids
    if not ids:
        raise InputError("--prompt is empty, and this model needs at least one token to continue from.")
    return ids


def single_input(folder: Path, traits: Traits, prompt: str | None, file: Path | None) -> Inputs:
    """One sample's inputs, with no batch axis: from a text, an image, a clip, or the first row of an .npz file.

    A tab in the text separates the two texts of a pair.
    """
    if (prompt is None) == (file is None):
        raise InputError("Give one of --prompt TEXT and --input FILE.")
    if file is not None and (file.suffix.lower() == ".npz" or traits.takes_raw_tensors):
        return next(iter(open_samples(folder, traits, DataOptions(data=file)))).inputs
    if traits.similarity and prompt is not None:
        return TextInputs(folder, traits)(prompt)
    if traits.inputs[0] != "input_ids":
        if file is None:
            raise InputError(f"This model's task is {traits.task}, which takes no text. Give --input FILE.")
        modality = modality_for(folder, traits)
        return modality.prepare(modality.read(file), file)
    text = read_whole(file) if file is not None else prompt or ""
    encoder = SentenceEncoder(folder, traits, DataOptions())
    texts = text.strip().split("\t", 1) if traits.takes_pairs else [text.strip()]
    inputs, is_text, cut = encoder.encode(*texts)
    if not is_text.any():
        raise InputError("The input holds no text.")
    if cut:
        warn(f"The input was cut to the model's {encoder.window:,} tokens.")
    return inputs
