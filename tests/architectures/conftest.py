import itertools

import pytest

from support.tiny_variants import write_variant


@pytest.fixture
def variant(tmp_path):
    """Writes a variant of that name to a new folder."""
    numbers = itertools.count()
    return lambda name: write_variant(name, tmp_path / f"{name}-{next(numbers)}")
