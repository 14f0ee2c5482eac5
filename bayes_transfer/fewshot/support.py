"""What the labelled examples say before any sampling: class scores, held-out checks, geometry."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.fewshot.discriminant import Discriminant, folds
from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.novelty import Strangeness

GEOMETRY = (
    "intercept",
    "log_classes",
    "inverse_shots",
    "log_dimension",
    "log_within",
    "log_gain",
    "one_shot",
    "log_kept",
)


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
        rows, directional = embedding(X), embedding.directional
        full = Discriminant.fit(rows, labels, directional)
        scores, strange, fold = full.scores(rows), np.zeros(len(rows)), folds(X, rows, labels)
        for k in range(fold.max() + 1):
            out = fold == k
            rest = (rows[~out], labels[~out], directional)
            without = Discriminant.fit(*rest)
            scores[out] = without.scores(rows[out])
            strange[out] = Strangeness.fit(*rest)(rows[out], without)
        whole = replace(embedding, nuisance=embedding.nuisance[:0])(X).var(axis=0).sum()
        return cls(
            embedding,
            full,
            Strangeness.fit(rows, labels, directional),
            labels,
            rows=full.centre(rows),
            held_out=fold >= 0,
            scores=scores,
            held_out_strangeness=strange[fold >= 0],
            kept=rows.var(axis=0).sum() / whole if whole else 1.0,
        )

    def geometry(self) -> np.ndarray:
        """The values of `GEOMETRY`, from which the temperature's prior median is predicted."""
        counts, within = np.bincount(self.labels), self.discriminant.within
        one_shot = np.isnan(within)
        return np.array(
            [
                1,
                np.log(len(counts)),
                np.mean(1 / counts),
                np.log(_effective_dimension(self.rows)),
                0 if one_shot else np.log(max(within, 1e-3)),
                np.log(self.discriminant.gain),
                one_shot,
                np.log(self.kept),
            ]
        )


def _effective_dimension(rows: np.ndarray) -> float:
    """``tr(S)^2 / tr(S^2)`` of the rows' covariance, drawn towards a usual value if they are few.

    ``tr(S^2)`` is the mean square of the U-centred Gram matrix (Szekely and Rizzo, 2014).
    """
    n, width = rows.shape
    usual, weight = min(25, width), 3
    centred = rows - rows.mean(axis=0)
    lengths = np.square(centred).sum(axis=1)
    if n < 4 or not lengths.any():
        return usual
    gram = centred @ centred.T if n < width else centred.T @ centred
    # Off the diagonal, row i of a centred Gram matrix sums to -lengths[i].
    squares = np.square(gram).sum() - np.square(lengths).sum() * n / (n - 2)
    squares += lengths.sum() ** 2 / ((n - 1) * (n - 2))
    freedom = n * (n - 3) / 2
    concentration = max(squares, 0) / (2 * freedom) / (lengths.sum() / (n - 1)) ** 2
    return (freedom + weight) / (freedom * concentration + weight / usual)
