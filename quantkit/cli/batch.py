"""`quantkit batch`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Exit, Option

from quantkit.cli import flags, terminal
from quantkit.cli.eval import Cache, Reports, shown_if_unsaved


@flags.with_voice
@flags.with_engine
def command(
    jobs: Annotated[list[str], Argument(metavar="JOBS...", help="TOML job files, or folders of them.")],
    *,
    output: Annotated[
        str, Option("--output", "-o", metavar="FOLDER", help="Where each job's model and report are kept.")
    ] = "quantkit-batch",
    report: Reports = None,
    force: Annotated[bool, Option("--force", help="Run unchanged jobs too.")] = False,
    keep_models: Annotated[
        bool, Option("--keep-models/--no-keep-models", help="Without them, the folder is small enough to cache.")
    ] = True,
    cache: Cache = True,
    engine: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Quantize, measure and judge many models. Unchanged jobs are skipped, so a killed batch resumes."""
    from quantkit.workflows.batch import batch

    show = terminal.show_json if as_json else _show
    with shown_if_unsaved(show):
        result = batch(
            jobs,
            output,
            report=report or (),
            force=force,
            keep_models=keep_models,
            cache=cache,
            **engine,
        )
    show(result.to_dict())
    if result.status:
        raise Exit(result.status)


def _show(batch: dict[str, Any]) -> None:
    from quantkit.report import jobs

    skipped = jobs.COLUMNS.index("95% interval")  # too wide for a terminal beside the rest
    columns, *rows = (row[:skipped] + row[skipped + 1 :] for row in (jobs.COLUMNS, *map(jobs.row, batch["jobs"])))
    terminal.show_table(columns, rows, left=3)
    terminal.show()
    for entry in batch["jobs"]:
        for fault in jobs.faults(entry):
            terminal.show_line(f"{jobs.outcome(entry).upper()} {entry['name']}: {fault}", "red")
    terminal.show_line(batch["summary"], "green" if batch["passed"] else "red")
