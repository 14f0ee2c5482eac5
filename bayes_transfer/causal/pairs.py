"""Which of two things causes the other."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from bayes_transfer.causal import learned, samples
from bayes_transfer.causal.evidence import Comparison, additive_noise_score, pair_model
from bayes_transfer.causal.proxies import Proxy
from bayes_transfer.data import validation
from bayes_transfer.runtime.files import printable
from bayes_transfer.runtime.types import Seed

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.axes import Axes

METHODS = ("bayes", "anm", "rcc", "ncc")
# A verdict needs odds of at least two to one.
_DECIDED = 2 / 3
# Probabilities are rounded to multiples of this, so that swapping x and y gives exactly 1 - p.
_RESOLUTION = 2.0**-40
_COMMON = "common cause"
_ANSWERS = ("x causes y", "y causes x", _COMMON)
_HYPOTHESES = (*_ANSWERS[:2], "independent", "linear Gaussian")
_POINTS = 5000


@dataclass(frozen=True, repr=False, eq=False)
class Direction:
    """The result of `direction`. Print it for a summary in words.

    Attributes
    ----------
    probability
        That x causes y, given that one causes the other. It is near a half if the data cannot tell.
    verdict
        ``"x causes y"``, ``"y causes x"``, or ``"undecided"`` at odds below two to one. With
        ``common_cause=True`` it can also be ``"common cause"``, and each answer needs those odds
        against the other two together.
    reason
        Why it is undecided, if it is.
    log_evidence
        For the default method, that of both directions, of independence, and of a linear Gaussian
        relation. These are before calibration, and need not agree with ``probability``.
    data
        The complete rows, or a proxy's projections.
    probabilities
        Of each answer that was allowed: the two directions and, if asked for, a common cause.
    """

    probability: float
    verdict: str
    reason: str
    method: str
    log_evidence: pd.Series
    data: pd.DataFrame
    probabilities: pd.Series
    _fits: tuple[Comparison, bool] | None = None

    def model(self, cause: str = "x") -> pm.Model:
        """The PyMC model in which ``"x"`` or ``"y"`` is the cause, on standardised rows."""
        if self._fits is None:
            raise ValueError(
                "No model was fitted: only method='bayes' has one, and only for two variables "
                "that could be told apart."
            )
        fits, swapped = self._fits
        first = int((validation.one_of("cause", cause, ("x", "y")) == "y") != swapped)
        effect = max(fits.effects[first], fits.additive[first], key=lambda p: p.log_evidence)
        return pair_model(fits.pair[first], fits.pair[1 - first], (fits.causes[first], effect))

    def plot(self, ax: Axes | None = None) -> Axes:
        """The scatter plot that was judged, with the verdict as its title."""
        from bayes_transfer.diagnostics.figures import new_axes, short_label

        ax, title = ax or new_axes(5, 4), textwrap.fill(printable(self._headline()), 50)
        shown = self.data.iloc[:: -(-len(self.data) // _POINTS)]
        ax.scatter(shown.iloc[:, 0], shown.iloc[:, 1], s=8, alpha=0.45, linewidths=0)
        ax.set(xlabel=short_label(shown.columns[0]), ylabel=short_label(shown.columns[1]))
        ax.set_title(title, fontsize="medium", parse_math=False)
        return ax

    def __repr__(self) -> str:
        caution = "This assumes that one causes the other, and not that a third thing drives both."
        if _COMMON in self.probabilities:
            caution = "A scatter plot is only weak evidence for or against a common cause."
        return f"{self._headline()}\n{self.reason or caution}"

    def _headline(self) -> str:
        x, y = self.data.columns
        if self.verdict == "undecided":
            forward = self.probabilities.iloc[0]
            text = f"Undecided: the probability that {x} causes {y} is {forward:.2f}"
            if _COMMON in self.probabilities:
                _, reverse, common = self.probabilities
                text += f", of the reverse {reverse:.2f}, and of a common cause {common:.2f}"
            return f"{text}."
        claims = (f"{x} causes {y}", f"{y} causes {x}", f"{x} and {y} have a common cause")
        chance = min(self.probabilities.max(), 0.99)
        return f"{claims[_ANSWERS.index(self.verdict)]}, with probability {chance:.2f}."


def direction(
    x: object,
    y: object,
    *,
    method: str = "bayes",
    common_cause: bool = False,
    proxy: Proxy | None = None,
    random_state: Seed = None,
) -> Direction:
    """Does ``x`` cause ``y``, or ``y`` cause ``x``?

    Swapping them gives exactly one minus the probability. Their units and the order of the rows do
    not matter. The probabilities are calibrated on simulated and real pairs.

    Parameters
    ----------
    x, y
        Two columns of numbers. Rows with NaN, a code such as -999 or the sums of other rows are
        left out with a warning, and of more than 3,000 rows a random 3,000 are used. With a
        ``proxy``, any two things that it can project.
    method
        ``"bayes"`` compares the evidence for a location-scale noise model in each direction.
        ``"anm"`` assumes additive noise, and compares the residuals' dependence on the cause.
        ``"rcc"`` and ``"ncc"`` are classifiers of scatter plots.
    common_cause
        Allow a third answer: that neither causes the other, and a hidden variable drives both. Its
        probability comes from RCC's third class whatever the ``method``, with a prior of a third.
    proxy
        Such as `Patches` for two images, or `Corpus.proxy` for two words.
    random_state
        For breaking ties, choosing rows and drawing the proxy. None is the same as 0, so that the
        result depends on the data alone.

    Examples
    --------
    >>> direction(table["altitude"], table["temperature"]).probability  # doctest: +SKIP
    """
    validation.one_of("method", method, METHODS)
    validation.flag("common_cause", common_cause)
    rng = validation.random_generator(0 if random_state is None else random_state)
    if proxy is not None:
        if not isinstance(proxy, Proxy):
            raise TypeError(f"proxy must be a Proxy, such as bt.causal.Patches(); got {proxy!r}.")
        x, y = (column for _, column in proxy.scatter(x, y, rng).items())
    names = tuple(str(getattr(v, "name", None) or name) for v, name in ((x, "x"), (y, "y")))
    names = (names[0], names[1]) if names[0] != names[1] else ("x", "y")
    given = samples.read_pair(x, y, names, screen=proxy is None)
    data, evidence = pd.DataFrame(given.T, columns=names), pd.Series(np.nan, _HYPOTHESES)
    if reason := _degenerate(given, names):
        chances = _probabilities(0.5, 1 / 3 if common_cause else None)
        return Direction(0.5, "undecided", reason, method, evidence, data, chances)

    pair, swapped = samples.prepare(given, rng)
    weights, fits = learned.shipped(), None
    reason = "Both directions describe the data about equally well."
    if method == "bayes":
        comparison = Comparison(pair)
        scores, related = comparison.scores(weights), comparison.related()
        share = related * comparison.identifiable()
        fits = comparison, swapped
        evidence[:] = comparison.log_evidence()[[1, 0, 2, 3] if swapped else slice(None)]
        reason = reason if share > 0.5 else _symmetric(related, evidence)
    else:
        scorers = {"anm": additive_noise_score, "rcc": weights.rcc_score, "ncc": weights.ncc_score}
        scores, share = np.array([scorers[method](pair)]), 1.0
    # ``share`` is the probability that a direction can be identified. It shrinks the answer to 1/2.
    lead = share * (special.expit(weights.calibration[method] @ scores) - 0.5)
    lead = round(lead / _RESOLUTION) * _RESOLUTION * (-1 if swapped else 1)
    common = None
    if common_cause:
        slope, intercept = weights.calibration[_COMMON]
        common = special.expit(slope * weights.confounding_score(pair) + intercept)
        # As for the direction, an uninformative pair keeps the prior probability.
        common = share * common + (1 - share) / 3
        if share > 0.5:
            reason = "No answer is twice as probable as the others together."
    chances = _probabilities(0.5 + lead, common)
    verdict = "undecided"
    if chances.max() >= _DECIDED:
        verdict, reason = str(chances.idxmax()), ""
    return Direction(0.5 + lead, verdict, reason, method, evidence, data, chances, fits)


def _probabilities(forward: float, common: float | None) -> pd.Series:
    if common is None:
        return pd.Series([forward, 1 - forward], _ANSWERS[:2])
    return pd.Series([(1 - common) * forward, (1 - common) * (1 - forward), common], _ANSWERS)


def _degenerate(pair: np.ndarray, names: tuple[str, str]) -> str:
    """Why no method could tell the direction, if that is plain without a fit."""
    for name, values in zip(names, pair, strict=True):
        if len(np.unique(values)) < 3:
            return f"{name} has only two values, which is too coarse to show the noise's shape."
    first, second = samples.standardised(pair / np.abs(pair).max(axis=1, keepdims=True))
    if abs(np.mean(first * second)) > 1 - 1e-9:
        return "Each is the other in different units."
    if np.array_equal(pair[:, np.lexsort(pair)], pair[::-1, np.lexsort(pair[::-1])]):
        return "The rows stay the same if the two change places."
    return ""


def _symmetric(related: float, evidence: pd.Series) -> str:
    """Why a pair that was fitted has no identifiable direction."""
    if related < 0.9 or evidence["independent"] > evidence["linear Gaussian"]:
        return "They look independent, so neither seems to cause the other."
    return "The relation looks linear and Gaussian, and that is the same in both directions."
