"""`FewShotClassifier` with ``inference="map"``, by its own functions, on many episodes at once.

Each method gives the probabilities under one kind of prior, from all rows as that prior sees them.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from bayes_transfer.fewshot.centres import support
from bayes_transfer.fewshot.centres.groups import Groups
from bayes_transfer.fewshot.episodes.sampling import Episodes
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior
from bayes_transfer.fewshot.model.temperature import Marginal
from bayes_transfer.fewshot.weights import point_estimates, ridge


def elliptical(whitened: np.ndarray, degrees: float, episodes: Episodes) -> np.ndarray:
    """Under a literal Gaussian or Student-t prior, given all rows times its factor."""
    labelled, new = point_estimates.span_coordinates(*episodes.take(whitened))
    weights = point_estimates.ridge_weights(labelled, episodes.labels, degrees, whitened.shape[1])
    return special.softmax(new @ weights.mT, axis=2)


def laplace(scaled: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Under a literal Laplace prior, given all rows times its scales."""
    labelled, new = episodes.take(scaled)
    offsets = np.zeros((len(new), episodes.ways, labelled.shape[1]))
    weights = point_estimates.lasso_weights(labelled, episodes.labels, offsets, episodes.ways)
    return special.softmax(new @ weights.mT, axis=2)


def inferred_scale(whitened: np.ndarray, hyperprior: Hyperprior, episodes: Episodes) -> np.ndarray:
    """Under any weight prior, given all rows times its factor."""
    labelled, new = point_estimates.span_coordinates(*episodes.take(whitened))
    groups = Groups.independent(episodes.labels, episodes.shots)
    centre, scores = ridge.held_out_fits(labelled, episodes.labels, groups)
    geometry = ridge.geometry(groups.shots(episodes.labels))
    return _tempered(new @ centre.mT, scores, hyperprior, geometry, episodes, groups)


def hierarchical(
    whole: np.ndarray, embedded: np.ndarray, hyperprior: Hyperprior, episodes: Episodes
) -> np.ndarray:
    """Under the default prior, given all rows after each step of a directional `Embedding`."""
    labels, width = episodes.labels, embedded.shape[1]
    labelled, new = _in_span(embedded, episodes)
    groups = Groups.independent(labels, episodes.shots)
    full, scores, _ = support.held_out_fits(labelled, labels, groups, True, width)
    middle = whole[episodes.labelled].mean(axis=(1, 2))
    kept = labelled.var(axis=1).sum(axis=1) / np.maximum(1 - np.vecdot(middle, middle), 1e-300)
    geometry = support.geometry(full.centre(labelled), labels, full, kept, width)
    return _tempered(full.scores(new), scores, hyperprior, geometry, episodes, groups)


def in_order(key: np.ndarray, episodes: Episodes) -> Episodes:
    """With each class's labelled rows sorted by ``key``, as `Groups.independent` needs."""
    order = np.argsort(key[episodes.labelled], axis=2, kind="stable")
    return replace(episodes, labelled=np.take_along_axis(episodes.labelled, order, axis=2))


def _tempered(
    new: np.ndarray,
    scores: np.ndarray,
    hyperprior: Hyperprior,
    geometry: np.ndarray,
    episodes: Episodes,
    groups: Groups,
) -> np.ndarray:
    prior = hyperprior.temperature(geometry, groups.held_out)
    offsets = np.zeros(scores.shape[1:])
    marginal = Marginal.of(prior, scores, offsets, episodes.labels, groups.weight)
    return special.softmax(marginal.mode[:, None, None] * new, axis=2)


def _in_span(embedded: np.ndarray, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates in the labelled rows' span, and one more for a new row's length outside it."""
    labelled, new = episodes.take(embedded)
    squares = np.vecdot(new, new)
    labelled, new = point_estimates.span_coordinates(labelled, new)
    outside = np.sqrt(np.maximum(squares - np.vecdot(new, new), 0))
    return np.pad(labelled, [(0, 0), (0, 0), (0, 1)]), np.dstack([new, outside])
