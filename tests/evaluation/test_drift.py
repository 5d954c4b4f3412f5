import numpy as np
import pytest

import quantkit
from quantkit.architectures.build import build
from quantkit.backends import get_backend
from quantkit.checkpoint import open_checkpoint
from quantkit.evaluation.drift import block_drift
from quantkit.evaluation.weight_error import EXACT_DB
from support.tiny import write_model

BATCHES = [{"input_ids": np.arange(3, 35)[None]}]


@pytest.mark.parametrize("streamed", [False, True])
def test_drift_starts_at_the_first_quantized_block(tmp_path, streamed):
    model = write_model("llama", tmp_path / "float")
    small = quantkit.quantize(model, tmp_path / "small", exclude=["*embed_tokens*", "*layers.0.*"])
    networks = [build(open_checkpoint(path)).network for path in (model, small)]
    first, second = block_drift(*networks, get_backend("reference"), BATCHES, streamed)
    assert first == {"block": 1, "sqnr_db": EXACT_DB}
    assert 30 < second["sqnr_db"] < 60
