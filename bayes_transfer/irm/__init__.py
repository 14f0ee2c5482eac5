"""Invariant representations (Bottou, 2019). The names are imported on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_transfer.irm.datasets import colored_mnist, linear_unit_test, minimal_example
    from bayes_transfer.irm.estimators import IRMClassifier, IRMRegressor
    from bayes_transfer.irm.linear import LinearInvariantRegressor, RobustRegressor
    from bayes_transfer.irm.objectives import objective, penalty
    from bayes_transfer.irm.selection import TrainingWarning

__all__ = [
    "IRMClassifier",
    "IRMRegressor",
    "LinearInvariantRegressor",
    "RobustRegressor",
    "TrainingWarning",
    "colored_mnist",
    "linear_unit_test",
    "minimal_example",
    "objective",
    "penalty",
]

_MODULES = {
    "datasets": ("colored_mnist", "linear_unit_test", "minimal_example"),
    "estimators": ("IRMClassifier", "IRMRegressor"),
    "linear": ("LinearInvariantRegressor", "RobustRegressor"),
    "objectives": ("objective", "penalty"),
    "selection": ("TrainingWarning",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
