"""PyMC and PyTensor, for model builders. A fit whose programs are on disk never imports them."""

from typing import TYPE_CHECKING

from bayes_transfer import lazy

if TYPE_CHECKING:
    import pymc as pm
    import pytensor.tensor as pt
else:
    pm, pt = lazy.Module("pymc"), lazy.Module("pytensor.tensor")

__all__ = ["pm", "pt"]
