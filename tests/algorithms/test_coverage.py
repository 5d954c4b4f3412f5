import numpy as np
import pytest
from PIL import Image

from support import tiny
from support.calibrating import token_rows

STATIC, GPTQ, FAST = ["--activations", "static"], ["--preset", "accurate"], ["--preset", "fast"]


@pytest.fixture
def warning(cli, tmp_path):
    """The warning of thin data that quantizing draws, or an empty string."""

    def quantize(kind, *flags):
        outcome = cli("quantize", tiny.write_model(kind, tmp_path / "float"), "--threads", 1, "--force", *flags)
        assert outcome.status == 0, outcome.err
        return "".join(line for line in outcome.err.splitlines() if line.startswith("warning: Calibration has"))

    return quantize


@pytest.mark.parametrize("kind", ["llama", "bert-embeddings"])
@pytest.mark.parametrize("copies", [1, 300])
@pytest.mark.parametrize(("flags", "needed"), [(STATIC, 250), (GPTQ, 500), (FAST, 50)])
def test_one_sentence_is_too_little_however_often_it_comes(warning, tmp_path, kind, copies, flags, needed):
    (tmp_path / "thin.txt").write_text("Hello there.\n" * copies)
    assert f"at least {needed} tokens" in warning(kind, *flags, "--data", "thin.txt", "--own-text", 0)


def test_the_tokens_are_counted_and_a_limit_is_blamed(warning, tmp_path):
    flags = (*GPTQ, "--data", token_rows(tmp_path / "rows.npz", 40, 16), "--own-text", 0)
    thin = warning("llama", *flags, "--limit", 31)
    assert "has 496 tokens" in thin and "larger --limit" in thin
    assert not warning("llama", *flags)


@pytest.mark.parametrize("kind", ["llama", "bert-embeddings", "bert-reranker", "resnet", "wav2vec2"])
def test_the_built_in_samples_are_enough(warning, kind):
    assert not warning(kind, *GPTQ)


def test_blank_images_and_copies_do_not_count(warning, tmp_path):
    (folder := tmp_path / "images").mkdir()
    pictures = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    for index in range(6):
        Image.new("RGB", (40, 40), (40 * index,) * 3).save(folder / f"grey{index}.png")
        Image.fromarray(pictures[0]).save(folder / f"copy{index}.png")
    thin = warning("resnet", *FAST, "--data", folder)
    assert "has 1 image," in thin and "at least 4 images" in thin
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"copy{index}.png")
    assert not warning("resnet", *FAST, "--data", folder)


def test_silence_does_not_count(warning, tmp_path):
    np.savez(tmp_path / "quiet.npz", input_values=np.zeros((1, 96_000), np.float32))
    assert "0 seconds" in warning("wav2vec2", *STATIC, "--data", "quiet.npz")


def test_a_search_counts_the_part_that_it_calibrates_on(cli, tmp_path):
    model, data = tiny.write_model("llama", tmp_path / "float"), token_rows(tmp_path / "rows.npz", 16, 32)
    said = cli("search", model, "--max-size", "1MB", "--data", data, "--threads", 1).err
    assert "has 288 tokens" in said and "9 of the 16 windows" in said
