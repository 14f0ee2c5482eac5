"""What is carried over from other classes: the fitted hyperpriors, and the file that holds them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from bayes_transfer import storage
from bayes_transfer.fewshot.temperature import TemperaturePrior
from bayes_transfer.runtime.files import MODELS, PathLike

_KIND = "FewShotPriors"


@dataclass(frozen=True)
class Hyperprior:
    """The top level of the hierarchical prior, fitted on episodes of other classes.

    Attributes
    ----------
    median : the temperature's log median is ``geometry @ median``, and ``sd`` its log's deviation
    null : the prior probability that the features say nothing of the classes
    deviation : the variance of a class's weights, over the temperature, if it has one example
    strangeness_mean, strangeness_sd : those of a one-shot class's own images
    """

    median: np.ndarray
    sd: float
    null: float
    deviation: float
    strangeness_mean: float
    strangeness_sd: float

    def median_temperature(self, geometry: np.ndarray) -> np.ndarray:
        return np.clip(np.exp(geometry @ self.median), 1.0, 300.0)

    def temperature(self, geometry: np.ndarray, held_out: np.ndarray) -> TemperaturePrior:
        """``held_out`` is each labelled row's weight if it was held out, and otherwise zero."""
        location = np.log(self.median_temperature(geometry))
        return TemperaturePrior(location, self.sd, self.null * testable(held_out))


@dataclass(frozen=True)
class Priors:
    """All that is known of a backbone before a task. Without a card, there are only hyperpriors.

    Attributes
    ----------
    embeddings, tables : the hyperpriors of the default model, for each kind of features
    linear : that of a weight prior whose scale is inferred
    nuisance : see `Embedding`
    base_weights : those of a softmax layer that was trained for a backbone that has none
    """

    embeddings: Hyperprior
    tables: Hyperprior | None = None
    linear: Hyperprior | None = None
    nuisance: np.ndarray | None = None
    base_weights: np.ndarray | None = None

    def hyperprior(self, directional: bool) -> Hyperprior:
        return self.embeddings if directional or self.tables is None else self.tables

    def save(self, path: PathLike) -> None:
        storage.write(path, storage.Saved(_KIND, {}, {"arrays": storage.pack(self)}))


def testable(held_out: np.ndarray) -> float:
    """How far so many held-out examples can show that the features say nothing, from 0 to 1."""
    return min(held_out.sum() / 10, 1)


@cache
def shipped_priors(card: str | None) -> Priors:
    """The priors of a backbone in the zoo, or with ``None`` those for any other features."""
    saved = storage.read(MODELS / (card or "generic") / "prior.nc", kinds=[_KIND])
    return storage.unpack(Priors, saved.groups["arrays"])
