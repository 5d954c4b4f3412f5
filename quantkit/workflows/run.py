"""`quantkit run`: one input through one model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures.generation import Sampling
from quantkit.architectures.registry import Factory
from quantkit.base import limits
from quantkit.base.documents import read_text
from quantkit.base.errors import InputError, warn
from quantkit.base.paths import user_path
from quantkit.data import DataOptions, load_tokenizer, prompt_tokens, single_input
from quantkit.data.preprocess.tool_calls import calls_in_text
from quantkit.data.prompt import chat_tokens, read_conversation
from quantkit.data.readers.conversations import Message
from quantkit.data.readers.text import argument_text
from quantkit.evaluation.result import json_ready
from quantkit.evaluation.tasks import task_for
from quantkit.workflows.evaluate import environment
from quantkit.workflows.load import open_model, runnable_model
from quantkit.workflows.model import continue_text
from quantkit.workflows.options import LoadOptions


def run(
    model: str | Path,
    prompt: str | None = None,
    *,
    file: str | Path | None = None,
    chat: bool = False,
    system: str | None = None,
    messages: str | Path | list[Message] | None = None,
    tools: str | Path | list[Any] | None = None,
    labels: str | Path | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    against: str | Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    on_text: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """Run a model on one input, and return the result as JSON values. `on_text` receives its text as a stream.

    `messages` is a conversation so far, and `tools` those that the model may call: each a list, or a JSON file.
    """
    chat = chat or any(each is not None for each in (system, messages, tools))
    if (prompt is not None) + (file is not None) not in ((0, 1) if messages is not None else (1,)):
        raise InputError("Give either --prompt TEXT or --input FILE.")
    prompt = prompt and argument_text("--prompt", prompt)
    path, sampling = None if file is None else user_path(file), Sampling(temperature, seed, top_k, top_p)
    loaded = open_model(
        model,
        LoadOptions(revision, config, architecture, adapter),
        DataOptions(path if path and path.suffix.lower() == ".npz" else None),
        against,
    )
    runnable, traits, folder = runnable_model(loaded, backend, threads), loaded.network.traits, loaded.folder
    if labels is not None:
        if path is None:
            raise InputError("--labels classifies an image. Give it with --input FILE.")
        on_text((result := runnable.predict(path, labels=labels))["text"])
    elif traits.is_causal_lm:
        text = read_text(path, limits.LINE_BYTES) if path else prompt
        turns, offered = read_conversation(text, system and argument_text("--system", system), messages, tools)
        ids = chat_tokens(folder, turns, offered) if chat else prompt_tokens(folder, str(text))
        result = continue_text(folder, runnable, {"input_ids": np.array(ids)}, max_new_tokens, sampling, on_text)
        if offered:
            calls = calls_in_text(load_tokenizer(folder).decode(result["tokens"], special_tokens=True))
            result["tool_calls"] = [call._asdict() for call in calls]
    elif chat:
        raise InputError(
            f"--chat is for causal language models, as are --system, --messages and --tools. This model's task is "
            f"{traits.task}."
        )
    elif traits.decoding:
        result = continue_text(
            folder, runnable, single_input(folder, traits, prompt, path), max_new_tokens, sampling, on_text
        )
    else:
        inputs = single_input(folder, traits, prompt, path)
        output = runnable.run_samples([inputs])[0]
        if not all(np.isfinite(each).all() for each in (output.values() if isinstance(output, dict) else [output])):
            warn("The model's output holds NaN or infinite values, so its answer means nothing.")
        result = task_for(traits, folder).predict(inputs, output)
        on_text(result["text"])
    return dict(json_ready({"task": traits.task, **result, "environment": environment(runnable.backend)}))
