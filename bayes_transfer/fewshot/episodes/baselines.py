"""The usual few-shot heads, at their usual settings. Each takes all rows, then the episodes."""

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.episodes.sampling import Episodes
from bayes_transfer.fewshot.weights.point_estimates import ridge_weights, span_coordinates

# scikit-learn's C, over the range of the thesis's Figure 4.7.
CANDIDATE_VARIANCES = np.logspace(-5, 1, 7)
_FOLDS = 5


def logistic(X: np.ndarray, degrees: float, episodes: Episodes) -> np.ndarray:
    """Logistic regression without an intercept, under standard normal or Student-t weights."""
    labelled, new = span_coordinates(*episodes.take(X))
    weights = ridge_weights(labelled, episodes.labels, degrees, X.shape[1])
    return special.softmax(new @ weights.mT, axis=2)


def unregularised_logistic(X: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Few rows are separable, so the likelihood has no maximum: this is where L-BFGS stops."""
    model = LogisticRegression(alpha=0, fit_intercept=False, solver="lbfgs", max_iter=1000)
    pairs = zip(*span_coordinates(*episodes.take(X)), strict=True)
    return np.array([model.fit(rows, episodes.labels).predict_proba(new) for rows, new in pairs])


def cross_validated_logistic(X: np.ndarray, episodes: Episodes) -> np.ndarray:
    """`logistic` with the least variance of those that cross-validate best; NaN at one shot."""
    labelled, new = span_coordinates(*episodes.take(X))
    if episodes.shots == 1:
        return np.full((*new.shape[:2], episodes.ways), np.nan)
    labels, fold = episodes.labels, np.tile(np.arange(episodes.shots) % _FOLDS, episodes.ways)
    hits = np.zeros((len(CANDIDATE_VARIANCES), len(new)))
    for k in np.unique(fold):
        rest, held_out = span_coordinates(labelled[:, fold != k], labelled[:, fold == k])
        for tally, variance in zip(hits, CANDIDATE_VARIANCES, strict=True):
            guesses = _logits(rest, labels[fold != k], held_out, variance).argmax(axis=2)
            tally += (guesses == labels[fold == k]).sum(axis=1)
    best = CANDIDATE_VARIANCES[hits.argmax(axis=0), None, None]
    return special.softmax(_logits(labelled, labels, new, best), axis=2)


def nearest_neighbour(X: np.ndarray, episodes: Episodes) -> np.ndarray:
    """A softmax of each class's highest cosine similarity."""
    labelled, new = map(unit_rows, episodes.take(X))
    cosines = (new @ labelled.mT).reshape(*new.shape[:2], episodes.ways, -1)
    return special.softmax(cosines.max(axis=3), axis=2)


def prototypes(X: np.ndarray, episodes: Episodes) -> np.ndarray:
    """A softmax of minus the distance to each class mean: equation (4.2) of the thesis."""
    means, new = X[episodes.labelled].mean(axis=2), episodes.take(X)[1]
    new -= (origin := means.mean(axis=1, keepdims=True))
    means -= origin
    squared = np.vecdot(new, new)[..., None] - 2 * new @ means.mT + np.vecdot(means, means)[:, None]
    return special.softmax(-np.sqrt(np.maximum(squared, 0)), axis=2)


def simpleshot(normalised: np.ndarray, episodes: Episodes) -> np.ndarray:
    """A softmax of the cosine with each class mean, of rows already centred and of length one."""
    means = unit_rows(normalised[episodes.labelled].mean(axis=2))
    return special.softmax(episodes.take(normalised)[1] @ means.mT, axis=2)


def _logits(
    labelled: np.ndarray, labels: np.ndarray, new: np.ndarray, variance: float | np.ndarray
) -> np.ndarray:
    sd = np.sqrt(variance)
    return sd * new @ ridge_weights(sd * labelled, labels).mT
