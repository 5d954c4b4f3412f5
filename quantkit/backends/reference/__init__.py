"""The backend in plain NumPy, written to be read. It defines the right answer, and serves where no compiler is."""

from quantkit.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
