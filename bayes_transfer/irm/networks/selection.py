"""Choose among strengths of the penalty without seeing a test environment."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

from bayes_transfer.irm.inputs import Examples
from bayes_transfer.irm.networks import forward
from bayes_transfer.irm.networks.training import Rows, row_scores

# For each rule of selection: the column of `candidates_` that it minimises, and its description.
RULES = {
    "invariance": ("extrapolated_loss", "training environments: extrapolated loss"),
    "loss": ("loss", "training environments: held-out loss"),
    "validation": ("validation_loss", "the validation set"),
}
# The selection assumes that a new environment may lie this many times further from the average
# environment than the training ones do.
EXTRAPOLATION = 10


class TrainingWarning(UserWarning):
    """Training gave a predictor that is no better than a constant, or some of it diverged."""


def instability(slopes: np.ndarray, environment: np.ndarray) -> float:
    """The standard deviation over environments of their mean ``slopes``, beyond sampling noise.

    ``slopes`` are each row's derivative of the loss with respect to the scale of the outputs. An
    invariant predictor has the same mean in every environment, however noisy each is. The 95th
    percentile of the variance that sampling noise alone would give is subtracted.
    """
    counts = np.bincount(environment)
    means = np.bincount(environment, slopes) / counts
    squares = np.bincount(environment, (slopes - means[environment]) ** 2)
    # Adding the overall variance as one pseudo-observation stabilises a tiny environment's own.
    noise = np.mean((squares + slopes.var()) / counts**2)
    allowance = noise * stats.chi2.ppf(0.95, len(counts) - 1) / len(counts)
    return float(np.sqrt(np.maximum(means.var() - allowance, 0)))


def hold_out(examples: Examples, share: float, seed: int) -> np.ndarray:
    """A random share of each environment's rows, rounded down within each class."""
    strata = examples.environment
    if examples.classes is not None:
        strata = strata * len(examples.classes) + examples.y.astype(int)
    draws = pd.Series(np.random.default_rng(seed).random(len(strata)))
    return (draws.groupby(strata).rank() <= share * np.bincount(strata)[strata]).to_numpy(copy=True)


def evaluate(
    head: np.ndarray, rows: Rows, validation: tuple[np.ndarray, np.ndarray] | None
) -> dict[str, float]:
    """One row of ``candidates_``."""
    outputs = forward.apply(head, rows.X)
    weights, y = rows.weights(rows.evaluated), rows.y[rows.evaluated]
    losses, slopes = row_scores(outputs, rows.y, rows.loss)
    loss, spread = weights @ losses[rows.evaluated], instability(slopes, rows.environment)
    scores = {"loss": loss}
    if rows.loss == "squared":
        constant = weights @ (y - weights @ y) ** 2
    else:
        constant = special.entr(np.bincount(y.astype(int), weights)).sum()
        scores["accuracy"] = weights @ (forward.logits(outputs[rows.evaluated]).argmax(axis=1) == y)
    scores |= {"instability": spread, "extrapolated_loss": loss + EXTRAPOLATION * spread}
    scores["collapsed"] = bool(loss > 0.995 * constant)
    if validation is not None:
        outputs = forward.apply(head, validation[0])
        scores["validation_loss"] = row_scores(outputs, validation[1], rows.loss)[0].mean()
        if rows.loss != "squared":
            guesses = forward.logits(outputs).argmax(axis=1)
            scores["validation_accuracy"] = np.mean(guesses == validation[1])
    return scores


def choose(table: pd.DataFrame, rule: str) -> int:
    """The position of the best candidate, with a warning if any diverged or the best collapsed."""
    scores = table[RULES[rule][0]].to_numpy()
    if not (sound := np.isfinite(scores)).all():
        message = (
            f"The loss diverged at the strengths {table.index[~sound].tolist()}. Use lower ones, "
            "or check the data for extreme values."
        )
        if not sound.any():
            raise ValueError(message)
        warnings.warn(message, TrainingWarning, stacklevel=3)
    best = int(np.where(sound, scores, np.inf).argmin())
    if table["collapsed"].iloc[best]:
        cause = (
            "The penalty may have collapsed it, which happens if nothing is invariant: compare "
            "`candidates_`, or try a lower strength."
            if table.index[best]
            else "There may be nothing to learn, or too few samples."
        )
        warnings.warn(
            f"At strength {table.index[best]:g}, the predictor does no better than a constant on "
            f"held-out rows. {cause}",
            TrainingWarning,
            stacklevel=3,
        )
    return best
