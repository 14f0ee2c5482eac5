"""Transfer learning with uncertainty you can report.

The public names are imported on first use, so that importing the package loads neither
Torch nor JAX.
"""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_transfer import causal, fewshot, invariance, irm, mechanisms, multitask
    from bayes_transfer.fewshot.classifier import FewShotClassifier
    from bayes_transfer.fewshot.features import extract_features
    from bayes_transfer.inference.convergence import ConvergenceWarning
    from bayes_transfer.invariance.classifier import InvariantClassifier
    from bayes_transfer.invariance.regressor import InvariantRegressor
    from bayes_transfer.multitask.regressor import MultiTaskRegressor

__all__ = [
    "ConvergenceWarning",
    "FewShotClassifier",
    "InvariantClassifier",
    "InvariantRegressor",
    "MultiTaskRegressor",
    "causal",
    "extract_features",
    "fewshot",
    "invariance",
    "irm",
    "load",
    "mechanisms",
    "multitask",
]

_SUBJECTS = ("causal", "fewshot", "invariance", "irm", "mechanisms", "multitask")
# The module of each kind of object that a file can hold.
_SAVED = {
    "BaseNetwork": "fewshot.training.networks",
    "CompetingExperts": "mechanisms.estimator",
    "CustomPrior": "fewshot.weights.custom",
    "FewShotClassifier": "fewshot.classifier",
    "GaussianPrior": "fewshot.weights.gaussian",
    "IRMClassifier": "irm.estimators",
    "IRMRegressor": "irm.estimators",
    "InvariantClassifier": "invariance.classifier",
    "InvariantRegressor": "invariance.regressor",
    "LaplacePrior": "fewshot.weights.laplace",
    "LinearInvariantRegressor": "irm.linear",
    "MixturePrior": "fewshot.weights.mixture",
    "MultiTaskRegressor": "multitask.regressor",
    "OnlineClassifier": "fewshot.online",
    "RobustRegressor": "irm.linear",
}
_HOMES = {
    **{name: home for name, home in _SAVED.items() if name in __all__},
    "ConvergenceWarning": "inference.convergence",
    "extract_features": "fewshot.features",
}


def load(path: str | PathLike[str]) -> Any:
    """Restore an estimator, a prior or a network from a file that its ``save`` method wrote.

    The file holds arrays and JSON only, so loading it runs no code from it.
    """
    from bayes_transfer import storage

    saved = storage.read(path, kinds=_SAVED)
    kind = getattr(import_module(f"{__name__}.{_SAVED[saved.kind]}"), saved.kind)
    with storage.complete(path):
        return kind._restore(saved)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("bayes-transfer")
    if name in _SUBJECTS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
