"""Reads prompts or conversations for both models to answer, with the reference answers if the data has them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.chat_templates import chat_templates
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.preprocess.tool_calls import ToolCall, calls_of_message
from quantkit.data.preprocess.windows import choose_window, token_array
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns
from quantkit.data.readers.conversations import Message, holds_messages, parse_messages, read_messages, read_tools
from quantkit.data.readers.records import ColumnLayout
from quantkit.data.readers.tables import Table
from quantkit.data.samples import Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.tasks import prompts
from quantkit.data.tasks.options import TaskOptions
from quantkit.data.tasks.prompts import Prompter, turn
from quantkit.data.tasks.rows import data_path, is_json, reference_texts, table_at

_ROLES = {
    "text": (*names.MESSAGES, *names.SOURCE, "text"),
    "label": (*names.TARGET, "answers", "references", "expected", "expectedoutput", "groundtruth", "label"),
    "pair": names.CONTEXT,
    "system": names.SYSTEM,
    "history": ("history",),
    "tools": ("tools", "functions"),
}
_NEW_TOKENS = 256


@dataclass(frozen=True, eq=False)
class PromptSample(Sample):
    references: tuple[str, ...] = ()
    tools: list[dict[str, Any]] | None = None
    calls: list[ToolCall] | None = None  # those of the reference, where there is one and the row has tools or calls


@dataclass(frozen=True)
class _Request:
    where: str
    messages: list[Message]
    replies: list[Message]  # each is an accepted answer
    tools: list[dict[str, Any]] | None
    is_conversation: bool


def new_tokens(traits: Traits, task: TaskOptions) -> int:
    positions = traits.decoding.max_tokens if traits.decoding else traits.max_tokens
    return task.max_new_tokens or min(_NEW_TOKENS, (positions or 2**31) // 2)


def stop_texts(task: TaskOptions) -> tuple[str, ...]:
    """After shots in plain text, a model goes on to make up another question, behind an empty line."""
    return task.stop or (prompts.BETWEEN_SHOTS,) * bool(task.shots and not task.chat)


def open_prompts(folder: Path, traits: Traits, options: DataOptions, task: TaskOptions) -> SampleStream:
    table = table_at(data_path(options, "generation", "a table of prompts or conversations"), options)
    tokenizer, count = load_tokenizer(folder), new_tokens(traits, task)
    encoder = SentenceEncoder(folder, traits, options) if traits.decoding else None
    window = encoder.window if encoder else choose_window(traits, options, max(prompts.DEFAULT_WINDOW, 2 * count))
    if count >= window and not encoder:
        raise InputError(f"--max-new-tokens {count:,} leaves no room for a prompt in a window of {window:,} tokens.")
    prompters = {chat: Prompter(tokenizer, chat) for chat in (False, True)}

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        shots, requests = prompts.take_shots(partial(_requests, options, task), table, options, task, log)
        examples = []
        for shot in shots:
            if not shot.replies:
                raise InputError(f"{shot.where}: a shot needs its answer.")
            examples += [*(each for each in shot.messages if each["role"] != "system"), shot.replies[0]]
        for request in requests:
            prompter = prompters[task.chat or request.is_conversation]
            if not (prompter.chat or task.template or shots) and chat_templates(folder):
                log.warn("the prompts are continued as plain text. --chat sends them through the chat template.")
            first = int(request.messages[0]["role"] == "system")
            messages = prompts.with_system(
                [*request.messages[:first], *examples, *request.messages[first:]], task.system
            )
            text = prompter.text(messages, request.where, request.tools)
            if encoder:
                inputs, _, is_cut = encoder.encode(text)
            else:
                is_cut = len(ids := prompter.tokens(text)) > window - count
                inputs = {"input_ids": token_array(prompter.last_tokens(ids, window - count), traits, tokenizer)}
            log.truncated += is_cut
            references = tuple(each["content"] for each in request.replies if "tool_calls" not in each)
            has_calls = request.replies and (request.tools or not references)
            calls = calls_of_message(request.replies[0], request.where) if has_calls else None
            log.update_hash(inputs["input_ids"], references, calls)
            display = request.messages[-1]["content"]
            yield PromptSample(
                inputs, display=display, references=references * (not calls), tools=request.tools, calls=calls
            )

    scoring: dict[str, Any] = {"window": window, "shots": task.shots or 0, "chat": task.chat, "max_new_tokens": count}
    scoring |= {"stop": list(stop_texts(task)), "answer_pattern": task.answer_pattern}
    return SampleStream(read, options, "prompt", table.estimate, scoring)


def _requests(options: DataOptions, task: TaskOptions, table: Table, log: ReadLog) -> Iterator[_Request]:
    layout = _layout(table, options, task)
    is_plural = "label" in layout.columns and table.columns[layout.columns["label"]].lower().endswith("s")
    for where, cells in layout.rows(log):
        is_conversation = holds_messages(cells.get("text")) and task.template is None
        prompt = prompts.fill_template(task.template, cells, where) if task.template else cells["text"]
        if names.is_empty(prompt):
            log.skipped["rows with no prompt"] += 1
            continue
        roles = {role: cells.get(role) for role in ("system", "history")}
        messages = read_messages(roles | {"prompt": prompt, "context": cells.get("pair")}, where)
        if task.shots and not (task.template or task.chat or is_conversation):
            messages[-1] = turn("user", f"Question: {messages[-1]['content']}\nAnswer:")
        replies = [messages.pop()] if messages[-1]["role"] == "assistant" else []
        if not any(each["role"] != "system" for each in messages):
            raise InputError(f"{where}: the conversation has no message to answer.")
        if holds_messages(given := cells.get("label")):
            replies = parse_messages(given, where)[-1:]
        elif not names.is_empty(given):
            # JSON text is the very answer that is wanted, unless its column's name says that it lists several.
            is_whole = isinstance(given, str) and is_json(given) and not is_plural
            replies = [
                turn("assistant", text) for text in ([str(given)] if is_whole else reference_texts(given, where))
            ]
        if "label" in cells and not replies:
            log.count("unlabelled")
        replies = [{key: value for key, value in each.items() if value or key != "tool_calls"} for each in replies]
        tools = read_tools(cells.get("tools"), messages, where) or None
        is_conversation = is_conversation or bool(tools) or len(messages) > 2
        if is_conversation and task.shots and not task.chat:
            raise InputError(f"{where}: a conversation, so --shots needs --chat here.")
        yield _Request(where, messages, replies, tools, is_conversation)


def _layout(table: Table, options: DataOptions, task: TaskOptions) -> ColumnLayout:
    columns = Columns(table, options)
    if task.template:
        found = prompts.template_columns(task.template, table)
        found |= columns.by_name({role: _ROLES[role] for role in ("label", "system", "tools")})
    else:
        found = columns.by_name(_ROLES)
        if len(table.columns) == 1 or (len(table.columns) == 2 and not table.named and not found):
            found = dict(zip(("text", "label"), range(len(table.columns)), strict=False))
        if "text" not in found:
            raise columns.unclear("prompts", "--text-column or --template")
    return columns.task_layout(found, "Name it in --template, or if it holds the answers, with --label-column.")
