"""Jobs that run here, or on the workers of a Dask client, with the same results."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def spread[S, J, R](
    function: Callable[[S, J], R], shared: S, jobs: Iterable[J], client: Any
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
    running: deque[Any] = deque()
    window = 3 * max(sum(client.nthreads().values()), 1)
    for job in jobs:
        if remote is None:
            [remote] = client.scatter([_Whole(shared)], hash=False)
        running.append(client.submit(_run, function, remote, _Whole(job), pure=False))
        if len(running) > window:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


class _Whole:
    """Keeps Dask from looking for tasks inside a value."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run(function: Callable[..., Any], shared: _Whole, job: _Whole) -> Any:
    return function(shared.value, job.value)
