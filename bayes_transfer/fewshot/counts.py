"""The true classes of a whole batch: how many there are of each, and which predictions to trust."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.fewshot import zoo
from bayes_transfer.fewshot.head import PREDICTIVE_DRAWS, choose, softmax
from bayes_transfer.fewshot.predictive import Predictive
from bayes_transfer.fewshot.reduced import standard_size
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer

# The model sees so many probabilities of a larger batch, and no fewer rows than the second number.
_MODELLED, _LEAST_ROWS = 2**14, 400
# A set of predictions is accepted if its precision is reached with this posterior probability.
ASSURANCE = 0.95


def count_model(
    scores: np.ndarray,
    weight: np.ndarray,
    error_sd: np.ndarray,
    audited_scores: np.ndarray,
    audited_weight: np.ndarray,
    audited_labels: np.ndarray,
    coords: Mapping[str, Any] | None = None,
) -> pm.Model:
    """The true classes of a batch, given the log probabilities ``scores`` of a classifier::

        share     ~ Dirichlet(1)
        error_c   ~ StudentT(4, 0, error_sd_c)
        sharpness ~ LogNormal(0, 0.3)
        lapse     ~ Beta(1, 50)
        class_i   ~ Categorical((1 - lapse) * softmax(sharpness * scores_i + log share + error)
                                + lapse * share)

    A few-shot classifier errs by class, alike on all rows: that is ``error``. ``lapse`` is the rate
    of mistakes that it is sure of. The shares must equal the batch's mean probabilities, which ties
    them to the errors. So the model samples their sum, ``intercept``, and derives the two from it.

    ``scores`` (row, class) assume equally common classes. Rows count by their ``weight``, and
    what is left of one is the Dirichlet's own weight. The audited rows' classes are observed;
    one with a weight of zero is padding.
    """
    coords = {"class": range(scores.shape[1]), **(coords or {})}
    with pm.Model(coords=coords, check_bounds=False, model=None) as model:
        intercept = pm.ZeroSumNormal("intercept", 10, dims="class")
        sharpness, lapse = pm.LogNormal("sharpness", 0, 0.3), pm.Beta("lapse", 1, 50)

        def probabilities(name: str, values: np.ndarray) -> Any:
            logits = sharpness * pm.Data(name, values).T + intercept[:, None]
            return pt.special.softmax(logits, axis=0)

        weights = pm.Data("weight", weight)
        share = probabilities("scores", scores) @ weights + (1 - weights.sum()) / len(error_sd)
        share = pm.Deterministic("share", share, dims="class")
        error = intercept - pt.log(share)
        error = pm.Deterministic("error", error - error.mean(), dims="class")
        prior = pm.StudentT.dist(4, sigma=pm.Data("error_sd", error_sd, dims="class"))
        pm.Potential("error_prior", pm.logp(prior, error))
        pm.Potential("share_prior", pt.log(share))

        chances = probabilities("audited_scores", audited_scores)
        chances = (1 - lapse) * chances + lapse * share[:, None]
        real = pm.Data("audited_weight", audited_weight)
        observed = pm.Data("audited_labels", audited_labels)
        pm.Categorical("audit", (real * chances + (1 - real) / len(error_sd)).T, observed=observed)
    return model


@dataclass(frozen=True)
class BatchModel:
    """The data of `count_model` for one batch. ``audit`` holds positions, or -1 where unchecked."""

    scores: np.ndarray
    error_sd: np.ndarray
    audit: np.ndarray

    @classmethod
    def of(cls, predictive: Predictive, X: np.ndarray, audit: np.ndarray) -> BatchModel:
        """``predictive`` must assume equally common classes.

        Each of its draws gives the batch other mean probabilities. The errors by class that would
        explain them add to those that another occasion brings.
        """
        if not len(X):
            raise ValueError("X is empty, so there is nothing to count. Pass one or more samples.")
        scores = np.log(predictive.mean(X), dtype="f4")
        some = _some_rows(scores, max(_MODELLED // 4 // scores.shape[1], 64))
        draws, mean = predictive.draws(X[some]), np.exp(scores[some])
        slope = (mean * (1 - mean)).mean(axis=0) + 0.01 / scores.shape[1]
        spread = np.minimum(draws.mean(axis=1).std(axis=0) / slope, 2)
        return cls(scores, np.hypot(spread, zoo.constants()["counts"]["error_sd"]), audit)

    def data(self, padded: bool) -> dict[str, Any]:
        rows = _some_rows(self.scores, max(_MODELLED // self.scores.shape[1], _LEAST_ROWS))
        audited, (total, classes) = np.flatnonzero(self.audit >= 0), self.scores.shape

        def pad(values: np.ndarray, least: int) -> np.ndarray:
            size = standard_size(max(len(values), least)) if padded else len(values)
            return np.pad(values, [(0, size - len(values))] + [(0, 0)] * (values.ndim - 1))

        return {
            "scores": pad(self.scores[rows].astype(float), 300),
            "weight": pad(np.full(len(rows), total / (total + classes) / len(rows)), 300),
            "error_sd": self.error_sd,
            "audited_scores": pad(self.scores[audited].astype(float), 50),
            "audited_weight": pad(np.ones(len(audited)), 50),
            "audited_labels": pad(self.audit[audited], 50),
        }

    def sample(
        self, classes: np.ndarray, changes: Changes, options: Options, rng: np.random.Generator
    ) -> xr.DataTree:
        if changes:
            needs = ["intercept", "sharpness", "lapse", "share"]
            model = changes.apply(count_model(**self.data(True)), needs)
            return infer(model, options, rng, {"class": classes})
        recipe = Recipe(count_model, self.data(padded=True), standardised=True)
        return infer(recipe, options, rng, {"class": classes})

    def classes(self, idata: xr.DataTree, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(draw, row): the true classes of some ``rows``, which are known where audited."""
        drawn = forward.thinned(idata["posterior"].to_dataset(), PREDICTIVE_DRAWS).isel(chain=0)
        fixed = idata["constant_data"]  # `pm.do` moves a variable there.
        intercept, sharpness, lapse, share = (
            (drawn if name in drawn else fixed)[name].broadcast_like(drawn["share"]).to_numpy()
            for name in ("intercept", "sharpness", "lapse", "share")
        )
        scores, chosen = self.scores[rows].T.copy(), np.empty((len(share), len(rows)), np.int16)
        step = max(2**17 // max(scores.size, 1), 1)
        for start in range(0, len(share), step):
            k = slice(start, start + step)
            parts = (x[k, :, None].astype("f4") for x in (intercept, sharpness, lapse, share))
            shift, sharp, rate, shares = parts
            chances = softmax(sharp * scores + shift)
            chances *= 1 - rate
            chances += rate * shares
            chosen[k] = choose(chances, rng.random(chances[:, 0].shape, "f4"))
        return np.where(self.audit[rows] >= 0, self.audit[rows].astype(np.int16), chosen)

    def counts(self, idata: xr.DataTree, rng: np.random.Generator) -> np.ndarray:
        """(draw, class)."""
        rows, classes = self.scores.shape
        total: Any = 0
        for part in np.array_split(np.arange(rows), 1 + rows // 4096):
            drawn = self.classes(idata, part, rng)
            total = total + np.array([np.bincount(row, minlength=classes) for row in drawn])
        return np.asarray(total)

    def accepted(
        self, idata: xr.DataTree, guesses: np.ndarray, precision: float, rng: np.random.Generator
    ) -> np.ndarray:
        """The most rows, taken by how likely their ``guesses`` are, that reach the ``precision``.

        The audited rows do not count towards it, and are accepted if they were right.
        """
        unchecked = np.flatnonzero(self.audit < 0)
        parts = np.array_split(unchecked, 1 + len(unchecked) // 4096)
        right = np.hstack([self.classes(idata, part, rng) == guesses[part] for part in parts])
        means = idata["posterior"].to_dataset().mean(["chain", "draw"])
        logits = self.scores[unchecked] + means["intercept"].to_numpy()
        chance = softmax(logits)[np.arange(len(unchecked)), guesses[unchecked]]
        # Near certainty the recalibrated chance is rounded, so the classifier's own breaks ties.
        order = np.lexsort([-self.scores[unchecked, guesses[unchecked]], -chance])
        needed, reached = precision * np.arange(1, len(order) + 1), np.zeros(len(order))
        for draw in right:
            reached += draw[order].cumsum() >= needed - 1e-9
        assured = np.flatnonzero(reached >= ASSURANCE * len(right))
        accepted = self.audit == guesses
        accepted[unchecked[order[: assured[-1] + 1 if len(assured) else 0]]] = True
        return accepted


def _some_rows(scores: np.ndarray, most: int) -> np.ndarray:
    """Rows that are evenly spread over the predicted classes and their confidence."""
    order = np.lexsort([scores.max(axis=1), scores.argmax(axis=1)])
    count = min(most, len(order))
    return order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
