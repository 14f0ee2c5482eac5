"""Competing experts, which undo unknown distortions (thesis 3.4). Imported on first use."""

from typing import TYPE_CHECKING

from bayes_transfer.lazy import exports

if TYPE_CHECKING:
    from bayes_transfer.mechanisms.estimator import CompetingExperts, SpecialisationWarning
    from bayes_transfer.mechanisms.simulator import MECHANISMS, distort

__all__ = ["MECHANISMS", "CompetingExperts", "SpecialisationWarning", "distort"]

__getattr__, __dir__ = exports(
    __name__,
    {
        "MECHANISMS": ".simulator",
        "CompetingExperts": ".estimator",
        "SpecialisationWarning": ".estimator",
        "distort": ".simulator",
    },
)
