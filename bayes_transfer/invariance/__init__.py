"""Which predictors hold in every environment. The names are imported on first use."""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

if TYPE_CHECKING:
    from bayes_transfer.data.simulators import simulate_environments
    from bayes_transfer.invariance import classical
    from bayes_transfer.invariance.evaluation import leave_one_environment_out

__all__ = ["classical", "leave_one_environment_out", "simulate_environments"]

__getattr__, __dir__ = exports(
    __name__,
    {
        "classical": ".classical",
        "leave_one_environment_out": ".evaluation",
        "simulate_environments": "..data.simulators",
    },
)
