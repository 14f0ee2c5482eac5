"""A binary target with a few local rows: borrowing, against pooling and a refitted intercept."""

import warnings

import numpy as np
import pandas as pd
from scipy import optimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import bayes_transfer as bt
from tests.benchmarks.multitask.tables import numeric
from tests.benchmarks.regression.tables import GROUPS, task


def refitted(logits, y, new):
    """The intercept by maximum likelihood, with half an event and half a non-event added."""
    rate = (y.sum() + 0.5) / (len(y) + 1)
    return expit(new + optimize.brentq(lambda a: expit(logits + a).mean() - rate, -30, 30))


def local_rows(group: str = "binary", labelled: int = 30, repeats: int = 4, rows: int = 300):
    """Up to four sites of each table are the target in turn; the others keep ROWS rows."""
    warnings.simplefilter("ignore")
    records = {}
    for name, X, y, site in map(task, GROUPS[group]):
        y, site, losses = pd.factorize(y, sort=True)[0], site.astype(str).to_numpy(), []
        names, counts = np.unique(site, return_counts=True)
        for repeat, target in np.ndindex(repeats, min((counts > 2 * labelled).sum(), 4)):
            rng, target = np.random.default_rng(repeat), names[counts > 2 * labelled][target]
            order = {k: rng.permutation(np.flatnonzero(site == k)) for k in names}
            seen = np.concatenate([order[k][: labelled if k == target else rows] for k in names])
            new, own = order[target][labelled:][:500], site[seen] == target
            fit = bt.MultiTaskClassifier(inference="laplace", random_state=0)
            ours = fit.fit(X.iloc[seen], y[seen], site[seen]).predict_proba(X.iloc[new], target)
            x, later = numeric(X.iloc[seen], X.iloc[new])
            pooled = LogisticRegression(max_iter=1000).fit(x, y[seen]).predict_proba(later)
            others = LogisticRegression(max_iter=1000).fit(x[~own], y[seen][~own]).decision_function
            updated = refitted(others(x[own]), y[seen][own], others(later))
            losses.append([log_loss(y[new], p, labels=[0, 1]) for p in (ours, pooled, updated)])
        ours, *others = np.mean(losses, axis=0)
        records[name] = ours / np.array(others)
        print(
            name, "over pooling and over a refitted intercept:", records[name].round(3), flush=True
        )
    print("geometric means", np.exp(np.log([*records.values()]).mean(axis=0)).round(3))
