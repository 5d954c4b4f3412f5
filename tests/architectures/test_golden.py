"""Float outputs against those of transformers, which scripts/make_golden.py recorded."""

import numpy as np
import pytest

import quantkit
from support import tiny
from support.backends import backend_named, backend_params
from support.tiny_variants import GOLDEN, NEW_TOKENS, VARIANTS, encoder_inputs, thinned, variant_inputs, write_variant

pytestmark = pytest.mark.filterwarnings("error", "ignore:With no config.json")

with np.load(GOLDEN) as _file:
    EXPECTED = dict(_file)


def check(model, name):
    output = model(**variant_inputs(name))
    assert output.dtype == np.float32
    assert output.shape == tuple(EXPECTED[f"{name}.shape"])
    np.testing.assert_allclose(thinned(output), EXPECTED[name], rtol=0, atol=2e-4)
    if "generation" in model.network.traits.capabilities:
        first, mask = encoder_inputs(name)
        new = model.generate(first, NEW_TOKENS, attention_mask=mask)
        np.testing.assert_array_equal(new, EXPECTED[f"{name}.generated"])


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_matches_transformers(name, tmp_path):
    check(quantkit.load(write_variant(name, tmp_path), threads=1), name)


@pytest.mark.parametrize("backend", backend_params())
def test_each_family_matches_transformers_on_each_backend(backend, tmp_path):
    for kind in tiny.KINDS:
        check(quantkit.load(write_variant(kind, tmp_path / kind), backend_named(backend, threads=1)), kind)
