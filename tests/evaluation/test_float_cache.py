import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.evaluation.float_cache import FloatCache
from quantkit.evaluation.runners import NetworkRunner
from support.tiny import write_model

ARRAY = np.arange(250, dtype=np.float32).reshape(10, 25)


@pytest.fixture
def runs(monkeypatch):
    """Grows by one for each batch that a float network runs."""
    counted, outputs = [], NetworkRunner.outputs

    def counting(self, ops, batches, advance):
        counted.extend(batches if self.network.head.source.scheme is None else [])
        return outputs(self, ops, batches, advance)

    monkeypatch.setattr(NetworkRunner, "outputs", counting)
    return counted


def test_a_warm_run_skips_the_float_model_and_has_the_same_figures(tmp_path, runs):
    source = write_model("llama", tmp_path / "float")
    model = quantkit.quantize(source, tmp_path / "q")

    def evaluate(model=model, **options):
        runs.clear()
        settings = {"limit": 2, "window": 128, "batch_size": 1, "backend": "reference"} | options
        return quantkit.evaluate(model, **settings).to_dict(), len(runs)

    cold, count = evaluate()
    assert count == 2
    assert evaluate() == (cold, 0)
    assert evaluate(cache=False) == (cold, 2)
    assert evaluate(limit=3)[1] == 1
    assert evaluate(window=127)[1] == 2
    assert evaluate(quantkit.quantize(source, tmp_path / "channel", granularity="channel"))[1] == 0
    for name, changed in {"weights": {"seed": 1}, "config": {"rms_norm_eps": 0.1}}.items():
        other = write_model("llama", tmp_path / name, **changed)
        assert evaluate(quantkit.quantize(other, tmp_path / f"{name}-q"))[1] == 2

    for entry in Path(os.environ["QUANTKIT_CACHE"]).iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"\xff")
    assert evaluate() == (cold, 2)
    assert evaluate() == (cold, 0)


def test_the_cap_drops_what_was_used_longest_ago(tmp_path):
    (tmp_path / "theirs.txt").write_text("x" * 10_000)
    for age, key in enumerate("abc"):
        FloatCache(tmp_path, 4000).put(key, ARRAY)
        os.utime(tmp_path / f"{key}.qkfloat", (age, age))
    cache = FloatCache(tmp_path, 4000)
    np.testing.assert_array_equal(cache.get("a"), ARRAY)
    cache.put("d", ARRAY)
    assert [key for key in "abcd" if cache.get(key) is not None] == ["a", "c", "d"]
    assert (tmp_path / "theirs.txt").exists()


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = FloatCache(tmp_path, 4000)
    cache.put("a", ARRAY)
    (tmp_path / "a.qkfloat").rename(tmp_path / "b.qkfloat")
    assert cache.get("b") is None


def test_jobs_at_once_see_whole_entries_or_none(tmp_path):
    def job(index):
        cache = FloatCache(tmp_path, 4000)
        cache.put(str(index % 5), ARRAY + index % 5)
        found = cache.get(str(index % 3))
        return found is None or np.array_equal(found, ARRAY + index % 3)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, range(200)))


def test_a_cache_that_cannot_be_written_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = FloatCache(tmp_path / "file" / "cache", 4000)
    cache.put("a", ARRAY)
    assert cache.get("a") is None


def test_a_cap_of_zero_keeps_nothing_and_a_bad_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE_SIZE", "0")
    FloatCache(tmp_path).put("a", np.ones(3))
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("QUANTKIT_CACHE_SIZE", "lots")
    with pytest.raises(quantkit.InputError, match="QUANTKIT_CACHE_SIZE"):
        FloatCache(tmp_path)
