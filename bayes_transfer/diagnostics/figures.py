"""Where a figure lives, and how users' text goes onto it."""

from __future__ import annotations

from matplotlib.figure import Figure


def new_figure(width: float, height: float, *, shown: bool = True) -> Figure:
    """A figure that pyplot will show or, for a report, one that it knows nothing of."""
    if not shown:
        return Figure((width, height), layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def literal(name: object) -> str:
    """Text that Matplotlib will not take for a formula."""
    return str(name).replace("$", r"\$")
