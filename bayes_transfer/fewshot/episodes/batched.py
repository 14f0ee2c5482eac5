"""`FewShotClassifier` with ``inference="map"``, on many episodes at once."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from bayes_transfer.fewshot import point_estimates
from bayes_transfer.fewshot.discriminant import MAX_FOLDS, Discriminant
from bayes_transfer.fewshot.episodes.sampling import Episodes
from bayes_transfer.fewshot.priors import Hyperprior
from bayes_transfer.fewshot.support import geometry
from bayes_transfer.fewshot.temperature import marginal_mode, softening
from bayes_transfer.inference.batched import minimise


def elliptical(whitened: np.ndarray, freedom: float, episodes: Episodes) -> np.ndarray:
    """Under a Gaussian or Student-t prior, given all rows times its factor. Its mean cancels."""
    labelled, new = point_estimates.span_coordinates(*episodes.take(whitened))
    weights = point_estimates.ridge_weights(labelled, episodes.labels, freedom, whitened.shape[1])
    return special.softmax(new @ weights.mT, axis=2)


def laplace(scaled: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Under a Laplace prior, given all rows times its scales. Its location cancels."""
    labelled, new = episodes.take(scaled)
    offsets = np.zeros((len(new), episodes.ways, labelled.shape[1]))
    weights = point_estimates.lasso_weights(labelled, episodes.labels, offsets, episodes.ways)
    return special.softmax(new @ weights.mT, axis=2)


def hierarchical(
    whole: np.ndarray,
    embedded: np.ndarray,
    fold_order: np.ndarray,
    hyperprior: Hyperprior,
    episodes: Episodes,
) -> np.ndarray:
    """Under the default prior, given all rows after each step of a directional `Embedding`."""
    order = np.argsort(fold_order[episodes.labelled], axis=2, kind="stable")
    episodes = replace(episodes, labelled=np.take_along_axis(episodes.labelled, order, axis=2))
    labels, width = episodes.labels, embedded.shape[1]
    labelled, new = _in_span(embedded, episodes)

    full = Discriminant.fit(labelled, labels, True, width)
    rows, new = full.centre(labelled), full.centre(new)
    scores, fold = full.centred_scores(rows), np.arange(len(labels)) % episodes.shots % MAX_FOLDS
    for k in np.unique(fold) if episodes.shots > 1 else ():
        without = Discriminant.fit(labelled[:, fold != k], labels[fold != k], True, width)
        scores[:, fold == k] = without.scores(labelled[:, fold == k])
    middle = whole[episodes.labelled].mean(axis=(1, 2))
    kept = labelled.var(axis=1).sum(axis=1) / np.maximum(1 - np.vecdot(middle, middle), 1e-300)
    median = hyperprior.median_temperature(geometry(rows, labels, full, kept, width))

    # Every row has length one, so all are softened alike.
    sd = np.sqrt(median / episodes.shots)[:, None, None]
    soft, scores = softening(sd**2), np.ascontiguousarray(scores.mT)
    prior = np.log(median * soft[:, 0, 0]), hyperprior.temperature_sd
    deviation = _joint_mode(sd * rows, scores, labels, *prior)
    temperature = marginal_mode(scores / soft, labels, *prior)[:, None, None]
    logits = temperature * full.centred_scores(new) + sd * new @ deviation.mT
    return special.softmax(logits / soft, axis=2)


def _in_span(embedded: np.ndarray, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates in the labelled rows' span, and one more for a new row's length outside it."""
    labelled, new = episodes.take(embedded)
    squares = np.vecdot(new, new)
    labelled, new = point_estimates.span_coordinates(labelled, new)
    outside = np.sqrt(np.maximum(squares - np.vecdot(new, new), 0))
    return np.pad(labelled, [(0, 0), (0, 0), (0, 1)]), np.dstack([new, outside])


def _joint_mode(
    design: np.ndarray, scores: np.ndarray, labels: np.ndarray, log_median: np.ndarray, sd: float
) -> np.ndarray:
    """The deviations (episode, class, feature) at the mode of `models.hierarchical_model`."""
    shape = (*scores.shape[:2], design.shape[2])
    scale = (sd**-2 + len(labels) / 2) ** -0.5

    def objective(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance, flat = scale * position[:, 0], position[:, 1:]
        centre = np.exp(log_median + distance)[:, None, None] * scores
        loss, slope = point_estimates.cross_entropy(
            centre + flat.reshape(shape) @ design.mT, labels
        )
        by_temperature = scale * ((slope * centre).sum(axis=(1, 2)) + distance / sd**2)
        gradient = np.column_stack([by_temperature, (slope @ design).reshape(flat.shape) + flat])
        return loss + (np.vecdot(flat, flat) + (distance / sd) ** 2) / 2, gradient

    start = np.zeros((shape[0], 1 + shape[1] * shape[2]))
    return minimise(objective, start, 1e-4)[:, 1:].reshape(shape)
