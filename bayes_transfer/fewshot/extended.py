"""The posterior of new classes that compete with the fixed ones of a pretrained softmax layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.fewshot.weights.posterior import WeightPosterior


@dataclass(frozen=True)
class OldClasses:
    """A softmax layer, and where its classes come among all, old and new, in sorted order."""

    weights: np.ndarray
    bias: np.ndarray
    positions: np.ndarray

    def logits(self, X: np.ndarray) -> np.ndarray:
        return X @ self.weights.T + self.bias

    def rival(self, X: np.ndarray) -> np.ndarray:
        """(row, 1): the logit of "any old class", against new ones that have the mean bias."""
        return special.logsumexp(self.logits(X), axis=1, keepdims=True) - self.bias.mean()


@dataclass(frozen=True)
class ExtendedPosterior(WeightPosterior):
    """The old classes are one outcome, the last: how they share it has no uncertainty."""

    old: OldClasses

    @property
    def classes(self) -> int:
        return len(self.old.weights) + self.weights.shape[1]

    @property
    def is_new(self) -> np.ndarray:
        return ~np.isin(np.arange(self.classes), self.old.positions)

    def logits(self, X: np.ndarray) -> np.ndarray:
        rival = np.broadcast_to(self.old.rival(X)[..., None], (len(X), 1, self.draws))
        return np.concatenate([super().logits(X), rival], axis=1, dtype="f4")

    def per_class(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        result = np.empty((len(X), self.classes, probabilities.shape[2]), probabilities.dtype)
        result[:, self.is_new] = probabilities[:, :-1]
        shares = special.softmax(self.old.logits(X), axis=1)
        result[:, self.old.positions] = shares[..., None] * probabilities[:, -1:]
        return result
