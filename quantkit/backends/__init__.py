"""Where a model's arithmetic runs: one protocol of coarse operations, and three backends."""

from quantkit.backends.protocol import Backend, Cache, Packed, Sequences, Tensor
from quantkit.backends.registry import BACKENDS, availability, get_backend

__all__ = ["BACKENDS", "Backend", "Cache", "Packed", "Sequences", "Tensor", "availability", "get_backend"]
