"""`quantkit search`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Exit, Option

from quantkit.base.units import format_size
from quantkit.base.words import counted
from quantkit.cli import data_flags, flags, recipe_flags, terminal

EPILOG = """
Examples:
  quantkit search my-model --data train.txt --require "kl<=0.01"
  quantkit search my-model --data train.txt --max-size 100MB -o small
"""


def _budget(
    require: Annotated[
        list[str] | None,
        Option(
            metavar='"kl<=0.005"',
            help="Find the smallest model that meets this bound on a metric of `eval`. May be repeated.",
        ),
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="100MB", help="Find the most accurate model within this size.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task of `eval` to measure by.")] = None,
) -> None:
    """Budget"""


@flags.with_groups(
    _budget,
    recipe_flags.constraints,
    flags.output,
    data_flags.data,
    data_flags.data_format,
    data_flags.task,
    flags.loading,
    flags.adapter,
    flags.local_execution,
    flags.large_models,
)
def command(model: flags.ModelArgument, as_json: flags.Json = False, **options: Any) -> None:
    """Find the best mixed-precision recipe within a budget. By default it writes the model to ./<name>-mixed/."""
    from quantkit.workflows.search import search

    result = search(model, **options)
    (terminal.show_json if as_json else _show)(result.to_dict())
    if not result.passed:
        raise Exit(1)


def _show(found: dict[str, Any]) -> None:
    from quantkit.report import text

    def amount(part: str) -> str:
        data = found["data"][part]
        return counted(data["units"], data["unit"])

    checks = found["gate"]["checks"]
    metrics = [
        name for index, name in enumerate(found["metrics"]) if not index or name in [c["metric"] for c in checks]
    ]
    metrics = [name for name in metrics if all(name in point["metrics"] for point in found["frontier"])]
    rows = [
        [
            "chosen" * point["chosen"],
            ", ".join(f"{share:.0%} {scheme}" for scheme, share in point["schemes"].items() if share >= 0.005),
            format_size(point["bytes"]),
            *(text.figure(name, point["metrics"][name]) for name in metrics),
        ]
        for point in found["frontier"]
    ]
    terminal.show(f"Size against error, calibrated on {amount('calibration')} and tried on {amount('tuning')} more:\n")
    terminal.show_table(("", "weights", "size", *metrics), rows, left=2)
    terminal.show(f"\nThe chosen model on {amount('confirmation')} that neither calibration nor the search saw:\n")
    terminal.show_table(("metric", "value", "95% interval"), text.metric_rows(found | {"baseline": None}))
    terminal.show()
    for check in checks:
        terminal.show(text.check_line(check))
    lead = "Wrote" if found["gate"]["passed"] else "The budget was not met. The best that was found is"
    terminal.show(
        f"{lead} {found['output']}, {format_size(found['bytes'])}, with its recipe in {found['recipe_file']}."
    )
