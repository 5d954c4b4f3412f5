"""Feeds damaged files to every parser. Each must give a result or an InputError, soon and in bounded memory.

    python scripts/fuzz.py [TARGET...] [--seconds 60 | --cases N] [--seed 0] [--keep FOLDER]

Exits 1 on a finding, and keeps its input. After a crash in native code, the input is the newest file in the work folder
that is printed first. Not for Windows.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from random import Random

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1] / "tests")]

from fuzzing.target import Target
from fuzzing.targets import TARGETS

from quantkit.base.errors import InputError, QuantkitWarning

_CASE_SECONDS = 5  # of CPU time, so that a busy machine finds no false hang
_MEMORY_BYTES = 2 << 30
_CORPUS = 200


class Hang(KeyboardInterrupt):
    """Parsers that wrap a library's every exception still let this one through."""


@contextlib.contextmanager
def _deadline() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Hang

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, _CASE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _rewrite(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is emptied and written again
    path.write_bytes(data)


def _attempt(target: Target, path: Path, data: bytes) -> BaseException | None:
    """What the target raised. A warning that is not quantkit's own counts as raised."""
    _rewrite(path, data)
    try:
        with _deadline(), warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", QuantkitWarning)
            target.run(path)
    except (Exception, Hang) as error:
        return error
    finally:
        _rewrite(path, target.seeds[path])
    return None


def _place(error: BaseException | None) -> str:
    frames = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
    ]
    return f"{type(error).__name__} {[frame for frame in frames if 'quantkit' in frame[0]][-2:]}"


def fuzz(target: Target, random: Random, seconds: float, cases: int, keep: Path) -> tuple[int, int, list[str]]:
    """How many cases ran, how many were refused, and a finding for each place that failed.

    A case that is accepted, or refused in a new place, is damaged further, which leads deeper into the parser.
    """
    corpus, places, findings = list(target.seeds.items()), set(), []
    for path, data in corpus:
        if error := _attempt(target, path, data):
            raise RuntimeError(f"The sound file {path.name} is not read") from error
    end, count, refused = time.process_time() + seconds, 0, 0
    while count < cases and time.process_time() < end:
        path, data = random.choice(corpus[: random.choice((len(target.seeds), len(corpus)))])
        data = target.mutate(path, data, random)
        error = _attempt(target, path, data)
        count, refused, place = count + 1, refused + isinstance(error, InputError), _place(error)
        if error is None or isinstance(error, InputError):
            if (error is None or place not in places) and len(data) < 2 * len(target.seeds[path]) + 10_000:
                corpus.append((path, data))
                del corpus[len(target.seeds) : len(corpus) - _CORPUS if len(corpus) > _CORPUS else 0]
        elif place not in places:
            keep.mkdir(parents=True, exist_ok=True)
            (kept := keep / f"{count}-{path.parent.name}-{path.name}").write_bytes(data)
            findings.append(f"{kept}\n{''.join(traceback.format_exception(error, limit=-4, chain=False))[-2000:]}")
        places.add(place)
    return count, refused, findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="CPU time, shared among the targets")
    parser.add_argument("--cases", type=int, help="so many for each target instead, which is the same on every run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("fuzz-findings"), help="where failing inputs go")
    arguments = parser.parse_args()
    names, found = arguments.targets or list(TARGETS), 0
    if unknown := set(names) - set(TARGETS):
        parser.error(f"no target {min(unknown)}")
    faulthandler.enable()
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    seconds = float("inf") if arguments.cases else arguments.seconds / len(names)
    with tempfile.TemporaryDirectory(prefix="quantkit-fuzz-") as work:
        print(f"Working in {work}", flush=True)
        for name in names:
            (folder := Path(work, name)).mkdir()
            with warnings.catch_warnings(action="ignore"):
                target = TARGETS[name](folder)
            random, start = Random(f"{name} {arguments.seed}"), time.process_time()
            count, refused, findings = fuzz(
                target, random, seconds, arguments.cases or sys.maxsize, arguments.keep / name
            )
            spent, found = time.process_time() - start, found + len(findings)
            print(*findings, sep="\n", end="")
            print(f"{name}: {count} cases, {refused} refused, {len(findings)} findings, {spent:.1f} s", flush=True)
    return int(found > 0)


if __name__ == "__main__":
    sys.exit(main())
