"""What is carried over from other classes: the hyperpriors and cues that the zoo's cards hold."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bayes_transfer import storage
from bayes_transfer.backbones import zoo
from bayes_transfer.fewshot.centres.descriptions import DescriptionPrior
from bayes_transfer.fewshot.model.temperature import TemperaturePrior
from bayes_transfer.runtime.files import MODELS


@dataclass(frozen=True)
class Hyperprior:
    """The top level of the hierarchical prior, fitted on episodes of other classes.

    Attributes
    ----------
    median, sd : the log temperature is normal, with mean ``geometry @ median`` and deviation ``sd``
    null : the prior probability that the features say nothing of the classes
    deviation : the variance of a one-shot class's weights, divided by the temperature
    strangeness_mean, strangeness_sd : the moments of `Strangeness` in a one-shot class's own images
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
class ShippedPriors:
    """All that is known of a backbone before a task. Without a card, there are only hyperpriors.

    Attributes
    ----------
    embeddings, tables : the hyperpriors of the default model, for each kind of features
    linear : the hyperprior under a weight prior whose scale is inferred
    nuisance : see `Embedding`
    base_weights : a softmax layer that was trained for a backbone that has none of its own
    descriptions, described : what is known of descriptions, and the hyperprior beside them
    """

    embeddings: Hyperprior
    tables: Hyperprior | None = None
    linear: Hyperprior | None = None
    nuisance: np.ndarray | None = None
    base_weights: np.ndarray | None = None
    descriptions: DescriptionPrior | None = None
    described: Hyperprior | None = None

    def hyperprior(self, directional: bool) -> Hyperprior:
        return self.embeddings if directional or self.tables is None else self.tables


def testable(held_out: np.ndarray) -> float:
    """The share of ``null`` that applies: fewer than ten held-out examples can hardly test it."""
    return min(held_out.sum() / 10, 1)


def priors_for(backbone: object) -> ShippedPriors:
    """Those of the backbone's card, or else those for any backbone that reads what it does."""
    kind, card = zoo.reads(backbone), zoo.card_of(backbone)
    if card is None and kind == "both":
        return replace(shipped_priors(zoo.FOR_BOTH), nuisance=None)
    return shipped_priors(card or ("generic-texts" if kind == "texts" else None))


@cache
def shipped_priors(card: str | None) -> ShippedPriors:
    """The priors of a backbone in the zoo, or with ``None`` those for any other features."""
    saved = storage.read(MODELS / (card or "generic") / "prior.nc", kinds=["FewShotPriors"])
    return storage.unpack(ShippedPriors, saved.groups["arrays"])


@cache
def shipped_cues(card: str | None) -> np.ndarray | None:
    """The directions (feature, cue) in which tints, frames or blur move embedded rows, if known."""
    if card is None or not (path := MODELS / card / "cues.nc").exists():
        return None
    return storage.read(path, ["ShortcutCues"]).groups["cues"]["filters"].to_numpy().astype(float)
