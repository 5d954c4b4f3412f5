"""The marks of a test that needs a card."""

import pytest

from quantkit.backends import cuda

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(cuda.unavailable() is not None, reason=str(cuda.unavailable()))]
