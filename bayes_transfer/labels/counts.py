"""The true classes of a whole batch: how many there are of each, and which predictions to trust."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_transfer.diagnostics.summaries import interval
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.compiling.sizes import pad, standard_size
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer
from bayes_transfer.labels.categorical import BLOCK, PREDICTIVE_DRAWS, choose, softmax

# The model sees a stratified sample of a large batch, with about this many probabilities in all.
_MODELLED = 2**14
# A set of predictions is accepted if its precision is reached with this posterior probability.
ASSURANCE = 0.95
_VARIABLES = ("intercept", "sharpness", "lapse", "share")


def count_model(
    scores: np.ndarray,
    weight: np.ndarray,
    error_sd: np.ndarray,
    audited_scores: np.ndarray,
    audited_weight: np.ndarray,
    audited_labels: np.ndarray,
    coords: Mapping[str, np.ndarray] | None = None,
) -> pm.Model:
    """The true classes of a batch, given the log probabilities ``scores`` of a classifier::

        share     ~ Dirichlet(1)
        error_c   ~ StudentT(4, 0, error_sd_c)
        sharpness ~ LogNormal(0, 0.3)
        lapse     ~ Beta(1, 50)
        class_i   ~ Categorical((1 - lapse) * softmax(sharpness * scores_i + log share + error)
                                + lapse * share)

    ``error`` is the classifier's bias towards each class, which is the same on all rows. ``lapse``
    is the rate of mistakes that it makes with full confidence. The shares must equal the batch's
    mean probabilities, so they and the errors determine each other. The model therefore samples
    ``intercept = log share + error``, and derives both from it.

    ``scores`` (row, class) assume equally common classes. The rows' ``weight`` sums to less than
    one, and the remainder is the weight of the Dirichlet prior. The audited rows' classes are
    observed; an audited row with a weight of zero is padding.
    """
    coords = {"class": np.arange(scores.shape[1]), **(coords or {})}
    with pm.Model(coords=coords, check_bounds=False, model=None) as model:
        intercept = pm.ZeroSumNormal("intercept", 10, dims="class")
        sharpness, lapse = pm.LogNormal("sharpness", 0, 0.3), pm.Beta("lapse", 1, 50)

        def probabilities(name: str, values: np.ndarray) -> pt.TensorVariable:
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
    def of(
        cls,
        probabilities: np.ndarray,
        draws_for: Callable[[np.ndarray], np.ndarray],
        occasion_sd: float,
        audit: np.ndarray,
    ) -> BatchModel:
        """Find the scale of the errors from the classifier's own posterior.

        ``draws_for(rows)`` gives draws (draw, row, class) of the ``probabilities``. Each draw
        implies other mean probabilities for the batch. The delta method turns their spread into
        one of logits, which adds to ``occasion_sd``, that of the errors on another occasion.
        """
        if not len(probabilities):
            raise ValueError("X is empty, so there is nothing to count. Pass one or more samples.")
        scores = np.log(probabilities, dtype="f4")
        some = _stratified(scores, max(_MODELLED // 4 // scores.shape[1], 64))
        draws, mean = draws_for(some), np.exp(scores[some])
        slope = (mean * (1 - mean)).mean(axis=0) + 0.01 / scores.shape[1]
        spread = np.minimum(draws.mean(axis=1).std(axis=0) / slope, 2)
        return cls(scores, np.hypot(spread, occasion_sd), audit)

    def data(self, padded: bool) -> dict[str, np.ndarray]:
        """The arguments of `count_model`. If ``padded``, most batches share one compilation."""
        rows = _stratified(self.scores, max(_MODELLED // self.scores.shape[1], 400))
        audited, (total, classes) = np.flatnonzero(self.audit >= 0), self.scores.shape
        size = standard_size(max(len(rows), 300)) if padded else len(rows)
        checked = standard_size(max(len(audited), 50)) if padded else len(audited)
        return {
            "scores": pad(self.scores[rows].astype(float), size),
            "weight": pad(np.full(len(rows), total / (total + classes) / len(rows)), size),
            "error_sd": self.error_sd,
            "audited_scores": pad(self.scores[audited].astype(float), checked),
            "audited_weight": pad(np.ones(len(audited)), checked),
            "audited_labels": pad(self.audit[audited], checked),
        }

    def sample(
        self, classes: np.ndarray, changes: Changes, options: Options, rng: np.random.Generator
    ) -> xr.DataTree:
        recipe = Recipe(count_model, self.data(padded=True), standardised=True)
        model = changes.apply(recipe.model(), _VARIABLES) if changes else recipe
        return infer(model, options, rng, {"class": classes})

    def classes(self, idata: xr.DataTree, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws (draw, row) of the true classes of some ``rows``, which are known where audited."""
        drawn = forward.thinned(idata["posterior"].to_dataset(), PREDICTIVE_DRAWS).isel(chain=0)
        fixed = idata["constant_data"]  # `pm.do` moves a variable there.
        intercept, sharpness, lapse, share = (
            (drawn if name in drawn else fixed)[name].broadcast_like(drawn["share"]).to_numpy()
            for name in _VARIABLES
        )
        scores, chosen = self.scores[rows].T.copy(), np.empty((len(share), len(rows)), np.int16)
        step = max(BLOCK // max(scores.size, 1), 1)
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
        """Draws (draw, class) of the number of rows in each class."""
        rows, classes = self.scores.shape
        drawn = (self.classes(idata, part, rng) for part in _parts(np.arange(rows)))
        return np.sum([[np.bincount(row, minlength=classes) for row in part] for part in drawn], 0)

    def accepted(
        self, idata: xr.DataTree, guesses: np.ndarray, precision: float, rng: np.random.Generator
    ) -> np.ndarray:
        """The most rows, taken by how likely their ``guesses`` are, that reach the ``precision``.

        The audited rows do not count towards it, and are accepted if they were right.
        """
        unchecked = np.flatnonzero(self.audit < 0)
        parts = _parts(unchecked)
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


def summarise(drawn: xr.Dataset, prob: float) -> xr.Dataset:
    """``mean``, ``lower`` and ``upper`` over ``class``, from one chain of draws of ``count``."""
    mean, lower, upper = interval(drawn["count"].to_numpy()[0], prob, whole=True)
    # The quantiles of a very skewed count may not enclose its mean.
    lower, upper = np.minimum(lower, np.floor(mean)), np.maximum(upper, np.ceil(mean))
    parts = {"mean": mean, "lower": lower.astype(int), "upper": upper.astype(int)}
    variables = {name: ("class", values) for name, values in parts.items()}
    return xr.Dataset(variables, {"class": drawn["class"]}, {"prob": prob, **drawn.attrs})


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    """Split the rows so that the draws of one part take little memory."""
    return np.array_split(rows, 1 + len(rows) // 4096)


def _stratified(scores: np.ndarray, most: int) -> np.ndarray:
    """A systematic sample of rows, evenly spread over predicted class and confidence."""
    order = np.lexsort([scores.max(axis=1), scores.argmax(axis=1)])
    count = min(most, len(order))
    return order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
