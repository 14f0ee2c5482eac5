"""How likely a trait is to be a shortcut, and not a subclass, a style, a wrong label or chance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from bayes_transfer.backbones import zoo
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import effective_dimension, group_means, within
from bayes_transfer.fewshot.shortcuts.search import CLEAR, Candidates

# The positions of two of the `signs`.
_GAIN, _LEFT = 2, 4
# A trait's tie to the class is the difference between its rates in the classes. If ties differ
# between environments, each is equally likely to lie this far from their mean.
_DEVIATIONS = np.array([0.05, 0.1, 0.2, 0.3])
# The prior log odds that a clear trait, foreign to the classes, is unstable.
_SUSPICION = 3.0


def shortcut_probability(signs: np.ndarray, instability: np.ndarray, styled: bool) -> np.ndarray:
    """Per candidate, the probability that it is a real trait whose tie to the class is unstable.

    Where the environments are ``styled``, faint clusters within classes are to be expected. The
    prior odds of instability then fall towards even as a trait's likelihood ratio falls.
    """
    # Wrong labels make the true class look like a faint trait, without which little is left.
    relabelled = (signs[:, _LEFT] < np.log(0.35)) & (signs[:, _GAIN] < CLEAR) & (instability < 3)
    # Logistic regressions: for features of any origin, and for a backbone that comes with cues.
    plain, with_cues = (zoo.constants()["shortcuts"][name] for name in ("odds", "odds_with_cues"))
    odds = signs[:, : len(plain)] @ plain - 3 * relabelled
    if signs.shape[1] > len(plain):  # A shortcut may be of a kind that the cues do not know.
        odds = np.maximum(signs @ with_cues, odds - 1)
    clarity = np.maximum(signs[:, _GAIN], 0) / CLEAR if styled else 1
    return special.expit(odds) * special.expit(_SUSPICION * clarity + instability)


def signs(
    rows: np.ndarray,
    labels: np.ndarray,
    cues: np.ndarray,
    found: Candidates,
    instability: np.ndarray,
) -> np.ndarray:
    """The unit-free predictors (candidate, sign) that tell a shortcut from other clusters."""
    counts, residuals = np.bincount(labels), within(rows, labels)
    noise = np.square(residuals).sum() / (len(labels) - len(counts))
    exceptions, rates = within(found.presence, labels), group_means(found.presence, labels)
    leaning = rates - rates.mean(axis=0)

    # A shortcut looks the same in the classes that mostly have it and in those that mostly lack it.
    sides = [exceptions * side[labels] for side in (leaning > 0, leaning <= 0)]
    sums = [side.T @ residuals for side in sides]
    masses = [np.square(side).sum(axis=0) for side in sides]
    lengths = np.linalg.norm(sums, axis=-1).prod(axis=0)
    agreement = np.vecdot(*sums) / (lengths + 1e-9 * noise)

    # The classes still differ without it, which they do not if it is only the true class.
    mass, spread = masses[0] + masses[1], np.square(leaning).sum(axis=0)
    effect = (sums[0] + sums[1]) / mass[:, None]
    contrast = leaning.T @ group_means(rows, labels) / spread[:, None]
    effect_square = _debiased(effect, noise / mass)
    contrast_square = _debiased(contrast, noise * (1 / counts) @ leaning**2 / spread**2)
    left = 1 + (effect_square - 2 * np.vecdot(effect, contrast)) / contrast_square

    columns = [
        np.ones(len(mass)),
        agreement,
        np.clip(found.gain, -0.1, CLEAR),
        4 * masses[0] * masses[1] / mass**2,
        np.log(np.clip(left, 0.05, 0.5)),
        np.minimum(np.ptp(rates, axis=0), 0.7),
        np.minimum(mass / len(labels), 0.2),
        np.clip(instability, -1, 6),
        np.full(len(mass), np.log(np.clip(len(labels), 30, 400))),
    ]
    if cues.shape[1]:
        shown = np.square(exceptions.T @ cues / mass[:, None]).sum(axis=1)
        columns.append(np.log(shown / effect_square + 1e-3))
    return np.stack(columns, axis=1)


def instability(
    presence: np.ndarray,
    labels: np.ndarray,
    environment: np.ndarray,
    dispersion: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Per trait, the log Bayes factor for a tie to the class that differs between environments.

    The tie is the slope of the trait on its classes' overall rates. The slopes' weighted sum of
    squares is chi-squared if they are equal, and non-central if they are not. Their variances are
    binomial, times the ``dispersion`` that the environments' styles bring.
    """
    rates = group_means(presence, labels)
    profile = within((rates / np.ptp(rates, axis=0))[labels], environment)
    variance = dispersion * (group_means(within(presence, labels) ** 2, labels)[labels] + 0.01)
    sums = np.bincount(environment)[:, None] * np.stack(
        [group_means(profile * v, environment) for v in (presence, profile, profile * variance)]
    )
    slopes, precision = sums[0] / (sums[1] + 1e-12), sums[1] ** 2 / (sums[2] + 1e-12)
    total = np.maximum(precision.sum(axis=0), 1e-12)
    squares = (precision * (slopes - (precision * slopes).sum(axis=0) / total) ** 2).sum(axis=0)

    compared = (precision > 1e-9).sum(axis=0)
    degrees = np.maximum(compared - 1, 1)
    reach = (total - np.square(precision).sum(axis=0) / total) * compared / degrees
    # Beyond these bounds the densities underflow, and the Bayes factor is decisive anyway.
    shifts = np.clip(_DEVIATIONS[:, None] ** 2 * reach, 1e-9, 400 + 4 * degrees)
    squares = np.clip(squares, 0.1 * degrees, 400 + 4 * degrees)
    unequal = special.logsumexp(stats.ncx2.logpdf(squares, degrees, shifts), axis=0)
    return unequal - np.log(len(_DEVIATIONS)) - stats.chi2.logpdf(squares, degrees)


@dataclass(frozen=True)
class Styles:
    """Environments that differ in style, as photos and sketches do.

    A style changes each class in a way of its own, and that is no shortcut. It is the interaction
    in a two-way analysis of variance of the features, with these random effects::

        row = mean[class] + style[environment] + interaction[class, environment] + noise

    A shortcut whose rate varies makes an interaction too, but no main effect larger than it.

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


def _debiased(vectors: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Squared lengths, less what noise adds to them."""
    squares = np.vecdot(vectors, vectors)
    return np.maximum(squares - noise, 0.2 * squares) + 1e-300
