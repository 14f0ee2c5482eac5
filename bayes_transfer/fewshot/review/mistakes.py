"""Which labelled examples may carry the wrong label."""

import numpy as np
import pandas as pd
from scipy import special, stats

from bayes_transfer.fewshot.fitted import Fitted

# A second look costs less than a wrong label, so the bar is well below a half.
THRESHOLD = 0.2
# Quantiles of the priors: LogNormal(log 12, 0.5), and Beta(1, 19) for one wrong label in twenty.
_TEMPERATURES = 12 * np.exp(0.5 * stats.norm.ppf((np.arange(24) + 0.5) / 24))
_ERROR_RATES = stats.beta.ppf((np.arange(16) + 0.5) / 16, 1, 19)


def table(fitted: Fitted) -> pd.DataFrame:
    """See `FewShotClassifier.check_labels`."""
    rows, labels, scores = fitted.support.held_out, fitted.support.labels, fitted.support.scores
    mistake, others = np.full(len(labels), np.nan), scores.copy()
    mistake[rows] = mistake_probabilities(scores[rows], labels[rows])
    others[np.arange(len(labels)), labels] = -np.inf
    suggested = pd.Series(fitted.classes[others.argmax(axis=1)], dtype=object)
    columns = {
        "position": np.arange(len(labels)),
        "label": fitted.classes[labels],
        "suggested": suggested.where(mistake >= 0).values,
        "mistake": mistake,
        "flagged": mistake > THRESHOLD,
    }
    found = pd.DataFrame(columns, pd.Index(fitted.samples, name="sample"))
    return found.sort_values("mistake", ascending=False, kind="stable")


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
