"""The executor protocol, and the two executors of a single machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

Unit = TypeVar("Unit")
Result = TypeVar("Result")


class Executor(Protocol):
    def map(self, work: Callable[[Unit], Result], units: Iterable[Unit]) -> Iterator[Result]:
        """Results in the order of `units`, reading only a few units ahead.

        On a cluster `work`, the units and the results are pickled, and a unit may run twice.
        """


class Inline:
    """One unit after another, for work that the backend already spreads over the cores."""

    def map(self, work: Callable[[Unit], Result], units: Iterable[Unit]) -> Iterator[Result]:
        return map(work, units)


@dataclass(frozen=True)
class Threads:
    count: int

    def map(self, work: Callable[[Unit], Result], units: Iterable[Unit]) -> Iterator[Result]:
        if self.count == 1:
            yield from map(work, units)
            return
        pending: deque[Future[Result]] = deque()
        pool = ThreadPoolExecutor(self.count)
        try:
            for unit in units:
                pending.append(pool.submit(work, unit))
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
