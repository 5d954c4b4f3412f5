"""The backend of C++ kernels."""


def unavailable() -> str | None:
    return "this install has no compiled kernels"
