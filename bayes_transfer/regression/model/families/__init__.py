"""The families of outcomes. A new one is a class here, and an entry in one of these tables."""

from bayes_transfer.regression.model.families.additive import Normal, Skewed, Student, Tobit
from bayes_transfer.regression.model.families.base import Family
from bayes_transfer.regression.model.families.classes import Bernoulli, Categorical, Ordinal
from bayes_transfer.regression.model.families.counts import (
    Beta,
    BetaBinomial,
    Binomial,
    NegativeBinomial,
    Poisson,
)
from bayes_transfer.regression.model.families.positive import (
    Gamma,
    HurdleGamma,
    HurdleLogNormal,
    HurdleLogSkewed,
    LogNormal,
    LogSkewed,
)


def _by_name(*kinds: type[Family]) -> dict[str, type[Family]]:
    return {kind.name: kind for kind in kinds}


FOR_NUMBERS = _by_name(Normal, Student, Skewed, LogNormal, Gamma, LogSkewed) | {"tobit": Tobit}
FOR_NUMBERS |= _by_name(HurdleLogNormal, HurdleGamma, HurdleLogSkewed, Poisson, NegativeBinomial)
FOR_NUMBERS |= _by_name(Beta, Bernoulli)
FOR_TRIALS = _by_name(Binomial, BetaBinomial)
FOR_CLASSES = _by_name(Bernoulli, Categorical, Ordinal)


def registered() -> dict[str, type[Family]]:
    """All families, by the names that ``family=`` and files give them."""
    return FOR_NUMBERS | FOR_TRIALS | FOR_CLASSES
