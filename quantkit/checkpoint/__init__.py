"""Finding, reading and writing models."""

from quantkit.checkpoint.locate import Location, locate
from quantkit.checkpoint.reader import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "Location", "locate", "open_checkpoint"]
