"""Next-token prediction: perplexity, KL divergence and top-1 agreement."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from quantkit.backends.protocol import LogitComparison
from quantkit.data.samples import DECODER_IDS
from quantkit.evaluation.accumulators import Accumulators
from quantkit.evaluation.metrics import ERROR, LOG_RATIO, Metric
from quantkit.evaluation.tasks.base import Scores
from quantkit.evaluation.tasks.logits import LOGIT_METRICS, mean_over_units, unit_totals
from quantkit.evaluation.tasks.tokens import TokenTask
from quantkit.evaluation.unit_errors import ErrorsByMetric


class CausalLM(TokenTask):
    name = "causal-lm"
    capability = "log-likelihood"
    metrics = LOGIT_METRICS | {"perplexity_ratio": Metric("quantized perplexity over float", LOG_RATIO, unchanged=1)}
    figures: ClassVar[dict[str, Metric]] = {"perplexity": Metric("the exponential of the mean next-token loss", ERROR)}
    predicts = "next token"
    label_shift = 1

    def errors(self, compared: LogitComparison, counts: np.ndarray) -> ErrorsByMetric:
        with np.errstate(invalid="ignore"):
            loss_change = unit_totals(compared.actual_loss - compared.expected_loss, counts)
        return super().errors(compared, counts) | {"perplexity_ratio": loss_change}

    def accumulators(self, compared: LogitComparison, counts: np.ndarray) -> Accumulators:
        with np.errstate(invalid="ignore"):
            return super().accumulators(compared, counts) | {
                "float_loss": mean_over_units(compared.expected_loss, counts),
                "quantized_loss": mean_over_units(compared.actual_loss, counts),
                "loss_change": mean_over_units(compared.actual_loss - compared.expected_loss, counts),
            }

    def summarize(self, accumulated: Accumulators) -> Scores:
        scores, ratio = super().summarize(accumulated), accumulated["loss_change"].estimate(signed=True).map(_exp)
        return replace(
            scores,
            original={"perplexity": _exp(accumulated["float_loss"].value)},
            quantized={"perplexity": _exp(accumulated["quantized_loss"].value)},
            metrics=scores.metrics | {"perplexity_ratio": ratio},
            sentence=f"{scores.sentence}, and its perplexity is {abs(ratio.value - 1):.2%} "
            f"{'higher' if ratio.value >= 1 else 'lower'}, {ratio.significance(1)}",
        )


class Seq2SeqLM(CausalLM):
    """An encoder-decoder's prediction of each token of the target, or of the float model's own output."""

    name = output_kind = "seq2seq-lm"
    capability, tokens_input = "generation", DECODER_IDS


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
