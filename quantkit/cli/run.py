"""`quantkit run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from quantkit.cli import flags, terminal

EPILOG = """
Example:
  quantkit run my-model-int8 --prompt "The capital of France is"
"""


def _input(
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue, classify or embed.")] = None,
    file: Annotated[Path | None, Option("--input", metavar="FILE", help="A text, image, audio or .npz file.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the text as a message, through the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt. It implies --chat.")] = None,
    messages: Annotated[str | None, Option(metavar="FILE.json", help="The conversation so far.")] = None,
    tools: Annotated[str | None, Option(metavar="FILE.json", help="The tools that the model may call.")] = None,
    labels: Annotated[str | None, Option(metavar="NAMES", help="Classes for zero-shot: cat,dog or a file.")] = None,
    against: Annotated[
        str | None,
        Option(metavar="FLOAT", help="For a GGUF file whose config quantkit cannot rebuild: its float model."),
    ] = None,
) -> None:
    """Input"""


def _generation(
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="By default 128, or as many as fit.")] = None,
    temperature: Annotated[float, Option(metavar="T", help="The sampling temperature. 0 is greedy decoding.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from the likeliest N tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int, Option(metavar="N", help="The seed for sampling.")] = 0,
) -> None:
    """Generation"""


@flags.with_groups(_input, _generation, flags.loading, flags.adapter, flags.local_execution)
def command(model: flags.ModelArgument, as_json: flags.Json = False, **options: Any) -> None:
    """Run a float or quantized model on one input."""
    from quantkit.workflows.run import run

    result = run(model, on_text=lambda text: None if as_json else terminal.show(text, end=""), **options)
    if as_json:
        terminal.show_json(result)
    else:
        terminal.show()
