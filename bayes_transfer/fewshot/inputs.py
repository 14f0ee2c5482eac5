"""From the features of any rows to the model's data for them. It is fixed before sampling."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.discriminant import Discriminant
from bayes_transfer.fewshot.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.pool import Pool
from bayes_transfer.fewshot.temperature import softening

_SKETCHED = 15


@dataclass(frozen=True)
class EmbeddedInputs:
    """Those of the default model.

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
        """From (any, outcome, row) to (any, class, row)."""
        classes = len(self.weights) + probabilities.shape[1] - 1
        result = np.empty((len(probabilities), classes, len(X)), probabilities.dtype)
        result[:, ~np.isin(np.arange(classes), self.positions)] = probabilities[:, :-1]
        shares = special.softmax(X @ self.weights.T + self.bias, axis=1)
        result[:, self.positions] = shares.T * probabilities[:, -1:]
        return result


@dataclass(frozen=True)
class LinearInputs:
    """Those of a weight prior, under which the logits are linear in the features as they are.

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
    wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if wide else rows.T @ rows
    leading = (max(len(gram) - components, 0), len(gram) - 1)
    squares, axes = (x[..., ::-1] for x in linalg.eigh(gram, subset_by_index=leading))
    spanned = squares > 1e-12 * squares[0]
    axes = rows.T @ axes / np.sqrt(np.where(spanned, squares, 1)) if wide else axes
    return axes * np.where(_sizes(rows) @ rows @ axes >= 0, 1.0, -1.0) * spanned


def random_sketch(rows: np.ndarray) -> np.ndarray:
    """Each feature's random numbers follow from its values, and not from its place."""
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
    """A key for each row, in which the second term breaks symmetric ties."""
    return np.abs(rows).sum(axis=1) + np.abs(rows - rows.min()).sum(axis=1)
