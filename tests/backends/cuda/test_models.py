"""Whole models on the GPU, beside the reference backend."""

from itertools import islice

import numpy as np
import pytest

import quantkit
from quantkit.data import DataOptions, collate, open_samples
from support.gpu import NEEDS_GPU
from support.tiny import KINDS, write_model

pytestmark = NEEDS_GPU

BACKENDS = ("reference", "cuda")
MEANS = ("kl", "cosine_distance", "perplexity_ratio")


def evaluated(model, backend, **options):
    return quantkit.evaluate(model, backend=backend, limit=24, cache=False, **options).to_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_float_and_weight_only_outputs_are_the_references(kind, tmp_path):
    folder = write_model(kind, tmp_path / "float")
    for model in (folder, quantkit.quantize(folder, tmp_path / "int8", activations="float")):
        cpu, gpu = (quantkit.load(model, backend) for backend in BACKENDS)
        samples = islice(open_samples(folder, cpu.network.traits, DataOptions()), 1 if kind == "wav2vec2" else 3)
        inputs = collate([sample.inputs for sample in samples])
        expected = cpu(**inputs)
        np.testing.assert_allclose(gpu(**inputs), expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kind", KINDS)
def test_eval_agrees_with_the_cpu_within_its_intervals(kind, tmp_path):
    model = quantkit.quantize(write_model(kind, tmp_path / "float"), tmp_path / "int8")
    cpu, gpu, again = (evaluated(model, backend) for backend in (*BACKENDS, "cuda"))
    assert gpu["environment"]["backend"] == "cuda" and gpu["metrics"] == again["metrics"]
    assert gpu["samples"] == cpu["samples"] and gpu["float"] == pytest.approx(cpu["float"], rel=1e-4)
    for name, expected in cpu["metrics"].items():
        actual = gpu["metrics"][name]
        if name in MEANS:
            assert expected["low"] <= actual["value"] <= expected["high"], name
        elif None not in (expected.get("high"), actual.get("high")):  # counts and tails, which one row can move
            assert max(expected["low"], actual["low"]) <= min(expected["high"], actual["high"]), name


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3", "gpt2"])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_replayed_graph_generates_what_a_full_pass_predicts(kind, rows, tmp_path):
    folder = write_model(kind, tmp_path / "float")
    ids = np.random.default_rng(0).integers(3, 200, (rows, 11))
    new = quantkit.load(folder, "cuda").generate(ids, 40)
    logits = quantkit.load(folder, "reference")(input_ids=np.hstack([ids, new]))[:, 10:-1]
    chosen = np.take_along_axis(logits, new[..., None], 2)[..., 0]
    np.testing.assert_allclose(chosen, logits.max(2), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "bert-embeddings", "resnet"])
@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "fast"},
        {"preset": "accurate"},
        {"preset": "accurate", "bits": 4},
        {"preset": "best", "bits": 4},
        {"granularity": "channel", "activations": "static", "calibration": "percentile"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_calibrating_on_the_gpu_is_as_good_as_on_the_cpu(kind, settings, tmp_path):
    folder = write_model(kind, tmp_path / "float")
    models = [quantkit.quantize(folder, tmp_path / name, backend=name, limit=8, **settings) for name in BACKENDS]
    cpu, gpu = (evaluated(model, backend)["metrics"] for model, backend in zip(models, BACKENDS, strict=True))
    name = next(name for name in MEANS if name in cpu)
    assert gpu[name]["value"] == pytest.approx(cpu[name]["value"], rel=0.25)


@pytest.mark.parametrize("scheme", ["Q4_K_M", "IQ4_XS", "FP8", "NVFP4"])
def test_a_named_scheme_is_made_and_measured_as_on_the_cpu(scheme, tmp_path):
    folder = write_model("llama", tmp_path / "float", hidden_size=256, intermediate_size=256)
    options = {"scheme": scheme, "preset": "best", "limit": 4}
    ours, theirs = (quantkit.quantize(folder, tmp_path / name, backend=name, **options) for name in ("cuda", "native"))
    expected = evaluated(theirs, "native")["metrics"]["kl"]["value"]
    for model in (ours, theirs):
        assert evaluated(model, "cuda")["metrics"]["kl"]["value"] == pytest.approx(expected, rel=0.25)


def test_diagnose_ranks_layers_as_on_the_cpu(tmp_path):
    small = quantkit.quantize(write_model("llama", tmp_path / "float", num_hidden_layers=6), tmp_path / "small", bits=4)
    cpu, gpu = ({each.name: each.error for each in quantkit.diagnose(small, backend=name).layers} for name in BACKENDS)
    assert np.median([gpu[name] / cpu[name] for name in cpu]) == pytest.approx(1, abs=0.1)


def test_a_bf16_float_side_is_asked_for_and_stated(cli, tmp_path):
    model = quantkit.quantize(write_model("llama", tmp_path / "float"), tmp_path / "int8")
    flags = ("eval", model, "--backend", "cuda", "--limit", 8, "--json")
    full, narrow = cli(*flags).json, cli(*flags, "--float-precision", "bf16").json
    assert [report["environment"]["float_precision"] for report in (full, narrow)] == ["f32", "bf16"]
    assert "bf16" in " ".join(narrow["warnings"]) and "bf16" not in " ".join(full["warnings"])
    assert narrow["quantized"]["perplexity"] == full["quantized"]["perplexity"]
    assert 0 < abs(narrow["float"]["perplexity"] / full["float"]["perplexity"] - 1) < 0.01
