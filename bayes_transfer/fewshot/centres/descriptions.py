"""What descriptions of the classes add to the centre of the hierarchical prior.

A description is apt or misleading. An apt one is the prior mean of its class's centre, and is worth
some number of examples; a misleading one is worth none. The examples tell which it is, by how well
their mean agrees with it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special, stats

from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.scatter import group_means
from bayes_transfer.fewshot.centres.support import Strangeness, Support

# The grids, in prior standard deviations, of the logit of the trust and of the typical agreement.
_TRUST_GRID, _TYPICAL_GRID = np.linspace(-6, 6, 121), np.linspace(-3.5, 2.5, 25)
# The prior variance of the agreement by chance counts as so many observations.
_NOISE_WEIGHT = 4
# The prior probability that a class whose description misleads is described by another's.
_MIXED_UP = 0.1


@dataclass(frozen=True)
class DescriptionPrior:
    """What is known of a backbone's descriptions before a task.

    Attributes
    ----------
    trust, trust_sd : the logit of the share of apt descriptions is normal with these moments
    typical, typical_sd : likewise the logit of ``a``, the mean agreement of a task's apt ones
    spread : the standard deviation of their agreements, as a multiple of ``a``
    noise : the variance of one example's agreement with another class's description
    worth : an apt description is worth ``worth * (1 - a) / a`` examples. Where ``a`` is low the
        examples are noisy, so it is worth more of them.
    """

    trust: float
    trust_sd: float
    typical: float
    typical_sd: float
    spread: float
    noise: float
    worth: float


@dataclass(frozen=True)
class Trust:
    """The part of the model that says how much of each class's centre its description gives::

        logit(trust) ~ Normal(location, scale)
        agreement_c  ~ trust * Normal(typical, sd_c0) + (1 - trust) * exp(rival_c) Normal(0, sd_c1)
        share_c      = P(c's is apt | trust, agreement_c) * worth / (worth + 2 shots_c - 1)

    ``agreement`` is the mean cosine of a class's examples with its description, both measured from
    the middle of the classes. Only the ``checked`` classes have one. Each example after the first
    counts twice, as it also shows the scatter. A class without ``shots`` has a share of one.

    Descriptions may have been mixed up, so that a class agrees with another's. ``rival`` is the log
    likelihood ratio of its agreements with all the others, if its own misleads and if it is apt.
    """

    location: float
    scale: float
    typical: float
    worth: float
    shots: np.ndarray
    checked: np.ndarray
    agreement: np.ndarray
    sd: np.ndarray
    rival: np.ndarray

    @classmethod
    def of(
        cls, means: np.ndarray, directions: np.ndarray, shots: np.ndarray, prior: DescriptionPrior
    ) -> "Trust":
        """Estimate the ``typical`` agreement, and how far an agreement varies by chance."""
        checked = np.flatnonzero((shots > 0) & (np.count_nonzero(shots) > 1))
        cosines, chance = np.zeros((0, 0)), np.zeros(0)
        if k := len(checked):
            means, directions = (x[checked] - x[checked].mean(axis=0) for x in (means, directions))
            cosines = means @ unit_rows(directions).T
            # A class's best match is left out: if descriptions were mixed up, it is no chance.
            others = np.sort(cosines, axis=1)[:, :-1]
            chance = prior.noise * (1 + 1 / shots[checked]) / 2
            squares = (others.var(axis=1) * (k - 1)) @ (1 / chance)
            chance *= (squares + _NOISE_WEIGHT) / (k * (k - 2) + _NOISE_WEIGHT) * k / (k - 1)

        def given(typical: float) -> "Trust":
            sd = np.sqrt(np.c_[chance + (prior.spread * typical) ** 2, chance])
            worth = prior.worth * (1 - typical) / typical
            ratios = stats.norm.logpdf(cosines[..., None], [typical, 0], sd[:, None]) @ [1, -1]
            np.fill_diagonal(ratios, 0)
            chances = np.where(np.eye(k), 1 - _MIXED_UP, _MIXED_UP / max(k - 1, 1))
            rival = special.logsumexp(ratios, axis=1, b=chances)
            agreements = checked, cosines.diagonal().copy(), sd, rival
            return cls(prior.trust, prior.trust_sd, typical, worth, shots, *agreements)

        grid = prior.typical + prior.typical_sd * _TYPICAL_GRID
        each = map(given, special.expit(grid))
        fits = [special.logsumexp(x.log_density()[1]) + x.rival.sum() for x in each]
        return given(special.expit(special.softmax(fits - _TYPICAL_GRID**2 / 2) @ grid))

    @cached_property
    def evidence(self) -> np.ndarray:
        """Each description's log likelihood ratio, of apt to misleading."""
        logs = stats.norm.logpdf(self.agreement[:, None], [self.typical, 0], self.sd)
        ratios = logs[:, 0] - logs[:, 1] - self.rival
        return np.bincount(self.checked, ratios, len(self.shots)).astype(float)

    def log_density(self) -> tuple[np.ndarray, np.ndarray]:
        """A grid of logits of the trust, and their log density given the agreements alone."""
        logit = self.location + self.scale * _TRUST_GRID
        each = np.logaddexp(0, logit[:, None] + self.evidence) - np.logaddexp(0, logit[:, None])
        return logit, each.sum(axis=1) - _TRUST_GRID**2 / 2

    def apt(self) -> np.ndarray:
        """The probability that each description is apt, given the agreements alone."""
        logit, density = self.log_density()
        return special.softmax(density) @ special.expit(logit[:, None] + self.evidence)

    def terms(self) -> np.ndarray:
        """Each class's `evidence`, its least share, and what an apt description adds to that."""
        most = self.worth / (self.worth + np.maximum(2 * self.shots - 1, 0))
        return np.array([self.evidence, self.shots == 0, most * (self.shots > 0)])


@dataclass(frozen=True)
class Described:
    """Each class's description as a unit vector, and the ``share`` that it is expected to have.

    ``radius`` is how far the descriptions lie from their middle.
    """

    directions: np.ndarray
    radius: float
    trust: Trust
    share: np.ndarray

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        labels: np.ndarray,
        embedding: Embedding,
        named: np.ndarray | None,
        vectors: np.ndarray,
        prior: DescriptionPrior,
    ) -> tuple[Self, Support]:
        """``vectors`` are the descriptions' features. The support is that of the examples alone.

        In it, a class without any has its description's direction as its weights, and the middle
        of the classes has moved towards it.
        """
        seen, labels = np.unique(labels, return_inverse=True)
        offsets = embedding(vectors)
        offsets -= offsets.mean(axis=0)
        radius = np.sqrt(np.vecdot(offsets, offsets).mean()) or 1.0
        means, shots = np.zeros_like(offsets), np.zeros(len(offsets))
        support = Support.fit(X, labels, embedding, named) if len(X) else Support.empty(embedding)
        if len(X):
            weight, shots[seen] = support.groups.weight, support.groups.shots(labels)
            means[seen] = group_means(support.rows * weight[:, None], labels)
            means[seen] /= group_means(weight, labels)[:, None]
        trust = Trust.of(means, offsets, shots, prior)
        if 0 < len(seen) < len(offsets):
            # Along the descriptions, those classes lie as theirs do; elsewhere, as the others.
            along = np.linalg.lstsq(offsets.T, support.discriminant.origin, 1e-6)[0] @ offsets
            shift = (trust.typical * offsets[shots == 0] - along).sum(axis=0) / len(offsets)
            support = Support.fit(X, labels, embedding, named, shift)
        _, least, further = trust.terms()
        described = cls(unit_rows(offsets), radius, trust, least + further * trust.apt())
        return described, described._widened(support, seen, trust.typical * offsets)

    def scores(self, centred: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The ``scores`` of ``centred`` rows, with the expected share of each description."""
        return scores + self.share * (centred @ self.directions.T - scores)

    def worth(self) -> np.ndarray:
        """How many examples each description is expected to be worth."""
        return self.trust.worth * self.trust.apt()

    def _widened(self, support: Support, seen: np.ndarray, offsets: np.ndarray) -> Support:
        plain, strange, classes = support.discriminant, support.strangeness, len(offsets)
        weights, scores = self.directions.copy(), support.rows @ self.directions.T
        means, bias, counts = plain.origin + offsets, np.zeros(classes), np.full(classes, np.inf)
        weights[seen], bias[seen], scores[:, seen] = plain.weights, plain.bias, support.scores
        means[seen], counts[seen] = strange.means, strange.counts
        return replace(
            support,
            discriminant=replace(plain, weights=weights, bias=bias),
            strangeness=Strangeness(means, counts, strange.spread),
            labels=seen[support.labels],
            scores=scores,
        )

    def geometry(self) -> np.ndarray:
        """The covariates of the temperature's prior, beside those of the examples."""
        trust, share = self.trust, self.share.mean()
        apt, typical = trust.apt().mean() * bool(len(trust.checked)), np.log(trust.typical)
        chance = np.log(trust.sd[:, 1].mean() / 0.1) if len(trust.checked) else 0
        one_shot, none = trust.shots.max() == 1, not trust.shots.any()
        # Descriptions that were mixed up show an easy task as well as apt ones do.
        mixed = (1 - trust.apt()[trust.checked]) @ (1 - (1 - _MIXED_UP) * np.exp(-trust.rival))
        return np.array(
            [
                mixed / len(trust.shots),
                *(
                    share,
                    share * typical,
                    apt,
                    apt * typical,
                    apt * chance,
                    apt * one_shot * chance,
                ),
                *(apt * one_shot, apt * one_shot * typical, np.mean(trust.shots == 0)),
                np.log(len(trust.shots) / ((trust.shots > 0).sum() or 1)),
                *(none, none * np.log(max(self.radius, 0.05))),
            ]
        )
