"""Progress bars for terminals and notebooks, which appear only after a second's wait."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress(
    items: Iterable[object] | None, label: str, unit: str, shown: bool, **counts: int | None
) -> tqdm:
    """A bar over ``items`` or, without them, one to update by hand.

    ``counts`` are tqdm's ``total`` and ``initial``. Outside a notebook the bar is drawn only on a
    terminal, so that it stays out of logs and pipes.
    """
    disable = True if not shown else False if "ipykernel" in sys.modules else None
    return tqdm(items, label, unit=unit, delay=1, leave=False, disable=disable, **counts)
