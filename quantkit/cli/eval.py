"""`quantkit eval`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Exit, Option

from quantkit.cli import flags, terminal
from quantkit.cli.data_flags import with_data_flags


@flags.with_voice
@with_data_flags
def command(
    *,
    model: flags.QuantizedArgument = None,
    against: flags.Against = None,
    data_options: dict[str, Any],
    require: flags.Require = None,
    batch_size: flags.BatchSize = None,
    cache: Annotated[bool, Option("--cache/--no-cache", help="Reuse and keep the float model's outputs.")] = True,
    revision: flags.Revision = None,
    config: flags.Config = None,
    architecture: flags.Architecture = None,
    backend: flags.Backend = "auto",
    threads: flags.Threads = None,
    max_memory: flags.MaxMemory = None,
    as_json: flags.Json = False,
) -> None:
    """Measure what quantizing cost, against the float model."""
    from quantkit.workflows.evaluate import evaluate

    result = evaluate(
        model,
        against=against,
        require=require or (),
        batch_size=batch_size,
        cache=cache,
        revision=revision,
        config=config,
        architecture=architecture,
        backend=backend,
        threads=threads,
        max_memory=max_memory,
        **data_options,
    )
    (terminal.show_json if as_json else show_report)(result.to_dict())
    if not result.passed:
        raise Exit(1)


def show_report(report: dict[str, Any]) -> None:
    from quantkit.report import text

    measured = report["task"] != "weights"
    terminal.show(terminal.harmless(text.heading(report) if measured else report["summary"], one_line=True) + "\n")
    terminal.show_table(("", "float", "quantized"), text.side_rows(report))
    terminal.show()
    terminal.show_table(("metric", "value", "95% interval"), text.metric_rows(report))
    terminal.show()
    if measured:
        terminal.show(report["summary"])
        terminal.show(text.ran_on(report))
    else:
        terminal.show_table(
            ("layer", "scheme", "weight signal to noise", "largest error"), text.layer_rows(report), left=2
        )
    for check in report["gate"]["checks"]:
        terminal.show(text.check_line(check))
