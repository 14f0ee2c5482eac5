"""Which predictors hold in every environment. The names are imported on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_transfer.data.simulators import simulate_environments
    from bayes_transfer.invariance import classical
    from bayes_transfer.invariance.evaluation import leave_one_environment_out

__all__ = ["classical", "leave_one_environment_out", "simulate_environments"]

_HOMES = {
    "leave_one_environment_out": f"{__name__}.evaluation",
    "simulate_environments": "bayes_transfer.data.simulators",
}


def __getattr__(name: str) -> Any:
    if name == "classical":
        return import_module(f"{__name__}.classical")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
