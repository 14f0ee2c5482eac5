"""A small task beside larger ones, with missing data. The names are imported on first use."""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

if TYPE_CHECKING:
    from bayes_transfer.multitask import classical

__all__ = ["classical"]

__getattr__, __dir__ = exports(__name__, {"classical": ".classical"})
