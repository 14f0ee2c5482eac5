"""Cues: measurements in which a backbone's features betray tints, frames, blur and the like."""

from __future__ import annotations

from functools import cache

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.runtime.files import MODELS, PathLike

_KIND = "ShortcutCues"
FILE = "cues.nc"


def save(path: PathLike, filters: np.ndarray) -> None:
    """Write ``filters`` (feature, cue), which apply to embedded rows."""
    group = xr.Dataset({"filters": (("feature", "cue"), filters.astype("f4"))})
    storage.write(path, storage.Saved(_KIND, {}, {"cues": group}))


@cache
def shipped_filters(card: str | None) -> np.ndarray | None:
    """Those of a backbone in the zoo, if it has any."""
    if card is None or not (path := MODELS / card / FILE).exists():
        return None
    return storage.read(path, kinds=[_KIND]).groups["cues"]["filters"].to_numpy().astype(float)
