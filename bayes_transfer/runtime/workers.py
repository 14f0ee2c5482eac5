"""Run jobs in this process or on the workers of a Dask client, with the same results."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Future


def threads(most: int = 8) -> ThreadPoolExecutor:
    """A thread for each core, up to ``most``."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, most))


def spread[S, J, R](
    function: Callable[[S, J], R], shared: S, jobs: Iterable[J], client: Client | None
) -> Iterator[R]:
    """``function(shared, job)`` for each job, in order.

    ``shared`` is sent to each worker once. Only a few jobs per thread are under way at a time.
    """
    if client is None:
        yield from (function(shared, job) for job in jobs)
        return
    if not hasattr(client, "nthreads"):
        raise TypeError(f"client must be a dask.distributed.Client; got {type(client).__name__}.")
    remote = None
    running: deque[Future] = deque()
    window = 3 * max(sum(client.nthreads().values()), 1)
    for job in jobs:
        if remote is None:
            [remote] = client.scatter([_Whole(shared)], hash=False)
        running.append(client.submit(_run, function, remote, _Whole(job), pure=False))
        if len(running) > window:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


class _Whole[T]:
    """An opaque wrapper, which stops Dask from searching a nested value for tasks."""

    def __init__(self, value: T) -> None:
        self.value = value


def _run[S, J, R](function: Callable[[S, J], R], shared: _Whole[S], job: _Whole[J]) -> R:
    return function(shared.value, job.value)
