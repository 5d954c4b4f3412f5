"""The flags that several commands share.

A flag group is an empty function. Its parameters are the flags, named as the workflows' keywords, and its docstring is
their title in --help. Groups with the same title are listed together.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from typer import Argument, Option

from quantkit.base import mapped_files
from quantkit.cli import terminal

Command = Callable[..., None]

ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A Hugging Face model id, a folder, a .safetensors or .onnx file, or a shard index."
    ),
]
QuantizedArgument = Annotated[
    str | None,
    Argument(metavar="[QUANTIZED]", help="A quantized model. By default, the one in this folder.", show_default=False),
]
Revision = Annotated[str | None, Option(metavar="REF", help="The branch, tag or commit of a Hugging Face model.")]
Config = Annotated[str | None, Option(metavar="FOLDER|ID", help="Take a missing config or tokenizer from this model.")]
Modelfile = Annotated[bool, Option("--modelfile", help="For GGUF: also write NAME.Modelfile, for Ollama.")]
Force = Annotated[bool, Option("--force", help="Overwrite an earlier output of quantkit.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. By default, all available cores.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Samples in a batch.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def loading(
    revision: Revision = None,
    config: Config = None,
    architecture: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your own model: a torch module, or one written with quantkit.nn."),
    ] = None,
) -> None:
    """Model loading"""


def adapter(
    adapter: Annotated[
        list[str] | None, Option(metavar="PATH|ID", help="A LoRA adapter to merge into the float model.")
    ] = None,
) -> None:
    """Model loading"""


def against(
    against: Annotated[
        str | None, Option(metavar="FLOAT", help="The float model. By default, the one that was quantized.")
    ] = None,
) -> None:
    """Model loading"""


def local_execution(
    backend: Annotated[
        str, Option(metavar="auto|reference|native|cuda", help="NumPy (reference), the CPU kernels (native) or a GPU.")
    ] = "auto",
    threads: Threads = None,
) -> None:
    """Execution"""


def large_models(
    max_memory: Annotated[
        str | None, Option(metavar="8GB", help="Stay within this much RAM, by running one block of layers at a time.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the work over this Dask scheduler's workers.")
    ] = None,
) -> None:
    """Execution"""


def output(
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="The folder, or the .safetensors file, to write.")
    ] = None,
    force: Force = False,
) -> None:
    """Output"""


def _logging(
    quiet: Annotated[bool, Option("--quiet", "-q", help="Hide progress and notes. Warnings still show.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show a traceback with an error.")] = False,
) -> None:
    """General"""


def with_groups(*groups: Command) -> Callable[[Command], Command]:
    """Add flag groups to a command, and --quiet and --debug. Its `**options` receives the flags that the user set."""
    added = {flag.name: _titled(flag, group) for group in (*groups, _logging) for flag in _parameters(group)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(quiet: bool, debug: bool, **values: Any) -> None:
            unset = [name for name in added.keys() & values.keys() if values[name] == added[name].default]
            mapped_files.exit_on_truncation()
            with terminal.reporting(quiet):
                command(**{name: value for name, value in values.items() if name not in unset})

        own = [parameter for parameter in _parameters(command) if parameter.kind != parameter.VAR_KEYWORD]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *added.values())]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate


def _parameters(function: Command) -> list[inspect.Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())


def _titled(flag: inspect.Parameter, group: Command) -> inspect.Parameter:
    kind, option = get_args(flag.annotation)
    option = copy.copy(option)
    option.rich_help_panel = group.__doc__
    return flag.replace(annotation=Annotated[kind, option])
