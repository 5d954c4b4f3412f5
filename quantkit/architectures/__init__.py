"""Model families. They know nothing of int8 or of any one backend.

A family is a function of a `Config` and a `Weights` that returns an `Architecture`.
"""

from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.config import Config
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights

__all__ = ["Architecture", "Batch", "Config", "Traits", "Weights"]
