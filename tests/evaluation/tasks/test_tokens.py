import math

import numpy as np
import pytest

from quantkit.data import Sample
from support import tiny
from support.scoring import scores

IDS = np.array([40, 41, 42, 43, 44])


def test_a_token_is_predicted_from_the_one_before_it(tmp_path):
    before = np.zeros((5, 320))
    before[[1, 2], [42, 43]] = math.log(319)  # an even chance of the right token
    after = before.copy()
    after[2, 43], after[[0, 3, 4], 7] = 0, 50
    sample = Sample({"input_ids": IDS}, scored=np.array([0, 0, 1, 1, 0], bool))
    result = scores("causal-lm", [sample] * 2, [before] * 2, [after] * 2, tiny.write_model("gpt2", tmp_path))
    assert result.samples == 4
    assert result.original["perplexity"] == pytest.approx(2)
    assert result.quantized["perplexity"] == pytest.approx(math.sqrt(2 * 320))
    assert result.metrics["perplexity_ratio"].value == pytest.approx(math.sqrt(160))
    assert [change > 0 for _, change in result.changed[0]["tokens"]] == [False, False, False, True, False]


@pytest.mark.parametrize("task", ["masked-lm", "token-classification"])
def test_an_encoder_is_scored_on_the_marked_tokens_themselves(tmp_path, task):
    before, after = np.eye(3)[[0, 0, 0, 0, 0]], np.eye(3)[[1, 0, 2, 0, 1]]
    sample = Sample({"input_ids": IDS}, scored=np.array([0, 1, 1, 1, 0], bool))
    result = scores(task, [sample], [before], [after], tiny.write_model("bert", tmp_path), labels=("O", "PER", "LOC"))
    assert (result.samples, result.metrics["top1_agreement"].value) == (3, 2 / 3)
    assert result.changed[0]["quantized"] == ("[CLS]" if task == "masked-lm" else "LOC")
