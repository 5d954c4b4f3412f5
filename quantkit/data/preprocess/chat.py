"""Applies the model's chat template to conversations. The template is untrusted code, so it runs in a sandbox."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, brief
from quantkit.base.words import common_prefix_length
from quantkit.data.preprocess.chat_templates import chat_templates
from quantkit.data.preprocess.tokenizer import Tokenizer
from quantkit.data.readers.conversations import Message, with_parsed_arguments

_TOOL_ROLES = ("tool", "function", "ipython")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sources = chat_templates(tokenizer.folder)
        self._compiled: dict[str, Callable[[dict[str, Any]], str]] = {}
        if not self._sources:
            raise InputError(f"{tokenizer.folder}: the model has no chat template. Give it plain text instead.")

    def render(self, messages: list[Message], where: str, *, reply: bool = False, tools: object = None) -> str:
        """Apply the template. `reply` is transformers' `add_generation_prompt`."""
        render = self._template("tool_use" if tools is not None and "tool_use" in self._sources else "default")
        variables = {"messages": messages, "add_generation_prompt": reply, "tools": tools}
        try:
            return render(self._tokenizer.special | variables)
        except Exception as error:
            raise InputError(f"{where}: the model's chat template failed ({brief(str(error), 160)}).") from error

    def adapt(self, messages: list[Message], where: str, tools: object) -> list[Message]:
        """Convert tool-call arguments to the form that the template takes, and drop an EOS that it would repeat."""
        parsed = with_parsed_arguments(messages, where)
        if parsed != messages and self._try(parsed, tools) is not None:  # DeepSeek's templates take only text.
            messages = parsed
        eos = self._tokenizer.special.get("eos_token")
        if not eos or not any(message["content"].rstrip().endswith(eos) for message in messages):
            return messages
        if not re.search(rf"{re.escape(eos)}\s*{re.escape(eos)}", self.render(messages, where, tools=tools)):
            return messages
        return [m | {"content": re.sub(rf"{re.escape(eos)}\s*\Z", "", m["content"])} for m in messages]

    def ignored(self, messages: list[Message], where: str, tools: list[Any] | None) -> dict[str, int]:
        """Count the tools, tool calls, tool results and system messages that the template does not render."""
        kinds: dict[str, tuple[int, list[Message], object]] = {
            "tools": (len(tools or ()), messages, []),
            "tool calls": (
                sum(len(message.get("tool_calls", ())) for message in messages),
                [{k: v for k, v in m.items() if k not in ("tool_calls", "function_call")} for m in messages],
                tools,
            ),
        }
        for kind, roles in (("tool results", _TOOL_ROLES), ("system messages", ("system", "developer"))):
            changed = [m | {"content": m["content"] + "."} if m["role"] in roles else m for m in messages]
            kinds[kind] = sum(message["role"] in roles for message in messages), changed, tools
        text = self.render(messages, where, tools=tools)
        return {kind: n for kind, (n, turns, offered) in kinds.items() if n and self._try(turns, offered) == text}

    def encode(self, messages: list[Message], where: str, tools: object, window: int) -> tuple[list[int], np.ndarray]:
        """The conversation's tokens, at most one past `window`, and which of them the assistant wrote."""
        text = self.render(messages, where, tools=tools)
        return _mark_spans(self._tokenizer, text, self._replies(text, messages, where, tools), window)

    def _template(self, name: str) -> Callable[[dict[str, Any]], str]:
        from quantkit.data.preprocess import sandbox  # Jinja is slow to import.

        folder = self._tokenizer.folder
        if name not in self._sources:
            raise InputError(f"{folder}: none of its chat templates, {brief(sorted(self._sources))}, is the default.")
        if name not in self._compiled:
            try:
                self._compiled[name] = partial(sandbox.render, sandbox.compile_template(self._sources[name]))
            except Exception as error:
                raise InputError(f"{folder}: the {name} chat template is not valid ({brief(str(error))}).") from error
        return self._compiled[name]

    def _try(self, messages: list[Message], tools: object) -> str | None:
        try:
            return self.render(messages, "", tools=tools)
        except InputError:
            return None

    def _replies(self, text: str, messages: list[Message], where: str, tools: object) -> Iterator[tuple[int, int]]:
        end = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                start, end = self._span(text, messages[: index + 1], end, where, tools)
                if all(message.get(key) not in (0, False) for key in ("weight", "train", "training")):
                    yield start, end

    def _span(self, text: str, messages: list[Message], after: int, where: str, tools: object) -> tuple[int, int]:
        """The span in `text` of the last message, which is the assistant's, including its end-of-turn token."""
        before = self.render(messages[:-1], where, reply=True, tools=tools)
        through = self.render(messages, where, tools=tools).rstrip()
        start = common_prefix_length(before, text)
        if text.startswith(through) and start >= len(before.rstrip()):
            return start, len(through)
        # Some templates write a turn differently once others follow it, as when they drop its reasoning.
        content = messages[-1]["content"].rpartition("</think>")[2].strip()
        start = text.find(content, max(start, after))
        if start < 0:
            raise InputError(f"{where}: the chat template rewrites the assistant's text, so it cannot be scored apart.")
        if messages[-1].get("tool_calls"):  # The calls follow the content, and the turn's last token ends them.
            mark = self._tokenizer.decode(self._tokenizer.encode(through[-100:], False)[-1:], True)
            if (end := text.find(mark, start + len(content))) >= 0:
                return start, end + len(mark)
        ending = through.rpartition(content)[2] if content else ""
        end = start + len(content)
        return start, end + len(ending) * text.startswith(ending, end)


def encode_segments(
    tokenizer: Tokenizer, segments: list[tuple[str, bool]], window: int
) -> tuple[list[int], np.ndarray]:
    """Like `ChatTemplate.encode`, for text that is already formatted. A BOS is added only if it has none."""
    text, spans = "", []
    for segment, is_scored in segments:
        spans += [(len(text), len(text) + len(segment))] * is_scored
        text += segment
    ids, scored = _mark_spans(tokenizer, text, spans, window)
    prefix = [] if ids[: len(tokenizer.prefix)] == tokenizer.prefix else tokenizer.prefix
    return prefix + ids, np.concatenate([np.zeros(len(prefix), bool), scored])


def _mark_spans(
    tokenizer: Tokenizer, text: str, spans: Iterable[tuple[int, int]], window: int
) -> tuple[list[int], np.ndarray]:
    ids, scored = tokenizer.first_tokens(text, window + 1), np.zeros(window + 1, bool)
    for span in spans:
        first, last = (common_prefix_length(tokenizer.first_tokens(text[:at], window + 1), ids) for at in span)
        scored[first:last] = True
        if last >= window:
            break
    return ids, scored[: len(ids)]
