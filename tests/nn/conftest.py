"""A test that takes `ops` runs on each backend and kernel set."""

import pytest

from support.backends import backend_named, backend_params


@pytest.fixture(params=backend_params())
def ops(request):
    return backend_named(request.param)
