"""Stopping at every file-system step of a call, which random kills reach only by luck."""

import io
import sys


def at_each_step(action, visit):
    """Run `action`, and `visit` before each of its calls to the system or to a file."""

    def profile(frame, event, function):
        if event == "c_call" and (
            function.__module__ in ("posix", "fcntl", "io", "_io") or isinstance(function.__self__, io.IOBase)
        ):
            visit()

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


def tree(folder):
    """Each file's bytes, and None for each folder."""
    paths = sorted(folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): None if path.is_dir() else path.read_bytes() for path in paths}


def plant(folder, state):
    folder.mkdir(parents=True)
    for name, content in state.items():
        (folder / name).mkdir() if content is None else (folder / name).write_bytes(content)
    return folder


def left_by_kills(folder, action):
    """Every `tree` that a kill of `action` could leave in `folder`. A planted copy holds no locks, as after a kill."""
    states = []

    def record():
        if (state := tree(folder)) not in states:
            states.append(state)

    at_each_step(action, record)
    record()
    return states
