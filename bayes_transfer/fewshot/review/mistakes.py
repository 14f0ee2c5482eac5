"""Which labelled examples may carry the wrong label."""

from __future__ import annotations

import numpy as np
from scipy import special, stats

from bayes_transfer.fewshot.centres.support import Support

# A second look costs less than a wrong label, so the bar is well below a half.
THRESHOLD = 0.2
# Quantiles of the priors: LogNormal(log 12, 0.5), and Beta(1, 19) for one wrong label in twenty.
_TEMPERATURES = 12 * np.exp(0.5 * stats.norm.ppf((np.arange(24) + 0.5) / 24))
_ERROR_RATES = stats.beta.ppf((np.arange(16) + 0.5) / 16, 1, 19)


def find(support: Support) -> tuple[np.ndarray, np.ndarray]:
    """Per example, the probability of a wrong label (NaN if unknown), and the best other class."""
    rows, labels = support.held_out, support.labels
    mistake, others = np.full(len(labels), np.nan), support.scores.copy()
    mistake[rows] = mistake_probabilities(support.scores[rows], labels[rows])
    others[np.arange(len(labels)), labels] = -np.inf
    return mistake, others.argmax(axis=1)


def mistake_probabilities(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """P(label_i is not true_i), given all labels and their held-out ``scores``, in the model::

        true_i  ~ Categorical(softmax(temperature * scores_i))
        label_i = true_i, or with probability error_rate any of the other classes

    The temperature and the error rate are summed out on a grid of their priors' quantiles.
    """
    examples, rates = np.arange(len(labels)), _ERROR_RATES[:, None, None]
    own = np.array([special.softmax(t * scores, axis=1)[examples, labels] for t in _TEMPERATURES])
    wrong = rates * (1 - own) / (scores.shape[1] - 1)
    seen = (1 - rates) * own + wrong
    return np.tensordot(special.softmax(np.log(seen).sum(axis=2)), wrong / seen)
