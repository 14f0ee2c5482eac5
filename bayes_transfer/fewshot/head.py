"""The map between the few coordinates that are sampled and the logits of any image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy import linalg, special


@dataclass(frozen=True)
class Head:
    """An exact reduction of weights that are Gaussian about their centre.

    Attributes
    ----------
    basis : (feature, component), orthonormal where not zero, spanning the labelled rows
    weight_sd : (class,), the prior standard deviation of each class's weights
    rank : (class,), an order of the classes that does not depend on their names
    """

    basis: np.ndarray
    weight_sd: np.ndarray
    rank: np.ndarray

    @classmethod
    def fit(
        cls, rows: np.ndarray, labels: np.ndarray, weight_sd: np.ndarray, components: int
    ) -> Head:
        """Span the leading ``components`` principal directions of ``rows``."""
        left, lengths, right = linalg.svd(rows, full_matrices=False)
        # Signs and ranks that follow from the data make a seed's result independent of the
        # order of the rows and the names of the classes. The weighting breaks symmetric ties.
        size = np.abs(rows).sum(axis=1) + np.abs(rows - rows.min()).sum(axis=1)
        sign = np.where(size @ left >= 0, 1.0, -1.0) * (lengths > 1e-9 * lengths[0])
        rank = np.argsort(np.argsort(np.bincount(labels, size), kind="stable"))
        return cls((right.T * sign)[:, :components], weight_sd, rank)

    @property
    def loadings(self) -> np.ndarray:
        """(class, contrast): a factor of the weights' covariance, less their mean over classes."""
        contrasts = linalg.helmert(len(self.rank)).T[self.rank]
        return contrasts @ np.linalg.cholesky(contrasts.T * self.weight_sd**2 @ contrasts)

    def unseen_length(self, rows: np.ndarray) -> np.ndarray:
        """The length of each row outside the basis, where the weights keep their prior."""
        squared = np.square(rows).sum(axis=1) - np.square(rows @ self.basis).sum(axis=1)
        return np.sqrt(np.maximum(squared, 0))


class LogitSampler:
    """Posterior draws of the logits of new rows.

    Outside the basis, a class's weights add to a row's logit a normal variable whose standard
    deviation is ``weight_sd`` times the row's length there. One number per draw and class gives
    every row that exact distribution. It is shared by all rows, so a row's prediction does not
    depend on which others come with it.
    """

    def __init__(self, head: Head, posterior: xr.Dataset, draws: int, seed: int) -> None:
        """Use at most ``draws`` evenly spaced draws; a single one is taken as a point estimate."""
        deviation = posterior["deviation"].to_numpy()
        deviation = deviation.reshape(-1, *deviation.shape[2:])
        chosen = np.linspace(0, len(deviation) - 1, min(draws, len(deviation))).astype(int)
        self.head, self.draws = head, len(chosen)
        self.temperature = np.zeros(self.draws)
        if "temperature" in posterior:
            self.temperature = posterior["temperature"].to_numpy().ravel()[chosen]

        # A Latin hypercube leaves less Monte Carlo error than independent normals would.
        strata = special.ndtri((np.arange(self.draws) + 0.5) / self.draws)
        noise = np.random.default_rng(seed).permuted(np.tile(strata, (len(head.rank), 1)), axis=1)
        # (component + 1, class, draw); the last component is the one outside the basis.
        self._weights = np.empty((deviation.shape[1] + 1, len(head.rank), self.draws), np.float32)
        loadings = head.loadings
        for component, weights in enumerate(self._weights[:-1]):
            weights[:] = loadings @ deviation[chosen, component].T
        self._weights[-1] = noise[head.rank] * head.weight_sd[:, None]

    def __call__(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """(row, class, draw), given the rows and their scores under the prior's centre."""
        coordinates = np.column_stack([rows @ self.head.basis, self.head.unseen_length(rows)])
        logits = np.tensordot(coordinates.astype(np.float32), self._weights, axes=1)
        logits += scores.astype(np.float32)[..., None] * self.temperature.astype(np.float32)
        return logits
