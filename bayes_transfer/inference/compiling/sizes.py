"""How a model's size bears on compiling: data are padded to standard sizes, so that one more row
seldom needs a compilation, and a small model's whole sampling loop becomes one CPU kernel.

XLA otherwise dispatches each of the hundreds of tiny operations in a NUTS step by itself, which
takes several times as long as their arithmetic. It merges a loop into one kernel only if nothing
in it calls a matrix library or is split between threads. None of this changes a result beyond
rounding, and on an XLA that works differently it costs only the speed.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

# Up to here, on two cores, one kernel beats a matrix library.
_MAX_PARAMETERS = 256
MAX_ARRAY_SIZE = 4096
_thread_pools = cache(ThreadpoolController)


def is_small(parameters: int, data: Mapping[str, np.ndarray]) -> bool:
    """Whether a model of this size runs faster as one kernel."""
    largest = max((value.size for value in data.values()), default=0)
    return parameters <= _MAX_PARAMETERS and largest <= MAX_ARRAY_SIZE


def blas_threads_for(size: int) -> AbstractContextManager[object]:
    """Keep BLAS to one thread around arrays this small: idle ones spin on the chains' cores."""
    return _thread_pools().limit(limits=1, user_api="blas") if size <= 2**18 else nullcontext()


def standard_size(size: int) -> int:
    """The next of a series that grows by about a quarter. It avoids round numbers, since users
    start from those and then add a few."""
    standard = 7
    while standard < size:
        standard = {7: 14, 14: 23, 23: 37}.get(standard) or int(standard * 1.25) + 11
    return standard


def pad(values: np.ndarray, *sizes: int, fill: float = 0) -> np.ndarray:
    """Extend the leading axes of ``values`` to these ``sizes``."""
    padded = np.full(sizes + values.shape[len(sizes) :], fill, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded
