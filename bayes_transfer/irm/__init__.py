"""Invariant representations (Bottou, 2019). The names are imported on first use."""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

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

__getattr__, __dir__ = exports(
    __name__,
    {
        "IRMClassifier": ".estimators",
        "IRMRegressor": ".estimators",
        "LinearInvariantRegressor": ".linear",
        "RobustRegressor": ".linear",
        "TrainingWarning": ".selection",
        "colored_mnist": ".datasets",
        "linear_unit_test": ".datasets",
        "minimal_example": ".datasets",
        "objective": ".objectives",
        "penalty": ".objectives",
    },
)
