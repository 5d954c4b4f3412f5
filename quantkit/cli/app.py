"""The commands, and how a failure becomes a message and an exit status."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from quantkit.base.errors import BAD_INPUT, INTERRUPTED, OTHER_FAILURE, explain
from quantkit.cli import terminal
from quantkit.cli.help import MainCommand, Subcommand
from quantkit.version import __version__

# Each is a module here, with a function `command` and an `EPILOG` that ends its help.
COMMANDS = ("quantize", "eval", "diagnose", "search", "compare", "export", "inspect", "run", "bench", "batch", "info")
EPILOG = """
Examples:
  quantkit quantize HuggingFaceTB/SmolLM2-135M-Instruct
  quantkit eval
  quantkit quantize --help
"""


def _main_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")] = False,
) -> None:
    """Quantize safetensors models to int8 or int4, run them, and measure the accuracy lost."""
    if version or context.invoked_subcommand is None:
        terminal.show(f"quantkit {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else BAD_INPUT)


def application(arguments: Sequence[str] = ()) -> typer.Typer:
    """Build the Typer app. If `arguments` name a command, only that one is loaded, which starts faster."""
    app = typer.Typer(
        cls=MainCommand,
        epilog=EPILOG,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(invoke_without_command=True)(_main_command)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = importlib.import_module(f"quantkit.cli.{name}")
        summary = module.command.__doc__.partition(". ")[0].rstrip(".") + "."
        app.command(name, cls=Subcommand, short_help=summary, epilog=module.EPILOG)(module.command)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    terminal.json_truncated.clear()
    try:
        command = typer.main.get_command(application(arguments))
        with command.make_context("quantkit", list(arguments)) as context:
            command.invoke(context)
        terminal.show(end="")  # flushes what a user's own code printed
    except typer.Exit as end:
        return end.exit_code
    except KeyboardInterrupt:
        terminal.say("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        terminal.discard(sys.stdout)
        return OTHER_FAILURE
    except Exception as error:
        if "--debug" in arguments:
            terminal.write_stderr(traceback.format_exc())
        message, status = _explain(error)
        terminal.say(f"error: {message}")
        return status
    return OTHER_FAILURE if terminal.json_truncated.is_set() else 0


def _explain(error: Exception) -> tuple[str, int]:
    if hasattr(error, "format_message"):  # a usage error, whose class Typer does not export
        message = error.format_message()
        return f"{message}{'' if message.endswith(('.', '?', ')')) else '.'} See --help.", BAD_INPUT
    return explain(error)


def main() -> NoReturn:
    terminal.open_standard_streams()
    # CI runners cancel a job with SIGTERM, and a partial output should be cleared away then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Our own pools do the threading, and BLAS would start and spin one of its own on import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(*gc.get_threshold()[:2], 100)  # by default, the imports alone trigger a full collection
    status = run(sys.argv[1:])
    if status == INTERRUPTED:
        os._exit(status)  # without waiting for threads that are still downloading or computing
    terminal.write_stderr("")  # A library may have left text there that can no longer be written.
    gc.freeze()  # skips a garbage collection over every module at exit
    sys.exit(status)
