"""The classifier's models written plainly, with every weight sampled."""

import numpy as np
import pymc as pm

from bayes_transfer.fewshot.head import LogitSampler


def plain_model(clf):
    """The model that ``clf`` stands for, over all classes x features weights."""
    task = clf._posterior.task
    rows, _ = task.rows_and_scores(clf._fitted.features)
    with pm.Model() as model:
        standard = pm.Normal("standard", shape=(len(clf.classes_), rows.shape[1]))
        logits = rows @ (standard * task.head.weight_sd[:, None]).T + task.data["log_counts"]
        if task.hierarchical:
            logits += (
                pm.LogNormal("temperature", *task.data["temperature_prior"]) * task.data["scores"]
            )
        pm.Categorical("label", logit_p=logits, observed=task.data["labels"])
    return model


def plain_logits(clf, idata, X):
    """(chain, draw, sample, class) from draws of `plain_model`, less their mean over classes."""
    task = clf._posterior.task
    rows, scores = task.rows_and_scores(X)
    weights = idata["posterior"]["standard"].to_numpy() * task.head.weight_sd[:, None]
    logits = np.tensordot(weights, rows, (3, 1)).swapaxes(2, 3)
    if task.hierarchical:
        logits += idata["posterior"]["temperature"].to_numpy()[..., None, None] * scores
    return logits - logits.mean(axis=-1, keepdims=True)


def fast_logits(clf, X, unseen=True):
    """The same from all of the classifier's own draws; without ``unseen``, of the sampled part."""
    task, draws = clf._posterior.task, clf.idata_["posterior"].to_dataset()
    sampler = LogitSampler(task.head, draws, 10**9, seed=0)
    if not unseen:
        sampler._weights[-1] = 0
    logits = sampler(*task.rows_and_scores(X)).transpose(2, 0, 1).astype(float)
    logits = logits.reshape(draws.sizes["chain"], draws.sizes["draw"], *logits.shape[1:])
    return logits - logits.mean(axis=-1, keepdims=True)
