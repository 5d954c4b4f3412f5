"""The conformance suite: every test that takes `ops` runs on each backend and kernel set. `-k avx2` picks one."""

import pytest

from support.backends import backend_named, backend_params


@pytest.fixture(params=backend_params())
def ops_name(request):
    return request.param


@pytest.fixture
def ops(ops_name):
    return backend_named(ops_name)
