"""The errors and warnings that quantkit raises. A message says what, where, and what to do."""

from __future__ import annotations

import difflib
import errno
import importlib
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

FAILED_REQUIREMENT, BAD_INPUT, OTHER_FAILURE, INTERRUPTED = 1, 2, 3, 130


class QuantkitError(Exception):
    """A failure that is not the input's fault, such as a lost cluster. Exit status 3."""


class InputError(QuantkitError, ValueError):
    """Bad usage or bad input. Exit status 2."""


class QuantkitWarning(UserWarning):
    """Something that the user should know about a result that still stands."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


# Where the code that `--architecture` named lies: the folders of plain modules, and whole packages.
user_folders: set[Path] = set()
user_packages: set[Path] = set()


def user_code_error(error: BaseException, flag: str = "--architecture") -> InputError | None:
    """An InputError with the file and line, if the exception passed through the code that `flag` names."""
    if isinstance(error, QuantkitError | MemoryError) or is_full_disk(error):
        return None
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [(file, line) for file, line in places if _is_user_code(Path(file))]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename and _is_user_code(Path(error.filename)):
        places, text = [(error.filename, error.lineno or 1)], error.msg
    if not places:
        return None
    file, line = places[-1]
    what = ": ".join(filter(None, (type(error).__name__, " ".join(text.split()))))
    return InputError(f"{file}, line {line}: {what} (in your {flag} code)")


def _is_user_code(file: Path) -> bool:
    return file.parent in user_folders or not user_packages.isdisjoint(file.parents)


def explain(error: Exception) -> tuple[str, int]:
    """A one-line message, and the exit status."""
    error = user_code_error(error) or error
    if isinstance(error, QuantkitError):
        return str(error), BAD_INPUT if isinstance(error, InputError) else OTHER_FAILURE
    if isinstance(error, MemoryError):
        return "Out of memory. Try --max-memory, or a smaller --batch-size.", OTHER_FAILURE
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        status = BAD_INPUT if error.filename and not is_full_disk(error) else OTHER_FAILURE
        return f"{where}{error.strerror or error}.", status
    return f"{type(error).__name__}: {error} (a fault in quantkit; --debug shows where)", OTHER_FAILURE


_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())
_muted = ContextVar("muted", default=False)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yield a list that collects each distinct warning, for a report. The warnings are still issued."""
    messages: list[str] = []
    token = _collectors.set((*_collectors.get(), messages))
    try:
        yield messages
    finally:
        _collectors.reset(token)


@contextmanager
def muting_warnings() -> Iterator[None]:
    """Drop the warnings of work that repeats what is done, and warned of, elsewhere."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def warn(message: str) -> None:
    if _muted.get():
        return
    for messages in _collectors.get():
        if message not in messages:
            messages.append(message)
    warnings.warn(message, QuantkitWarning, stacklevel=3)


@contextmanager
def as_input_error(where: object, fault: str) -> Iterator[None]:
    """Report any exception as a fault of a file, for libraries such as ONNX Runtime whose errors have no base class."""
    try:
        yield
    except (MemoryError, QuantkitError):
        raise
    except Exception as error:
        raise InputError(f"{where}: {fault} ({' '.join(str(error).split())[-300:]}).") from error


def brief(value: object, length: int = 80) -> str:
    """A value from a user's file, quoted and cut so that a message stays one line."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 3] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known name, with a leading space; empty where none is near."""
    nearest = difflib.get_close_matches(name[:200], list(known), n=1, cutoff=0.5)
    return f" Did you mean {brief(nearest[0])}?" if nearest else ""


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        names = [str(choice) for choice in choices]
        hint = ""
        if isinstance(value, str):
            hint = " Write it without quotes." if value in names else suggestion(value, names)
        raise InputError(f"{what} must be one of {', '.join(names)}, not {brief(value)}.{hint}")


def check_keys(where: str, given: Iterable[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            hint = suggestion(key, known) or f" Known keys: {', '.join(known)}."
            raise InputError(f"{where}: unknown key {brief(key)}.{hint}")


def check_count(what: str, value: object, low: int = 1, high: int = 2**31 - 1) -> int:
    """Return `value` as an int if it is a whole number within the bounds."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value.__index__() <= high:
        raise InputError(f"{what} must be a whole number from {low} to {high:,}, not {brief(value)}.")
    return int(value.__index__())


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'{purpose} needs the {module} package. In the quantkit checkout, run: pip install ".[{extra}]"'
        ) from error
