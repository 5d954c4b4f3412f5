"""Each built-in family through the presets, `diagnose`, `search` and `run`."""

import pytest

import quantkit
from quantkit.checkpoint import open_checkpoint
from support import tiny, tiny_decoders
from support.calibrating import main_error

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")

OTHERS = ("llava", "distilbert-answers", "modernbert-masked-lm", "t5", "bart", "bart-classifier", "whisper", "dinov2")


@pytest.mark.parametrize("kind", [*tiny_decoders.DECODERS, *OTHERS, "clip", "siglip"])
def test_fast_diagnose_and_search_work(tmp_path, kind):
    model, options = tiny.write_model(kind, tmp_path / "float"), {"threads": 1, "limit": 4}
    options |= {"window": 32} if kind in (*tiny_decoders.DECODERS, "llava", "t5", "bart") else {}
    coarse, fast = (
        quantkit.quantize(model, tmp_path / name, **options, **settings)
        for name, settings in {"coarse": {"bits": 4}, "fast": {"preset": "fast"}}.items()
    )
    assert 0 < main_error(fast, **options) < (error := main_error(coarse, **options))
    assert quantkit.diagnose(coarse, **options).layers[0].share > 0
    size = open_checkpoint(fast).nbytes
    quantkit.search(model, tmp_path / "found", max_size=size, **options | {"limit": 8})
    assert open_checkpoint(tmp_path / "found").nbytes <= size
    assert main_error(tmp_path / "found", **options) < error
