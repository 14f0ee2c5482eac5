"""Class means as they would be if every class met each shortcut and environment equally often."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.scatter import group_means, ridge_regression, within
from bayes_transfer.fewshot.centres.support import Support

# The ridge penalties of the regression on the covariates, and of that on their detectors.
_RIDGE, _DAMPING = 0.3, 0.01


@dataclass(frozen=True)
class Adjustment:
    """An analysis of covariance: what ``covariates`` (row, any) explain within classes is removed.

    Projecting a shortcut's direction away would not do. That direction is estimated with error,
    and the part that was missed would stay in the class means. Subtraction leaves no such bias.

    Attributes
    ----------
    between, inside : (covariate,), how much of its effect is taken from the class means, and from
        the variation about them
    """

    covariates: np.ndarray
    between: np.ndarray
    inside: np.ndarray

    @classmethod
    def for_environments(cls, labels: np.ndarray, environment: np.ndarray) -> Adjustment:
        """An environment's main effect confounds the classes as far as they are unevenly spread."""
        indicators = np.eye(environment.max() + 1)[environment]
        unevenness = np.ptp(group_means(indicators, labels), axis=0)
        return cls(indicators, np.ones(len(unevenness)), np.minimum(2 * unevenness, 1))

    def plus(self, covariates: np.ndarray, strength: np.ndarray) -> Adjustment:
        return Adjustment(
            np.c_[self.covariates, covariates],
            np.r_[self.between, strength],
            np.r_[self.inside, np.minimum(strength, 1)],
        )

    def apply(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        exceptions, leaning, gram = self._split(labels)
        effects = np.linalg.solve(gram, exceptions.T @ rows)
        return rows - (self.inside * exceptions + leaning[labels]) @ effects

    def effective_shots(self, labels: np.ndarray) -> np.ndarray:
        """Per class, the number of plain examples whose mean would be as precise."""
        _, leaning, gram = self._split(labels)
        added = np.vecdot(leaning, np.linalg.solve(gram, leaning.T).T)
        return 1 / (1 / np.bincount(labels) + added)

    def support(self, X: np.ndarray, plain: Support) -> Support:
        """``plain``, with the discriminant of adjusted rows. Held-out rows are left as they are.

        Its weights may still respond to a covariate, by chance. Held-out scores show how much, and
        that response is cancelled with a detector of the covariate.
        """
        rows, labels = plain.embedding(X), plain.labels
        weight, directional = plain.groups.weight, plain.embedding.directional

        def fit(kept: np.ndarray) -> tuple[Discriminant, np.ndarray]:
            part = replace(self, covariates=self.covariates[kept])
            adjusted = part.apply(rows[kept], labels[kept])
            discriminant = Discriminant.fit(adjusted, labels[kept], weight[kept], directional)
            centred = discriminant.centre(rows[kept])
            return discriminant, _detectors(centred, labels[kept], part.covariates)

        full, detectors = fit(np.ones(len(rows), bool))
        scores, detected = full.scores(rows), full.centre(rows) @ detectors
        for out in plain.groups.splits():
            without, others = fit(~out)
            centred = without.centre(rows[out])
            scores[out], detected[out] = without.centred_scores(centred), centred @ others
        exceptions, _, gram = self._split(labels)
        sensitivity, effects = (np.linalg.solve(gram, exceptions.T @ v) for v in (detected, scores))
        normal = sensitivity.T @ sensitivity + _DAMPING * np.eye(len(gram))
        response = np.linalg.solve(normal, sensitivity.T @ effects)
        # A response that stands less than three standard errors from zero is not wholly cancelled.
        evident = np.square(exceptions.T @ scores).sum(axis=1) / gram.diagonal()
        doubt = 9 * within(scores, labels).var(axis=0).sum() + 1e-12
        response *= (self.inside * (1 - 0.4 * doubt / (doubt + evident)))[:, None]
        middle = group_means(detected, labels).mean(axis=0)
        weights, bias = full.weights - (detectors @ response).T, full.bias + middle @ response
        scores -= (detected - middle) @ response
        # An embedding's `Strangeness` includes its best score, which the adjustment has changed.
        lost = (plain.scores.max(axis=1) - scores.max(axis=1)) * plain.embedding.directional
        return replace(
            plain,
            discriminant=replace(full, weights=weights, bias=bias),
            rows=full.centre(rows),
            scores=scores,
            held_out_strangeness=plain.held_out_strangeness + lost[plain.held_out],
        )

    def _split(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariates within classes and between them, and the Gram matrix of the former."""
        exceptions, means = within(self.covariates, labels), group_means(self.covariates, labels)
        gram = exceptions.T @ exceptions + _RIDGE * np.eye(len(self.between))
        return exceptions, self.between * (means - means.mean(axis=0)), gram


def _detectors(rows: np.ndarray, labels: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Ridge regressions (feature, covariate) of the covariates on the rows, within classes."""
    residuals = within(rows, labels)
    penalty = np.maximum(np.square(residuals).sum() / len(rows), 1e-12)
    return ridge_regression(residuals, within(covariates, labels), penalty)
