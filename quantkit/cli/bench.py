"""`quantkit bench`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from quantkit.base.words import counted
from quantkit.cli import flags, terminal

EPILOG = """
Example:
  quantkit bench my-model-int8 --tokens 32 --new-tokens 16
"""


def _benchmark(
    preset: Annotated[str | None, Option(metavar="plain|fast|accurate", help="How to quantize a float MODEL.")] = None,
    batch_size: flags.BatchSize = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="Tokens in a prompt (512) or an encoder's text (128).")
    ] = None,
    new_tokens: Annotated[int, Option(metavar="N", help="Tokens to decode.")] = 128,
    repeats: Annotated[int, Option(metavar="N", help="Timed runs, of which the median is shown.")] = 5,
    profile: Annotated[bool, Option("--profile", help="Also show the time by operation.")] = False,
    data: Annotated[str | None, Option(metavar="FILE", help="Time this file's first image, clip or array.")] = None,
) -> None:
    """Benchmark"""


@flags.with_groups(_benchmark, flags.against, flags.loading, flags.adapter, flags.local_execution)
def command(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A quantized model, or a float one to quantize first.")
    ] = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Compare a quantized model's speed with its float model's."""
    from quantkit.workflows.bench import bench

    found = bench(model, **options)
    if as_json:
        terminal.show_json(found)
        return
    ran = found["environment"]
    threads_used = counted(ran["threads"], "thread")
    elsewhere = "" if found["runtime"] == "quantkit" else f" in {found['runtime']}, beside its float model"
    terminal.show(f"{found['model']}{elsewhere} on the {ran['backend']} backend ({ran['kernels']}, {threads_used})\n")
    rows = [
        (one["name"], one["unit"], f"{one['float']:,.1f}", f"{one['quantized']:,.1f}", f"{one['speedup']:.2f}x")
        for one in found["results"]
    ]
    terminal.show_table(("work", "unit", "float", "quantized", "speed-up"), rows, left=2)
    for one in found["results"]:
        for side, operations in one.get("profile", {}).items():
            terminal.show()
            terminal.show_table(
                (f"{side}: {one['name']}", "calls", "ms", "share"),
                [
                    (op["operation"], op["calls"], f"{op['seconds'] * 1e3:.1f}", f"{op['share']:.1%}")
                    for op in operations
                ],
            )
