"""Whether the environments are alike, or differ in style as photos and sketches do.

A style changes each class in a way of its own, and that is no shortcut. It is the interaction in a
two-way analysis of variance of the features, with these random effects::

    row = mean[class] + style[environment] + interaction[class, environment] + noise

A shortcut whose rate varies makes an interaction too, but no main effect that is larger than it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import effective_dimension, within


@dataclass(frozen=True)
class Styles:
    """The fit of that model.

    Attributes
    ----------
    cell : each row's combination of class and environment
    interaction, noise : (row, feature), by least squares
    dispersion : the ratio of their mean squares, by which a cell's mean varies more than by noise
    """

    cell: np.ndarray
    interaction: np.ndarray
    noise: np.ndarray
    dispersion: float

    @classmethod
    def find(
        cls, rows: np.ndarray, even: np.ndarray, labels: np.ndarray, environment: np.ndarray
    ) -> Styles | None:
        """None unless the evidence is for styles. ``even`` are ``rows`` less the main effects."""
        cell = np.unique(np.c_[labels, environment], axis=0, return_inverse=True)[1]
        residuals, noise = within(even, labels), within(even, cell)
        left = [np.square(x).sum() for x in (within(rows, labels), residuals, noise, 0)]
        cells, effects = cell.max() + 1, environment.max()
        degrees = np.array([effects, cells - labels.max() - 1 - effects, len(rows) - cells])
        # The mean squares of the main effect, the interaction and the noise; zero if not estimable.
        squares = -np.diff(left) / np.maximum(degrees, 1) * (degrees > 0)
        error = 1 + int(squares[1:].argmax())
        if not squares[0] > squares[error] > 0:
            return None
        # Correlated features count as fewer independent ones (Box, 1954).
        width = effective_dimension(residuals, rows.shape[1])
        if log_bayes_factor(squares[0] / squares[error], *width * degrees[[0, error]]) <= 0:
            return None
        return cls(cell, residuals - noise, noise, squares[error] / (squares[2] or squares[error]))

    @property
    def expected_interaction(self) -> np.ndarray:
        """Its posterior mean, which is shrunk towards zero as far as noise could explain it."""
        return (1 - 1 / self.dispersion) * self.interaction

    def dispersion_beside(self, presence: np.ndarray) -> np.ndarray:
        """Per trait, the dispersion without the interaction along that trait's own direction.

        A shortcut would cause that part itself, so it cannot count as the styles' doing.
        """
        along = self.interaction @ unit_rows(presence.T @ self.noise).T
        share = np.square(along).sum(axis=0) / (np.square(self.interaction).sum() + 1e-300)
        return np.maximum(self.dispersion * (1 - share), 1)


def log_bayes_factor(ratio: float, numerator: float, denominator: float) -> float:
    """The evidence for a variance component, given the ``ratio`` of its mean square to the error's.

    Without the component the ratio is F-distributed, with these degrees of freedom. With it,
    ``shrinkage * ratio`` is, and the shrinkage has the usual uniform prior.
    """
    density, shrinkage = stats.f(numerator, denominator).logpdf, (np.arange(1000) + 0.5) / 1000
    return special.logsumexp(density(shrinkage * ratio), b=shrinkage / 1000) - density(ratio)
