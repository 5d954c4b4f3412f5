"""`quantkit eval`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Exit, Option

from quantkit.cli import data_flags, flags, terminal

EPILOG = """
Metrics, by task:
  causal-lm             kl, kl_p99, top1_agreement, perplexity_ratio,
                        perplexity
  seq2seq-lm            kl, kl_p99, top1_agreement, perplexity_ratio,
                        perplexity
  multiple-choice       kl, kl_p99, top1_agreement, accuracy_delta, flips,
                        accuracy_norm_delta, accuracy_norm_flips, accuracy,
                        accuracy_norm
  generation            answer_agreement, shared_prefix, tool_call_match_delta,
                        tool_call_match_flips, tool_call_valid_delta,
                        tool_call_valid_flips, exact_match_delta, flips,
                        f1_delta, f1_flips, chrf_delta, chrf_flips,
                        tool_call_match, tool_call_valid, exact_match, f1,
                        chrf, first_divergence
  masked-lm             kl, kl_p99, top1_agreement
  token-classification  kl, kl_p99, top1_agreement, f1_delta, f1_flips,
                        accuracy_delta, accuracy_flips, f1, accuracy
  question-answering    kl, kl_p99, top1_agreement, answer_agreement, f1_delta,
                        f1_flips, exact_match_delta, flips, f1, exact_match
  text-classification   kl, kl_p99, top1_agreement, accuracy_delta, flips,
                        sqnr_db, spearman_delta, f1_delta, f1_flips,
                        f1_macro_delta, rmse_delta, accuracy, spearman, f1,
                        f1_macro, rmse
  embeddings            cosine_distance, neighbour_overlap, sqnr_db,
                        spearman_delta, spearman
  retrieval             cosine_distance, kl, top10_overlap, ndcg_delta,
                        ndcg_flips, ndcg_float_index_delta,
                        ndcg_float_index_flips, recall_delta, recall_flips,
                        recall_float_index_delta, recall_float_index_flips,
                        ndcg, ndcg_float_index, recall, recall_float_index
  image-classification  kl, kl_p99, top1_agreement, accuracy_delta, flips,
                        sqnr_db, spearman_delta, f1_delta, f1_flips,
                        f1_macro_delta, rmse_delta, accuracy, spearman, f1,
                        f1_macro, rmse
  zero-shot-image-classification
                        kl, kl_p99, top1_agreement, accuracy_delta, flips,
                        sqnr_db, spearman_delta, f1_delta, f1_flips,
                        f1_macro_delta, rmse_delta, accuracy, spearman, f1,
                        f1_macro, rmse
  speech-ctc            kl, kl_p99, top1_agreement, transcript_agreement,
                        wer_delta, wer
  speech-seq2seq        kl, kl_p99, top1_agreement, transcript_agreement,
                        wer_delta, wer
  object-detection      relative_error, sqnr_db, cosine_distance,
                        detection_agreement
  tensors               relative_error, sqnr_db, cosine_distance,
                        element_agreement
  classification        kl, kl_p99, top1_agreement, accuracy_delta, flips,
                        sqnr_db, spearman_delta, f1_delta, f1_flips,
                        f1_macro_delta, rmse_delta, accuracy, spearman, f1,
                        f1_macro, rmse
  any                   size_ratio, bytes, bits_per_weight

A mixture of experts also has routing_change.

Examples:
  quantkit eval my-model-int8
  quantkit eval my-model-int8 --data test.txt --require "kl<=0.01" --report r.md
"""


Cache = Annotated[bool, Option("--cache/--no-cache", help="Cache the float model's outputs between runs.")]
Requirements = Annotated[
    list[str] | None,
    Option(metavar='"kl<=0.005"', help="Exit 1 unless this bound on a metric holds. May be repeated."),
]
Reports = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Write a report: .json, .md, .xml (JUnit) or .html. May be repeated."),
]


def _evaluation(
    task: Annotated[
        str | None, Option(metavar="NAME", help="One of the tasks below. By default, the model's own.")
    ] = None,
    require: Requirements = None,
    baseline: Annotated[
        str | None, Option(metavar="OLD.json", help="Exit 1 if the error has risen since this earlier report.")
    ] = None,
    tolerance: Annotated[
        str | None, Option(metavar="5%", help="The rise over the baseline's error that still passes.")
    ] = None,
    report: Reports = None,
    card: Annotated[bool, Option("--card", help="Add the figures to the model card of an export.")] = False,
) -> None:
    """Evaluation"""


def _execution(
    batch_size: flags.BatchSize = None,
    cache: Cache = True,
    float_precision: Annotated[
        str, Option(metavar="f32|bf16", help="On a GPU, the precision of the float model's matmuls.")
    ] = "f32",
) -> None:
    """Execution"""


@flags.with_groups(
    _evaluation,
    data_flags.data,
    data_flags.data_format,
    data_flags.task,
    flags.against,
    flags.loading,
    flags.adapter,
    flags.local_execution,
    flags.large_models,
    _execution,
)
def command(model: flags.QuantizedArgument = None, as_json: flags.Json = False, **options: Any) -> None:
    """Measure a quantized model's accuracy against its float model."""
    from quantkit.workflows.evaluate import evaluate

    show = terminal.show_json if as_json else show_report
    with print_if_unsaved(show):
        result = evaluate(model, **options)
    show(result.to_dict())
    if not result.passed:
        raise Exit(1)


@contextmanager
def print_if_unsaved(show: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Print the results even if a report file cannot be written, as on a full disk."""
    from quantkit.report.files import UnsavedReportError

    try:
        yield
    except UnsavedReportError as error:
        show(error.document)
        raise


def show_report(report: dict[str, Any]) -> None:
    from quantkit.report import text

    measured = text.measured(report)
    if failures := text.failures(report):
        for failure in failures:
            terminal.show_line(failure, "red")
        terminal.show()
    terminal.show_line(text.heading(report) if measured else report["summary"])
    terminal.show()
    terminal.show_table(("", "float", "quantized"), text.per_model_rows(report))
    terminal.show()
    terminal.show_table(text.metric_columns(report), text.metric_rows(report))
    terminal.show()
    if measured:
        terminal.show_line(report["summary"])
        terminal.show_line(text.ran_on(report))
    else:
        terminal.show_table(text.LAYER_COLUMNS, text.layer_rows(report), left=2)
    if checks := report["gate"]["checks"]:
        terminal.show()
        for check in checks:
            terminal.show_line(text.check_line(check), "green" if check["passed"] else "red")
    for note in text.baseline_notes(report):
        terminal.show_line(note)
