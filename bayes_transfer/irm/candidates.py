"""Evaluate the fit at each strength on held-out rows, and choose one."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayes_transfer.irm import forward, selection
from bayes_transfer.irm.inputs import Examples
from bayes_transfer.irm.training import Rows, row_scores


def hold_out(examples: Examples, share: float, seed: int) -> np.ndarray:
    """A random share of each environment's rows, rounded down within each class."""
    strata = examples.environment
    if examples.classes is not None:
        strata = strata * len(examples.classes) + examples.y.astype(int)
    draws = pd.Series(np.random.default_rng(seed).random(len(strata)))
    return (draws.groupby(strata).rank() <= share * np.bincount(strata)[strata]).to_numpy(copy=True)


def evaluate(
    head: np.ndarray, rows: Rows, validation: tuple[np.ndarray, np.ndarray] | None
) -> dict[str, Any]:
    """One row of ``candidates_``."""
    outputs, weights, y = (
        forward.apply(head, rows.X),
        rows.weights(rows.evaluated),
        rows.y[rows.evaluated],
    )
    losses, slopes = row_scores(outputs, rows.y, rows.loss)
    loss, spread = weights @ losses[rows.evaluated], selection.instability(slopes, rows.environment)
    scores = {"loss": loss}
    if rows.loss == "squared":
        constant = weights @ (y - weights @ y) ** 2
    else:
        constant = special.entr(np.bincount(y.astype(int), weights)).sum()
        scores["accuracy"] = weights @ (forward.logits(outputs[rows.evaluated]).argmax(axis=1) == y)
    scores |= {"instability": spread, "extrapolated_loss": loss + selection.EXTRAPOLATION * spread}
    scores["collapsed"] = bool(loss > 0.995 * constant)
    if validation is not None:
        outputs = forward.apply(head, validation[0])
        scores["validation_loss"] = row_scores(outputs, validation[1], rows.loss)[0].mean()
        if rows.loss != "squared":
            scores["validation_accuracy"] = np.mean(
                forward.logits(outputs).argmax(axis=1) == validation[1]
            )
    return scores


def choose(table: pd.DataFrame, rule: str) -> int:
    """The position of the best candidate. Whatever went wrong is reported."""
    scores = table[selection.RULES[rule][0]].to_numpy()
    if not (sound := np.isfinite(scores)).all():
        message = (
            f"The loss diverged at the strengths {table.index[~sound].tolist()}. Use lower ones, "
            "or check the data for extreme values."
        )
        if not sound.any():
            raise ValueError(message)
        warnings.warn(message, selection.TrainingWarning, stacklevel=3)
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
            selection.TrainingWarning,
            stacklevel=3,
        )
    return best
