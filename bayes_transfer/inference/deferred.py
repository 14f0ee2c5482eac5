"""PyMC and PyTensor, for model builders. A fit whose programs are on disk never imports them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Deferred:
    """Imports a module on first use. Unlike `importlib.util.LazyLoader`, it stays out of
    ``sys.modules``, where any tool that lists the loaded modules would set off the import."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import pymc as pm
    import pytensor.tensor as pt
else:
    pm, pt = _Deferred("pymc"), _Deferred("pytensor.tensor")

__all__ = ["pm", "pt"]
