"""Finds the tool calls in a model's answer, in the forms that chat templates teach."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from quantkit.data.readers.conversations import Message, with_parsed_arguments

_JSON_START = re.compile(r"\{")
_NAME_BEFORE = re.compile(r"(?:functions\.([\w.-]+)[^{}]*|(?<![\w.-])([\w.-]+)\[ARGS\])\Z")  # gpt-oss; Mistral
_XML_CALL = re.compile(r"<function=([^<>]+)>(.*?)</function>", re.DOTALL)  # Qwen3.5; Llama 3.1's has JSON inside
_XML_ARGUMENT = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: Any


def calls_in_text(text: str) -> list[ToolCall]:
    """`text` still has its special tokens. A call whose JSON does not parse is not found."""
    text, calls = text.rpartition("</think>")[2], []
    for name, body in _XML_CALL.findall(text):
        pairs = _XML_ARGUMENT.findall(body)
        calls.append(
            ToolCall(name, {key: _value(value) for key, value in pairs} if pairs else _value(body.strip() or "{}"))
        )
    if calls:
        return calls
    for start, value in _objects(text):
        if named := _NAME_BEFORE.search(text[max(start - 200, 0) : start]):
            calls.append(ToolCall(named[1] or named[2], value))
        elif call := _call(value):
            calls.append(call)
    return calls


def calls_of_message(message: Message, where: str) -> list[ToolCall]:
    if "tool_calls" not in message:
        return calls_in_text(message["content"])
    return list(filter(None, map(_call, with_parsed_arguments([message], where)[0]["tool_calls"])))


def are_valid(calls: list[ToolCall], tools: list[dict[str, Any]] | None) -> bool:
    """Whether there is a call, and each names one of the tools and has that tool's required arguments."""
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools or ()]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}

    def fits(call: ToolCall) -> bool:
        schema = schemas.get(call.name)
        required = schema.get("required") if isinstance(schema, dict) else None
        is_offered = isinstance(call.arguments, dict) and (call.name in schemas or not schemas)
        return is_offered and all(
            str(name) in call.arguments for name in (required if isinstance(required, list) else ())
        )

    return bool(calls) and all(map(fits, calls))


def are_same(first: list[ToolCall], second: list[ToolCall]) -> bool:
    """Parallel calls may come in any order."""
    return len(first) == len(second) and all(first.count(call) == second.count(call) for call in first)


def _call(value: dict[str, Any]) -> ToolCall | None:
    value = value["function"] if isinstance(value.get("function"), dict) else value
    arguments = value.get("arguments", value.get("parameters", {} if value.keys() == {"name"} else None))
    if not isinstance(value.get("name"), str) or arguments is None:
        return None
    return ToolCall(value["name"], _value(arguments) if isinstance(arguments, str) else arguments)


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each outermost JSON object that parses, and where it starts."""
    decoder, end = json.JSONDecoder(), 0
    for start in (match.start() for match in _JSON_START.finditer(text)):
        if start >= end:
            with contextlib.suppress(ValueError, RecursionError):
                value, end = decoder.raw_decode(text, start)
                yield start, value


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
