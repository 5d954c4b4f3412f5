import json

import numpy as np
import pytest

import quantkit
from quantkit import InputError, Model, nn
from quantkit.architectures.generation import Sampling
from support.backends import backend_named, backend_params
from support.tiny_variants import variant_inputs

PROMPT = [[5, 6, 7], [80, 9, 200]]


@pytest.mark.parametrize("backend", backend_params())
@pytest.mark.parametrize("name", ["llama-llama3-rope", "mistral", "qwen3-layer-types", "gpt2"])
def test_decoding_with_the_cache_gives_a_full_passs_logits(variant, monkeypatch, name, backend):
    ops, inputs, logits = backend_named(backend, 1), variant_inputs(name), []
    model = Model(nn.quantize(quantkit.load(variant(name)).network, activations="float"), ops)
    draw = Sampling.draw
    monkeypatch.setattr(
        Sampling, "draw", lambda self, rows, random: logits.append(rows.copy()) or draw(self, rows, random)
    )
    new = model.generate(**inputs, max_new_tokens=30, temperature=3.0)
    for row, (ids, mask) in enumerate(zip(inputs["input_ids"], inputs["attention_mask"], strict=True)):
        whole = model([[*ids[mask == 1], *new[row, :-1]]])[0, -30:]
        np.testing.assert_allclose(np.array(logits)[:, row], whole, atol=2e-4)


def test_rows_end_at_their_own_end_tokens(variant):
    free = quantkit.load(folder := variant("mistral")).generate(PROMPT, 8)
    assert len({*free[0, :2], *free[1, [0, 1, 3]]}) == 5
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [int(free[0, 1]), int(free[1, 3])]}))
    model = quantkit.load(folder)
    assert model.generate(PROMPT, 8, stop_at_eos=True).tolist() == [[free[0, 0], *[free[0, 1]] * 3], [*free[1, :4]]]
    assert np.array_equal(model.generate(PROMPT, 8), free)


def test_sampling_follows_its_seed(variant):
    model = quantkit.load(variant("mistral"))
    first, again, other = (model.generate(PROMPT, 8, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    for narrow in ({"temperature": 1e-320}, {"temperature": 5, "top_k": 1}, {"temperature": 5, "top_p": 1e-9}):
        assert np.array_equal(model.generate(PROMPT, 8, **narrow), model.generate(PROMPT, 8))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [2, 4, 1, 3]),
        (Sampling(0.5), [4, 16, 1, 9]),
        (Sampling(1.0, top_k=3), [2, 4, 0, 3]),
        (Sampling(1.0, top_k=99, top_p=0.6), [0, 4, 0, 3]),
        (Sampling(1.0, top_k=2, top_p=0.55), [0, 4, 0, 0]),
    ],
)
def test_ids_are_drawn_as_often_as_they_are_likely(sampling, weights):
    ids = sampling.draw(np.log(np.full((20_000, 4), [2, 4, 1, 3], np.float32)), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(ids, minlength=4) / len(ids), np.divide(weights, sum(weights)), rtol=0.1)


def test_the_last_position_can_be_used_and_no_more(variant):
    model, prompt = quantkit.load(variant("gpt2")), np.full((1, 510), 7)
    assert model.generate(prompt, 3).shape == (1, 3)
    assert model.generate(prompt, 0).shape == (1, 0)
    with pytest.raises(InputError, match="512 positions"):
        model.generate(prompt, 4)


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}, {"seed": 0.5}]
)
def test_bad_settings_are_refused(variant, options):
    with pytest.raises(InputError, match=next(iter(options))):
        quantkit.load(variant("gpt2")).generate(PROMPT, **options)


def test_only_a_language_model_generates(variant):
    with pytest.raises(InputError, match="task is masked-lm"):
        quantkit.load(variant("bert-masked-lm")).generate(PROMPT)
