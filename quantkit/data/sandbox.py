"""Jinja for a model's own templates. Its sandbox bounds what one can reach; this adds bounds on time and size."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Sized
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quantkit.base import limits

_TODAY = datetime(2025, 1, 1)  # Some templates print the date, and figures must not change overnight.
_STEPS = 2_000_000  # Lines run for one conversation; real templates take hundreds for each message.
_FORMAT_WIDTH = re.compile(r"[%:][^\s%:]{0,20}?(?:\d{6}|\*)")


def compile_template(source: str) -> Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    filters: dict[str, Any] = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _guarded(name, function) for name, function in filters.items()}
    environment.globals.update(raise_exception=_fail, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def render(template: Template, variables: dict[str, Any]) -> str:
    steps = 0

    def watch(frame: FrameType, event: str, value: object) -> Any:
        nonlocal steps
        steps += 1
        if steps > _STEPS:
            _fail("it does not end")
        if event == "return" and isinstance(value, str | list):
            _check_size(len(value))
        return watch

    parts, size, tracer = [], 0, sys.gettrace()
    sys.settrace(watch)
    try:
        for part in template.generate(variables):
            parts.append(part)
            size += len(part)
            _check_size(size)
    finally:
        sys.settrace(tracer)
    return "".join(parts)


class _Generation(Extension):
    """transformers' mark for the assistant's text, which adds nothing to the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call("format", [left])
        else:
            _check_size(_size(left) * _size(right) ** len(operator))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:  # type: ignore[override]
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _check_call(getattr(function, "__name__", ""), [owner, *arguments, *named.values()])
        return super().call(context, function, *arguments, **named)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*arguments: Any, **named: Any) -> Any:
        _check_call(name, [*arguments, *named.values()])
        return function(*arguments, **named)

    return guarded


def _check_call(name: str, values: Iterable[Any]) -> None:
    """Before a call whose result can be far larger than its arguments."""
    values = [value for value in values if isinstance(value, str | list | tuple | range | int)]
    if name == "format" and any(isinstance(value, str) and _FORMAT_WIDTH.search(value) for value in values):
        _fail("it pads a value too far")
    *_, second, largest = sorted([1, 1, *map(_size, values)])
    _check_size(largest * second // 8 if name in ("replace", "join", "indent", "expandtabs") else largest)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else int(abs(value))


def _check_size(size: int) -> None:
    if size > limits.LINE_BYTES:
        _fail(f"it makes more than the limit of {limits.LINE_BYTES:,} characters")


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
