"""One few-shot task, set up for inference: a prior met with the labelled examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import optimize, special

from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.head import Head
from bayes_transfer.fewshot.models import hierarchical_model, isotropic_model
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.priors import IsotropicPrior, Priors
from bayes_transfer.fewshot.support import Support

# The hierarchical model samples at most this many coordinates, along the leading principal
# directions. The weights' centre still uses every direction.
_MAX_COORDINATES = 4096
_TEMPERATURE_RANGE = (1.0, 300.0)


@dataclass(frozen=True)
class Task:
    """The model's data, and all that prediction needs besides the posterior."""

    support: Support
    novelty: NoveltyScale
    head: Head
    data: dict[str, np.ndarray]

    @classmethod
    def prepare(
        cls, X: np.ndarray, labels: np.ndarray, priors: Priors, isotropic: IsotropicPrior | None
    ) -> Task:
        """Set up the hierarchical model, or the thesis's if ``isotropic`` is given."""
        support = Support.fit(X, labels, Embedding.fit(X, priors.nuisance))
        hyperprior = priors.hyperprior(support.embedding.directional)
        novelty = NoveltyScale.fit(
            support.held_out_strangeness, hyperprior.strangeness_mean, hyperprior.strangeness_sd
        )
        counts = np.bincount(labels)
        if isotropic is not None:
            rows, centre = X, {}
            head = Head.fit(rows, labels, np.full(len(counts), isotropic.sd), components=len(X))
        else:
            rows = support.rows
            median = np.clip(
                np.exp(support.geometry() @ hyperprior.coefficients), *_TEMPERATURE_RANGE
            )
            # If features are Normal(mean, I / t), the weights t * mean have variance t / n.
            weight_sd = np.sqrt(median / counts)
            head = Head.fit(rows, labels, weight_sd, _MAX_COORDINATES // (len(counts) - 1))
            variance = np.mean(weight_sd**2)
            # Noise that the likelihood leaves out would have softened the scores this much.
            scores = support.scores / softening(variance * head.unseen_length(rows) ** 2)[:, None]
            temperature_prior = [np.log(median * softening(variance)), hyperprior.temperature_sd]
            centre = {"scores": scores, "temperature_prior": np.array(temperature_prior)}
        data = {
            "design": rows @ head.basis,
            "loadings": head.loadings,
            "log_counts": np.log(counts),
            "labels": labels,
        }
        return cls(support, novelty, head, data | centre)

    @property
    def hierarchical(self) -> bool:
        return "scores" in self.data

    @property
    def build(self) -> Callable[..., pm.Model]:
        """The function that makes the PyMC model from `data`."""
        return hierarchical_model if self.hierarchical else isotropic_model

    def rows_and_scores(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New features as the weights see them, and their scores under the prior's centre."""
        if not self.hierarchical:
            return X, np.zeros((len(X), len(self.head.rank)))
        embedded, discriminant = self.support.embedding(X), self.support.discriminant
        return discriminant.centre(embedded), discriminant.scores(embedded)

    def point_softening(self, rows: np.ndarray) -> np.ndarray:
        """Per row, what a single set of weights' logits are divided by to stay calibrated.

        The hierarchical temperature is meant to be averaged with noise on the weights. The
        thesis's MAP estimate is used as it is.
        """
        variance = np.mean(self.head.weight_sd**2) if self.hierarchical else 0.0
        return softening(variance * np.square(rows).sum(axis=1))

    def marginal_temperature(self) -> float:
        """The temperature's mode once the weights' noise is averaged out by `softening`."""
        scores = self.support.scores / self.point_softening(self.support.rows)[:, None]
        labels, (mean, sd) = self.support.labels, self.data["temperature_prior"]

        def energy(log_temperature: float) -> float:
            logits = np.exp(log_temperature) * scores + self.data["log_counts"]
            likelihood = special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()
            return ((log_temperature - mean) / sd) ** 2 / 2 - likelihood

        return float(np.exp(optimize.minimize_scalar(energy, bounds=(mean - 6, mean + 6)).x))

    def novelty_score(self, X: np.ndarray) -> np.ndarray:
        support = self.support
        return self.novelty(support.strangeness(support.embedding(X), support.discriminant))


def softening(variance: float | np.ndarray) -> np.ndarray:
    """The factor by which averaging over normal noise on each logit in effect divides them.

    A softmax picks the largest logit after Gumbel noise of variance pi^2 / 6; the two noises add.
    """
    return np.sqrt(1 + 6 * variance / np.pi**2)
