"""The families of outcomes. A new one is a file here, and an entry in `FAMILIES`."""

from __future__ import annotations

import numpy as np

from bayes_transfer.regression.model.families.base import Family
from bayes_transfer.regression.model.families.beta import Beta
from bayes_transfer.regression.model.families.classes import Bernoulli, Categorical, Ordinal
from bayes_transfer.regression.model.families.counts import NegativeBinomial, Poisson
from bayes_transfer.regression.model.families.gamma import Gamma
from bayes_transfer.regression.model.families.hurdle import (
    HurdleGamma,
    HurdleLogNormal,
    HurdleLogSkewed,
)
from bayes_transfer.regression.model.families.lognormal import LogNormal, LogSkewed
from bayes_transfer.regression.model.families.normal import Normal
from bayes_transfer.regression.model.families.skewed import Skewed
from bayes_transfer.regression.model.families.student import Student

type Kinds = list[type[Family]]

_ADDITIVE: Kinds = [Normal, Student, Skewed]
_POSITIVE: Kinds = [LogNormal, Gamma, LogSkewed]
_HURDLES: Kinds = [HurdleLogNormal, HurdleGamma, HurdleLogSkewed]
_COUNTS: Kinds = [Poisson, NegativeBinomial]
FOR_NUMBERS: Kinds = [*_ADDITIVE, *_POSITIVE, *_HURDLES, *_COUNTS, Beta, Bernoulli]
FOR_CLASSES: Kinds = [Bernoulli, Categorical, Ordinal]
FAMILIES = {kind.name: kind for kind in FOR_NUMBERS + FOR_CLASSES}


def candidates(y: np.ndarray, exposed: bool) -> Kinds:
    """The families whose support suits a numeric target. In a near tie the earlier one wins."""
    if np.isin(y, [0, 1]).all() and not exposed:
        return [Bernoulli]
    amounts = _POSITIVE if y.min() > 0 else _HURDLES
    kinds: Kinds
    if not Poisson.accepts(y).all():
        kinds = amounts if exposed else [*[Beta] * int(y.max() > 0.05), *_ADDITIVE, *amounts]
    elif exposed:
        kinds = _COUNTS
    elif y.min() <= 1:
        kinds = [*_COUNTS, Normal, *(amounts if y.max() > 100 else [])]
    else:
        kinds = [Normal, *(_COUNTS if y.min() < 100 else []), *_ADDITIVE[1:], *amounts]
    return [kind for kind in kinds if kind.accepts(y).all()]
