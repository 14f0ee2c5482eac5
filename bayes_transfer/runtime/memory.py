"""The limit on the size of one result, which is checked before any of it is computed."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

VARIABLE = "BAYES_TRANSFER_RESULT_GIB"
_GIB, _DEFAULT_GIB = 2**30, 4
# Results up to 128 MiB fit on any machine, so they are spared the slow import of the memory limit.
_SMALL = 2**27


def check_size(size: float, what: str, remedy: str) -> None:
    """Refuse a result of ``size`` bytes if it is over 4 GiB, or over half of the memory.

    The other half is needed because summaries of the result, such as quantiles, copy it.
    """
    if given := os.environ.get(VARIABLE):
        limit = float(given) * _GIB
    elif size > _SMALL:
        from distributed.system import memory_limit  # It knows of containers and of ulimit.

        limit = min(_DEFAULT_GIB * _GIB, memory_limit() / 2)
    else:
        return
    if size > limit:
        raise ValueError(
            f"{what} would take {size / _GIB:,.3g} GiB of memory, and the limit is "
            f"{limit / _GIB:,.3g} GiB. {remedy} If you have the memory, set the environment "
            f"variable {VARIABLE} to a higher limit."
        )


def check_draws(rows: int, bytes_per_row: float) -> None:
    """`check_size` for the draws of predictions."""
    check_size(
        rows * bytes_per_row,
        f"The draws for {rows:,} rows",
        "Pass X in parts, since every call uses the same posterior draws, or use predict_interval, "
        "which takes any number of rows.",
    )


def joined(chunks: Iterable[Sequence[np.ndarray]], rows: int) -> list[np.ndarray]:
    """Concatenate each of the chunks' arrays, while holding only one chunk beside the result."""
    results: list[np.ndarray] = []
    start = 0
    for chunk in chunks:
        results = results or [np.empty((rows, *part.shape[1:]), part.dtype) for part in chunk]
        for result, part in zip(results, chunk, strict=True):
            result[start : start + len(part)] = part
        start += len(chunk[0])
    return results
