"""`quantkit run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from quantkit.cli import flags, terminal


@flags.with_voice
@flags.with_naming
def command(
    model: flags.ModelArgument,
    *,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue, classify or embed.")] = None,
    file: Annotated[Path | None, Option("--input", metavar="FILE", help="A text, an image, a clip or an .npz.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the text as a message, through the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="128, or as many as fit.")] = None,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from the likeliest N tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int, Option(metavar="N", help="For sampling.")] = 0,
    naming: dict[str, Any],
    backend: flags.Backend = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Run a float or quantized model on one input."""
    from quantkit.workflows.run import run

    result = run(
        model,
        prompt,
        file=file,
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        backend=backend,
        threads=threads,
        on_text=lambda text: None if as_json else terminal.show(text, end=""),
        **naming,
    )
    if as_json:
        terminal.show_json(result)
    else:
        terminal.show()
