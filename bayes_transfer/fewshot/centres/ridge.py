"""The ridge regression by which a class's examples move its weights away from a weight prior.

A prior that is fitted to a network's own softmax weights is far too narrow for a few examples to
move, and widening it adds as much noise as signal. So the weights get a further term: a ridge
regression of the labels on the features, under the prior's covariance, times an inferred scale.
Rows may have a leading axis of tasks that share their labels.
"""

import numpy as np

from bayes_transfer.fewshot.centres.groups import Groups
from bayes_transfer.fewshot.centres.scatter import ridge_regression

# The penalty, in units of the rows' total variance.
_RIDGE = 0.3


def geometry(shots: np.ndarray) -> np.ndarray:
    """The covariates from which the scale's prior is predicted."""
    return np.array([1, np.log(len(shots)), np.mean(1 / shots)])


def held_out_fits(
    rows: np.ndarray, labels: np.ndarray, groups: Groups
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients (class, feature), and each row's scores from the fit without its fold."""
    centre = _ridge(rows, labels, groups.weight)
    scores = rows @ centre.mT
    for out in groups.splits():
        without = _ridge(rows[..., ~out, :], labels[~out], groups.weight[~out])
        scores[..., out, :] = rows[..., out, :] @ without.mT
    return centre, scores


def _ridge(rows: np.ndarray, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Regress the class indicators on the rows, weighted so that every class counts alike."""
    counts = np.bincount(labels, weight)
    share = weight / counts[labels] * counts.mean()
    mean = (share @ rows / share.sum())[..., None, :]
    ridge = _RIDGE * np.square(rows - mean).sum(axis=-1) @ share / share.sum()
    root = np.sqrt(share)[:, None]
    targets = np.eye(len(counts))[labels] - 1 / len(counts)
    return ridge_regression(rows * root, targets * root, np.maximum(ridge, 1e-300)).mT
