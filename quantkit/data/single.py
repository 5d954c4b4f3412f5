"""One input, as `quantkit run` takes it."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.chat import ChatTemplate
from quantkit.data.samples import Inputs
from quantkit.data.tokenizer import load_tokenizer


def prompt_tokens(folder: Path, text: str, chat: bool = False) -> list[int]:
    """What a causal model continues. With `chat`, the text is a user's message in the model's chat template."""
    tokenizer = load_tokenizer(folder)
    if chat:
        messages = [{"role": "user", "content": text}]
        return tokenizer.encode(ChatTemplate(tokenizer).render(messages, str(folder), reply=True), False)
    ids = tokenizer.prefix + tokenizer.encode(text, False)
    if not ids:
        raise InputError("--prompt is empty, and this model needs at least one token to continue from.")
    return ids


def single_input(folder: Path, traits: Traits, prompt: str | None, file: Path | None) -> Inputs:
    raise InputError(f"No data reader for {traits.task} yet.")
