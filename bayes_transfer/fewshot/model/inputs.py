"""The maps from features to the model's data, which are fixed before sampling."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.pool import Pool
from bayes_transfer.fewshot.centres.scatter import principal_axes
from bayes_transfer.fewshot.model.temperature import softening
from bayes_transfer.labels.padding import pad

# The random directions that stand in for all that the labelled rows do not span. The correlation of
# two new rows is then off by about one over the root of this number.
_SKETCHED = 15


@dataclass(frozen=True)
class EmbeddedInputs:
    """The map of the default model, which compares embedded rows with the class means.

    Attributes
    ----------
    basis : (feature, component), orthonormal where not zero, in the span of the labelled rows
    sketch : (feature, any), random directions. A row's part outside the basis is given to the model
        as a vector of the same length among them. Each row then has exactly the variance that all
        unseen directions would give it, and two rows have about their true correlation.
    averaged : the variance of deviations that a MAP fit has averaged out, which softens the rows
    """

    embedding: Embedding
    discriminant: Discriminant
    pool: Pool | None
    basis: np.ndarray
    sketch: np.ndarray
    averaged: float

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        embedded = self.embedding(X.astype(float))
        rows = self.discriminant.centre(embedded)
        scores = self.discriminant.centred_scores(rows)
        if self.pool is not None:
            scores = self.pool.scores(embedded, scores)
        design, squares = rows @ self.basis, np.vecdot(rows, rows)
        outside = rows @ self.sketch - design @ (self.basis.T @ self.sketch)
        length = np.sqrt(np.maximum(squares - np.vecdot(design, design), 0))[:, None]
        unseen = length * unit_rows(np.column_stack([np.full(len(X), 1e-12), outside]))
        soft = softening(self.averaged * squares)[:, None]
        return {"scores": scores / soft, "design": design / soft, "unseen_design": unseen / soft}


@dataclass(frozen=True)
class OldClasses:
    """A softmax layer, and where its classes come among all, old and new, in sorted order.

    To the model they are one outcome, the last: how they share it has no uncertainty.
    """

    weights: np.ndarray
    bias: np.ndarray
    positions: np.ndarray

    def rival(self, X: np.ndarray) -> np.ndarray:
        """(row, 1): the logit of "any old class", against new ones that have the mean bias."""
        logits = X @ self.weights.T + self.bias
        return special.logsumexp(logits, axis=1, keepdims=True) - self.bias.mean()

    def share_out(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Split the last outcome of ``probabilities`` (any, outcome, row) among the old classes."""
        classes = len(self.weights) + probabilities.shape[1] - 1
        result = np.empty((len(probabilities), classes, len(X)), probabilities.dtype)
        result[:, ~np.isin(np.arange(classes), self.positions)] = probabilities[:, :-1]
        shares = special.softmax(X @ self.weights.T + self.bias, axis=1)
        result[:, self.positions] = shares.T * probabilities[:, -1:]
        return result


@dataclass(frozen=True)
class LinearInputs:
    """The map under a weight prior, where the logits are linear in the untransformed features.

    A class's weights are ``shift + temperature * centre + deviation``, each (class, feature).
    All classes share the ``intercept``, so it matters only beside ``old`` ones.
    """

    shift: np.ndarray
    centre: np.ndarray | None = None
    intercept: float = 0.0
    old: OldClasses | None = None

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        X = X.astype(float)
        rows = {"design": X, "offsets": X @ self.shift.T + self.intercept}
        if self.centre is not None:
            rows["scores"] = X @ self.centre.T
        return rows if self.old is None else rows | {"rivals": self.old.rival(X)}


def principal_basis(rows: np.ndarray, components: int) -> np.ndarray:
    """(feature, component): the leading principal directions of ``rows``, or zeros past its rank.

    Their signs follow from the data, so a seed's result does not depend on the order of the rows.
    """
    axes = principal_axes(rows, 1e-12, components)[1]
    signs = np.where(_sizes(rows) @ rows @ axes >= 0, 1.0, -1.0)
    return pad(axes * signs, rows.shape[1], components)


def random_sketch(rows: np.ndarray) -> np.ndarray:
    """Random directions (feature, any), assigned to the columns by content and not by place."""
    place = np.argsort(np.argsort(_sizes(rows) @ np.abs(rows), kind="stable"))
    return np.random.default_rng(0).normal(size=(rows.shape[1], _SKETCHED))[place]


def loadings_for(sd: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(class, contrast): a factor of the covariance of independent weights, less their mean.

    The contrasts take the classes in an order that does not depend on their names.
    """
    rank = np.argsort(np.argsort(np.bincount(labels, _sizes(rows)), kind="stable"))
    contrasts = linalg.helmert(len(sd)).T[rank]
    return contrasts @ np.linalg.cholesky(contrasts.T * sd**2 @ contrasts)


def _sizes(rows: np.ndarray) -> np.ndarray:
    """A key that orders rows by their content. Its second term tells a row from its negative."""
    return np.abs(rows).sum(axis=1) + np.abs(rows - rows.min()).sum(axis=1)
