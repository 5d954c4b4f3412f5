"""The compute backends (reference, native and CUDA), and the protocol of fused operations that they implement."""

from quantkit.backends.protocol import Backend, Cache, Packed, Sequences, Tensor, on_backend, on_host
from quantkit.backends.registry import BACKENDS, availability, get_backend

__all__ = [
    "BACKENDS",
    "Backend",
    "Cache",
    "Packed",
    "Sequences",
    "Tensor",
    "availability",
    "get_backend",
    "on_backend",
    "on_host",
]
