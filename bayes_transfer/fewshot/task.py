"""One few-shot task, set up for inference: a built-in prior met with the labelled examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.fewshot.discriminant import Discriminant, folds
from bayes_transfer.fewshot.head import Head
from bayes_transfer.fewshot.models import hierarchical_model, isotropic_model
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.pool import Blend, Clusters, Neighbourhood, Pool
from bayes_transfer.fewshot.priors import Hyperprior, IsotropicPrior
from bayes_transfer.fewshot.shortcuts.model import invariant_model
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.temperature import marginal_mode, softening
from bayes_transfer.inference.deferred import pm

# The hierarchical model samples at most this many coordinates, along the leading principal
# directions. The weights' centre still uses every direction.
MAX_COORDINATES = 4096
# A pool that takes over all of the scores is worth this many more examples of each class.
_POOL_WORTH = 1.0


@dataclass(frozen=True)
class Task:
    """The model's data, and all that prediction needs besides the posterior."""

    support: Support
    novelty: NoveltyScale
    head: Head
    data: dict[str, np.ndarray]
    pool: Pool | None = None

    @classmethod
    def with_isotropic_prior(
        cls, X: np.ndarray, support: Support, novelty: NoveltyScale, prior: IsotropicPrior
    ) -> Task:
        """The thesis's model, for the rows ``X`` that ``support`` summarises."""
        labels = support.labels
        head = Head.fit(X, labels, np.full(labels.max() + 1, prior.sd), components=len(X))
        return cls(support, novelty, head, _data(X, labels, head))

    @classmethod
    def with_hierarchical_prior(
        cls,
        X: np.ndarray,
        support: Support,
        novelty: NoveltyScale,
        hyperprior: Hyperprior,
        unlabelled: np.ndarray,
        shots: np.ndarray | None = None,
    ) -> Task:
        """The default model. ``unlabelled`` may have no rows.

        ``shots`` is how many examples each class mean is worth, if not as many as it has.
        """
        median = float(hyperprior.median_temperature(support.geometry()))
        shots, pool = (np.bincount(support.labels) if shots is None else shots).astype(float), None
        if len(unlabelled):
            pool, support = _with_pool(X, support, unlabelled, median)
            shots += _POOL_WORTH * pool.clusters.share
        # If features are Normal(mean, I / t), the weights t * mean have variance t / n.
        weight_sd, rows = np.sqrt(median / shots), support.rows
        head = Head.fit(rows, support.labels, weight_sd, MAX_COORDINATES // (len(shots) - 1))
        variance = np.mean(weight_sd**2)
        # Noise that the likelihood leaves out would have softened the scores this much.
        scores = support.scores / softening(variance * head.unseen_length(rows) ** 2)[:, None]
        temperature_prior = [np.log(median * softening(variance)), hyperprior.temperature_sd]
        centre = {"scores": scores, "temperature_prior": np.array(temperature_prior)}
        return cls(support, novelty, head, _data(rows, support.labels, head) | centre, pool)

    @property
    def hierarchical(self) -> bool:
        return "scores" in self.data

    @property
    def build(self) -> Callable[..., pm.Model]:
        """The function that makes the PyMC model from `data`."""
        if "environments" in self.data:
            return invariant_model
        return hierarchical_model if self.hierarchical else isotropic_model

    def rows_and_scores(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New features as the weights see them, and their scores under the prior's centre."""
        if not self.hierarchical:
            return X, np.zeros((len(X), len(self.head.rank)))
        embedded, discriminant = self.support.embedding(X), self.support.discriminant
        rows = discriminant.centre(embedded)
        scores = discriminant.centred_scores(rows)
        return rows, scores if self.pool is None else self.pool.scores(embedded, scores)

    def point_softening(self, rows: np.ndarray) -> np.ndarray:
        """Per row, what a single set of weights' logits are divided by to stay calibrated.

        The hierarchical temperature is meant to be averaged with noise on the weights. The
        thesis's MAP estimate is used as it is.
        """
        variance = np.mean(self.head.weight_sd**2) if self.hierarchical else 0.0
        return softening(variance * np.square(rows).sum(axis=1))

    @property
    def softened_scores(self) -> np.ndarray:
        """The labelled rows' scores, with the weights' noise averaged out."""
        return self.support.scores / self.point_softening(self.support.rows)[:, None]

    def temperature(self, method: str) -> float | None:
        """The temperature to predict with, where that which ``method`` finds will not do.

        At the joint mode the weights have no noise, so the temperature there is too low for
        predictions that average over it: by half, with many classes.
        """
        if method == "nuts" or not self.hierarchical:
            return None
        mean, sd = self.data["temperature_prior"]
        scores = self.softened_scores.T[None]
        return float(marginal_mode(scores, self.support.labels, np.array([mean]), sd)[0])


def _data(rows: np.ndarray, labels: np.ndarray, head: Head) -> dict[str, np.ndarray]:
    return {
        "design": rows @ head.basis,
        "loadings": head.loadings,
        "log_counts": np.log(np.bincount(labels)),
        "labels": labels,
    }


def _with_pool(
    X: np.ndarray, support: Support, unlabelled: np.ndarray, temperature: float
) -> tuple[Pool, Support]:
    """The pool, and the support with held-out scores that have had its help."""
    blend, labels, directional = Blend(), support.labels, support.embedding.directional
    rows, pool = support.embedding(X), support.embedding(unlabelled.astype(float))
    neighbourhood = Neighbourhood.fit(rows, labels, pool, directional, blend)
    mapped, mapped_pool = neighbourhood(rows), neighbourhood(pool)

    def clusters(kept: np.ndarray) -> Clusters:
        scores = Discriminant.fit(rows[kept], labels[kept], directional).scores(pool)
        return Clusters.fit(mapped[kept], labels[kept], mapped_pool, scores, temperature, blend)

    full, fold = clusters(np.ones(len(rows), bool)), folds(X, rows, labels)
    scores = full.scores(mapped, support.scores)
    for k in range(fold.max() + 1):
        out = fold == k
        scores[out] = clusters(~out).scores(mapped[out], support.scores[out])
    return Pool(neighbourhood, full), replace(support, scores=scores)
