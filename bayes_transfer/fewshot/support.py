"""What the labelled examples say before any sampling: class scores, held-out checks, geometry."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_transfer.fewshot.discriminant import Discriminant, folds
from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.novelty import Strangeness


@dataclass(frozen=True)
class Support:
    """The labelled examples, summarised.

    Attributes
    ----------
    rows : (sample, feature), embedded and centred
    held_out : (sample,), whether a row's class has other examples, so that it can be held out
    scores : (sample, class), from a fit without the row's fold wherever it is ``held_out``
    held_out_strangeness : that of the rows that are ``held_out``, from the same fits
    kept : the share of the rows' variance that removing the nuisance directions left
    """

    embedding: Embedding
    discriminant: Discriminant
    strangeness: Strangeness
    labels: np.ndarray
    rows: np.ndarray
    held_out: np.ndarray
    scores: np.ndarray
    held_out_strangeness: np.ndarray
    kept: float

    @classmethod
    def fit(cls, X: np.ndarray, labels: np.ndarray, embedding: Embedding) -> Support:
        whole, directional = embedding.whole(X), embedding.directional
        rows = embedding.without_nuisance(whole)
        full = Discriminant.fit(rows, labels, directional)
        scores, strange, fold = full.scores(rows), np.zeros(len(rows)), folds(X, rows, labels)
        for k in range(fold.max() + 1):
            out = fold == k
            rest = (rows[~out], labels[~out], directional)
            without = Discriminant.fit(*rest)
            scores[out] = without.scores(rows[out])
            strange[out] = Strangeness.fit(*rest)(rows[out], without)
        variance = whole.var(axis=0).sum()
        return cls(
            embedding,
            full,
            Strangeness.fit(rows, labels, directional),
            labels,
            rows=full.centre(rows),
            held_out=fold >= 0,
            scores=scores,
            held_out_strangeness=strange[fold >= 0],
            kept=rows.var(axis=0).sum() / variance if variance else 1.0,
        )

    def geometry(self) -> np.ndarray:
        return geometry(self.rows, self.labels, self.discriminant, self.kept, self.rows.shape[1])

    def strangeness_of(self, X: np.ndarray) -> np.ndarray:
        return self.strangeness(self.embedding(X), self.discriminant)


def geometry(
    rows: np.ndarray,
    labels: np.ndarray,
    discriminant: Discriminant,
    kept: float | np.ndarray,
    width: int,
) -> np.ndarray:
    """The covariates from which the temperature's prior median is predicted, on the last axis."""
    counts, within = np.bincount(labels), discriminant.within
    one_shot = np.isnan(within)
    covariates = np.broadcast_arrays(
        1,
        np.log(len(counts)),
        np.mean(1 / counts),
        np.log(_effective_dimension(rows, width)),
        np.where(one_shot, 0, np.log(np.maximum(within, 1e-3))),
        np.log(discriminant.gain),
        one_shot,
        np.log(kept),
    )
    return np.stack(covariates, axis=-1)


def _effective_dimension(rows: np.ndarray, width: int) -> np.ndarray:
    """``tr(S)^2 / tr(S^2)`` of the rows' covariance, drawn towards a usual value if they are few.

    ``tr(S^2)`` is the mean square of the U-centred Gram matrix (Szekely and Rizzo, 2014).
    """
    n, usual, weight = rows.shape[-2], min(25, width), 3
    if n < 4:
        return np.array(usual)
    centred = rows - rows.mean(axis=-2, keepdims=True)
    lengths = np.vecdot(centred, centred)
    total = lengths.sum(axis=-1)
    gram = centred @ centred.mT if n < rows.shape[-1] else centred.mT @ centred
    # Off the diagonal, row i of a centred Gram matrix sums to -lengths[i].
    squares = np.square(gram).sum(axis=(-2, -1)) - np.vecdot(lengths, lengths) * n / (n - 2)
    squares += total**2 / ((n - 1) * (n - 2))
    freedom = n * (n - 3) / 2
    variance = np.where(total > 0, total, 1) / (n - 1)
    concentration = np.maximum(squares, 0) / (2 * freedom) / variance**2
    return np.where(
        total > 0, (freedom + weight) / (freedom * concentration + weight / usual), usual
    )
