"""What the classifier knows of a batch beyond its probabilities, for the model of true classes."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from bayes_transfer.backbones import zoo
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.predictive import Predictive
from bayes_transfer.fewshot.reading import Batch
from bayes_transfer.inference.forward import evenly_spaced
from bayes_transfer.labels import batch as labels
from bayes_transfer.labels.predictions import Predictions

# The kernel regression learns from at most so many examples, and so many audited rows.
_EXAMPLES = 2000
# Its ridge, and the logits by which a row that is all of a new class beats one that is none of it.
_RIDGE, _LOGITS = 0.1, 10


def labels_batch(fitted: Fitted, even: Predictive, batch: Batch) -> labels.Batch:
    """``even`` predicts for equally common classes."""
    if not len(batch):
        raise ValueError("X is empty, so there is nothing to count. Pass one or more samples.")
    likeness = _likeness(fitted, batch) if batch.audit.new else None
    samples = pd.Index(batch.samples, tupleize_cols=False)
    predictions = _predictions(even, batch.values)
    return labels.Batch(predictions, batch.audit, samples, batch.covariates, likeness)


def _predictions(even: Predictive, X: np.ndarray) -> Predictions:
    """Find the scale of the errors from the classifier's own posterior.

    Each of its draws implies other mean probabilities for the batch. The delta method turns their
    spread into one of logits, which adds to that of the errors on another occasion.
    """
    mean = even.mean(X)
    classes, occasion = mean.shape[1], zoo.constants()["counts"]["error_sd"]
    predictions = Predictions.calibrated(mean, np.full(classes, occasion))
    some, weight = predictions.representative(max(4096 // classes, 64))
    slope = weight @ (mean * (1 - mean))[some] + 0.01 / classes
    spread = np.minimum((weight @ even.draws(X[some])).std(axis=0) / slope, 2)
    return replace(predictions, error_sd=np.hypot(spread, occasion))


def _likeness(fitted: Fitted, batch: Batch) -> np.ndarray:
    """Row x new class: a kernel ridge regression of its indicator on the embedded rows.

    It learns from the labelled examples and the audited rows. Each of the latter is predicted from
    the others alone, so that the audit shows how well the unaudited rows are.
    """
    support, audit = fitted.support, batch.audit
    rows = audit.rows[evenly_spaced(len(audit.rows), _EXAMPLES)]
    labelled = support.rows[evenly_spaced(len(support.rows), _EXAMPLES)]
    examples = np.r_[_embedded(support, batch.values[rows]), labelled]
    target = np.zeros((len(examples), audit.new))
    target[: len(rows)] = audit.position[rows, None] == len(fitted.classes) + np.arange(audit.new)
    squares = cdist(examples, examples, "sqeuclidean")
    width = squares.mean() / 2 or 1.0
    inverse = np.linalg.inv(np.exp(-squares / width) + _RIDGE * np.eye(len(examples)))
    weights, parts = inverse @ target, np.array_split(batch.values, 1 + len(batch) // 2048)

    def predict(X: np.ndarray) -> np.ndarray:
        x = _embedded(support, X)
        squares = np.vecdot(x, x)[:, None] - 2 * x @ examples.T + np.vecdot(examples, examples)
        return np.exp(-squares / width) @ weights

    likeness = np.concatenate([*map(predict, parts)])
    likeness[rows] = (target - weights / inverse.diagonal()[:, None])[: len(rows)]
    return (_LOGITS * (likeness - likeness.mean(axis=0))).astype("f4")


def _embedded(support: Support, X: np.ndarray) -> np.ndarray:
    return support.discriminant.centre(support.embedding(X.astype(float)))
