"""The check of an argument that may lie on the ends of its range."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any


def within(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """``value`` as a finite float from ``low`` to ``high``."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        rule = f"lie between {low} and {high}"
        rule = rule if high < math.inf else f"be a finite number of at least {low}"
        raise ValueError(f"{name} must {rule}; got {value!r}.")
    return float(value)
