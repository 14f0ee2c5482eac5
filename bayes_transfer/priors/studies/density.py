"""The next study's distribution as one of the package's densities, with a vague part beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from bayes_transfer.priors.conjugate import Conjugate
from bayes_transfer.priors.densities import Density, Elliptical, Laplace
from bayes_transfer.priors.gaussian import GaussianPrior
from bayes_transfer.priors.laplace import LaplacePrior
from bayes_transfer.priors.mixture import expectation_maximisation

VAGUE_WIDTH = 10
_DEGREES = 3
# EM starts from shells around the centre. These shares of the draws lie inside their boundaries.
_SHELLS = (0.4, 0.8, 0.95, 0.993)


@dataclass(frozen=True)
class NextStudy:
    """The density of ``centre + factor @ white``, on the unconstrained scale.

    With the probability ``vague``, ``white`` comes from a Student-t with the scales ``widths``, and
    otherwise from the learnt density. However far a new study lies from the earlier ones, those
    tails give way to its data, as a Gaussian's would not.
    """

    centre: np.ndarray
    factor: np.ndarray
    vague: float
    widths: np.ndarray
    elliptical: Elliptical | None = None
    laplace: Laplace | None = None

    @property
    def parts(self) -> list[tuple[float, Density]]:
        """The learnt and the vague density of ``white``, after their weights, unless that is 0."""
        learnt = self.elliptical or self.laplace
        assert learnt is not None
        wide = Elliptical(np.zeros(1), 0 * self.centre[None], self.widths[None], _DEGREES)
        return [pair for pair in ((1 - self.vague, learnt), (self.vague, wide)) if pair[0]]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws, as (draw, element)."""
        return self.centre + self.sample_white(count, rng) @ self.factor.T

    def variances(self, rng: np.random.Generator) -> np.ndarray:
        """The diagonal of its inverse Fisher information: the variances of an equally informative
        Gaussian. Unlike its own variances, these are not swamped by the tails."""
        white = self.sample_white(20_000, rng)
        steps, here = 1e-6 * np.eye(len(self.centre)), self._log_density(white)
        scores = np.array([self._log_density(white + step) - here for step in steps]) / 1e-6
        information = scores @ scores.T / len(white)
        return np.vecdot(self.factor, np.linalg.solve(information, self.factor.T).T)

    def sample_white(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws of ``white``."""
        counts = rng.multinomial(count, [weight for weight, _ in self.parts])
        draws = [part.sample(n, rng) for n, (_, part) in zip(counts, self.parts, strict=True)]
        return rng.permutation(np.concatenate(draws))

    def _log_density(self, white: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce([np.log(w) + part.log_density(white) for w, part in self.parts])


def _mixture(white: np.ndarray) -> Elliptical:
    radii, width = np.linalg.norm(white, axis=1), white.shape[1]
    shells = np.eye(len(_SHELLS) + 1)[np.searchsorted(np.quantile(radii, _SHELLS), radii)]
    # This is worth one draw, and keeps a Gaussian of few draws from collapsing.
    hyperprior = Conjugate(np.zeros(width), 1.0, 1.0, 1.0)
    return expectation_maximisation(white, shells, hyperprior, "full", iterations=30)


DENSITIES: dict[str, Callable[[np.ndarray], Density]] = {
    "mixture": _mixture,
    "gaussian": lambda white: GaussianPrior("full").fit(white)._state.density,
    "laplace": lambda white: LaplacePrior().fit(white)._state.density,
}


def approximate(
    draws: np.ndarray, density: str, vague: float, rng: np.random.Generator
) -> NextStudy:
    """Fit one of the `DENSITIES` to ``draws`` (draw, element), and mix in the vague part."""
    centre = np.median(draws, axis=0)
    factor = np.diag(np.median(np.abs(draws - centre), axis=0))
    white = (draws - centre) / factor.diagonal()
    for _ in range(20):  # The scale matrix of a Student-t, which far draws cannot sway.
        weights = (_DEGREES + len(centre)) / (_DEGREES + np.vecdot(white, white))
        root = linalg.cholesky(white.T * weights @ white / weights.sum(), lower=True)
        factor, white = factor @ root, linalg.solve_triangular(root, white.T, lower=True).T
    learnt = DENSITIES[density](white)
    # The learnt part's width is read from its 95% intervals, as its variance may be all tail.
    reach = np.quantile(np.abs(learnt.sample(len(white), rng)), 0.95, axis=0)
    widths = VAGUE_WIDTH * reach / special.ndtri(0.975)
    if isinstance(learnt, Laplace):
        return NextStudy(centre, factor, vague, widths, laplace=learnt)
    assert isinstance(learnt, Elliptical)
    return NextStudy(centre, factor, vague, widths, elliptical=learnt)
