"""Preprocesses the single prompt or file that `quantkit run` takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, cast

from quantkit.architectures.traits import Traits
from quantkit.base.documents import read_json
from quantkit.base.errors import InputError, warn
from quantkit.base.paths import user_path
from quantkit.data.media import modality_for
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.readers.conversations import Message, parse_messages, read_tools
from quantkit.data.readers.text import read_whole
from quantkit.data.registry import open_samples
from quantkit.data.samples import Inputs
from quantkit.data.tasks.prompts import Prompter, turn, with_system
from quantkit.data.zero_shot import TextInputs


def prompt_tokens(folder: Path, text: str, chat: bool = False) -> list[int]:
    """Tokenize a prompt for a causal model. With `chat`, it is a user's message in the model's chat template."""
    if chat:
        return chat_tokens(folder, [turn("user", text)])
    if not (ids := Prompter(load_tokenizer(folder), chat=False).tokens(text)):
        raise InputError("--prompt is empty, and this model needs at least one token to continue from.")
    return ids


def chat_tokens(folder: Path, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
    prompter = Prompter(load_tokenizer(folder), chat=True)
    return prompter.tokens(prompter.text(messages, str(folder), tools))


def read_conversation(
    text: str | None, system: str | None, messages: object, tools: object
) -> tuple[list[Message], list[Any] | None]:
    """The messages, with `text` as the user's last, and the tools. A file may also be a request in OpenAI's form."""

    def opened(given: object, key: str) -> tuple[dict[str, Any], str]:
        is_file = isinstance(given, str | os.PathLike)
        value = read_json(user_path(cast(str, given))) if is_file else given
        return value if isinstance(value, dict) and key in value else {key: value}, str(given) if is_file else key

    request, where = opened(messages, "messages")
    turns = [] if messages is None else parse_messages(request["messages"], where)
    turns = with_system(turns + [turn("user", text or "")] * (text is not None), system)
    if not turns or turns[-1]["role"] in ("assistant", "system"):
        raise InputError(f"{where}: does not end with a message to answer. Add one with --prompt.")
    if tools is not None:
        request, where = opened(tools, "tools")
    return turns, read_tools(request.get("tools"), turns, where) or None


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
