"""The backend for NVIDIA GPUs."""


def unavailable() -> str | None:
    return "this install has no GPU kernels"
