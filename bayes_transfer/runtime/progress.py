"""Progress bars that look the same in a terminal and a notebook, and stay away from short waits."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    items: Iterable[Any] | None, label: str, unit: str, shown: bool, **counts: int | None
) -> tqdm:
    """A bar over ``items``, or one to update by hand. ``counts`` are ``total`` and ``initial``.

    Outside a notebook it needs a terminal, so it stays out of logs and pipes.
    """
    disable = True if not shown else False if "ipykernel" in sys.modules else None
    return tqdm(items, label, unit=unit, delay=1, leave=False, disable=disable, **counts)
