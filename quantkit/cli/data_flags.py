"""The flags of the commands that read data: one for each field of `DataOptions`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from quantkit.cli.flags import flag_group


def _data_flags(
    data: Annotated[str | None, Option(metavar="FILE", help="Your data. By default, a small built-in sample.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Take only the first windows or rows.")] = None,
    window: Annotated[int | None, Option(metavar="N", help="Tokens in a window: 512, or the model's limit.")] = None,
    min_context: Annotated[int, Option(metavar="N", help="Leave each window's first predictions unscored.")] = 0,
) -> None: ...


with_data_flags = flag_group(_data_flags, into="data_options")
