"""`quantkit compare`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Exit, Option

from quantkit.cli import data_flags, flags, terminal
from quantkit.cli.eval import Reports, Requirements, print_if_unsaved

EPILOG = """
Example:
  quantkit compare my-model-int8 small --data train.txt --data test.txt --report comparison.html
"""


def _data_sets(
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="A data set, as `eval` takes it. May be repeated.")
    ] = None,
) -> None:
    """Data"""


def _evaluation(
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="One for all the data sets, or one for each, in their order.")
    ] = None,
    require: Requirements = None,
    report: Reports = None,
) -> None:
    """Evaluation"""


def _execution(batch_size: flags.BatchSize = None) -> None:
    """Execution"""


@flags.with_groups(
    _evaluation,
    data_flags.data,
    _data_sets,
    data_flags.data_format,
    data_flags.task,
    flags.against,
    flags.loading,
    flags.adapter,
    flags.local_execution,
    flags.large_models,
    _execution,
)
def command(
    models: Annotated[list[str], Argument(metavar="MODELS...", help="Quantized models, ours or other tools'.")],
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Measure several quantized models of one float model, and say which differences are real."""
    from quantkit.workflows.compare import compare

    show = terminal.show_json if as_json else _show
    with print_if_unsaved(show):
        result = compare(models, **options)
    show(result.to_dict())
    if not result.passed:
        raise Exit(1)


def _show(document: dict[str, Any]) -> None:
    from quantkit.report import comparison, jobs

    terminal.show_table(*comparison.table(document), left=2)
    terminal.show()
    terminal.show_line(comparison.LEGEND)
    for data_set in document["data_sets"]:
        terminal.show_line(comparison.summary(data_set))
    for entry in jobs.entries(document):
        for fault in jobs.faults(entry):
            terminal.show_line(f"FAIL {entry['name']}: {fault}", "red")
