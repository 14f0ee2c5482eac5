"""Counts and accepted predictions for batches of 300, beside QuaPy, ppi-python and MAPIE."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure
from scipy import stats

import bayes_transfer as bt
from tests.benchmarks.episodes import blind_features, scoring_features

app = typer.Typer()
WAYS, ROWS, AUDITED, AUDITED_TO_ACCEPT, PRECISION = 5, 300, 40, 30, 0.9
SETS = "flowers,vegetables,cartons,pacs"
# The faces are left out: five new photos of each are too few for a batch.
BLIND_SETS = (
    "clothes,clip art,numerals,newsgroups,newswire,genres,chat,senses,bugs,speeches,speakers"
)


def draw_batch(data, rng, ways, shots, concentration):
    """The shares are Dirichlet. A class with too few images repeats some."""
    ways = min(ways, len(set(data.labels)))
    X, y, rest, classes = data.episode(rng, [shots] * ways, queries=ROWS)
    counts = rng.multinomial(ROWS, rng.dirichlet(np.full(ways, concentration)))
    rows = [np.resize(np.flatnonzero(classes == c), n) for c, n in enumerate(counts)]
    rows = rng.permutation(np.concatenate(rows))
    return X, y, rest[rows], classes[rows]


def scored(name, lower, upper, counts):
    held = (np.asarray(lower) <= counts) & (counts <= np.asarray(upper))
    return {
        f"{name} coverage": held.mean(),
        f"{name} rare": held[counts <= 15].mean() if (counts <= 15).any() else np.nan,
        f"{name} absent": held[counts == 0].mean() if (counts == 0).any() else np.nan,
        f"{name} largest": held[counts.argmax()],
        f"{name} width": np.mean(upper - lower),
    }


def count_peers(X, y, new, truth, probabilities):
    """QuaPy's Bayesian method at its defaults, and prediction-powered means of the audit.

    Both give shares, so their ends are rounded to whole photos: a count of 0 can then be covered.
    `BayesianCC` needs ``pip install "quapy[bayes]"``.
    """
    from numpyro import validation_enabled
    from ppi_py import ppi_mean_ci
    from quapy.method.confidence import BayesianCC
    from sklearn.linear_model import LogisticRegression

    indicators = np.eye(probabilities.shape[1])[truth]
    counts, seen = indicators.sum(axis=0), indicators[:AUDITED]
    given = seen, probabilities[:AUDITED], probabilities[AUDITED:]
    ppi = np.clip(ppi_mean_ci(*given, alpha=0.1), 0, 1) * (ROWS - AUDITED) + seen.sum(axis=0)
    with validation_enabled(False):  # NumPyro 0.22's check of a multinomial cannot be traced.
        region = BayesianCC(LogisticRegression()).fit(X, y).predict_conf(new, 0.9)[1]
    quapy = ROWS * np.array([region.I_low, region.I_high])
    return scored("ppi-python", *ppi.round(), counts) | scored("QuaPy", *quapy.round(), counts)


def accepted_by_mapie(probabilities, right):
    from mapie.risk_control import BinaryClassificationController

    confidence, n = probabilities.max(axis=1)[:, None], AUDITED_TO_ACCEPT
    # So small an audit leaves no room for its default, a correction over 100 thresholds.
    search = {"list_predict_params": np.linspace(0, 0.8, 9), "fwer_method": "fixed_sequence"}
    controller = BinaryClassificationController(
        lambda x: np.c_[1 - x, x], "precision", PRECISION, confidence_level=0.9, **search
    )
    controller.calibrate(confidence[:n], right[:n].astype(int))
    if controller.best_predict_param is None:
        return np.zeros(len(right), bool)
    return controller.predict(confidence).astype(bool)


def batch_figures(data, rng, backbone, ways, shots, concentration, peers, accept):
    X, y, new, truth = draw_batch(data, rng, ways, shots, concentration)
    clf = bt.FewShotClassifier(backbone, random_state=0).fit(X, y)
    ways = len(clf.classes_)
    counts, probabilities = np.bincount(truth, minlength=ways), clf.predict_proba(new)
    right, figures = probabilities.argmax(axis=1) == truth, {}
    for name, audited in (("count", 0), ("audited", AUDITED)):
        found = clf.count(new, np.where(np.arange(ROWS) < audited, truth, None))
        figures |= scored(name, found["lower"].values, found["upper"].values, counts)
    seen = np.bincount(truth[:AUDITED], minlength=ways)
    rest = stats.betabinom(ROWS - AUDITED, seen + 1, AUDITED - seen + ways - 1)
    figures |= scored("audit alone", seen + rest.ppf(0.05), seen + rest.ppf(0.95), counts)

    if peers:
        figures |= count_peers(X, y, new, truth, probabilities)
    if not accept:
        return figures
    audit = np.where(np.arange(ROWS) < AUDITED_TO_ACCEPT, truth, None)
    accepted = {"accept": clf.accept(new, PRECISION, audit, closed_set=True).values}
    accepted["open accept"] = clf.accept(new, PRECISION, audit).values
    if peers:
        accepted["MAPIE"] = accepted_by_mapie(probabilities, right)
    for name, rows in accepted.items():
        holds = not rows.any() or right[rows].mean() >= PRECISION
        figures |= {f"{name} share": rows.mean(), f"{name} holds": holds}
    return figures


@app.command()
def coverage(
    images: Path,
    backbone: str = "dinov2-small",
    ways: int = WAYS,
    shots: int = 5,
    batches: int = 30,
    concentration: float = 1.0,
    sets: str = "",
    peers: bool = True,
    accept: bool = True,
    blind: bool = False,
):
    """The coverage and width of 90% intervals; "rare" classes have at most 15 rows."""
    table, sets = {}, sets or (BLIND_SETS if blind else SETS)
    for data in (blind_features if blind else scoring_features)(images, backbone, sets):
        rng = np.random.default_rng(0)
        with warnings.catch_warnings(record=True) as caught:
            settings = backbone, ways, shots, concentration, peers, accept
            rows = [batch_figures(data, rng, *settings) for _ in range(batches)]
        table[data.name] = pd.DataFrame(rows).astype(float).mean()
        table[data.name]["missed checks"] = sum(w.category is bt.ConvergenceWarning for w in caught)
    print(pd.DataFrame(table).round(2).to_string())


@app.command()
def picture(images: Path, path: Path):
    """The README's picture: one batch of flower photos, in which roses are rare."""
    [data], rng = scoring_features(images, "dinov2-small", "flowers"), np.random.default_rng(0)
    classes, sizes = np.unique(data.labels), [60, 85, 9, 51, 95]
    own = [rng.permutation(np.flatnonzero(data.labels == name)) for name in classes]
    labelled = np.concatenate([rows[:5] for rows in own])
    batch = rng.permutation(np.concatenate([r[5 : 5 + n] for r, n in zip(own, sizes, strict=True)]))
    clf = bt.FewShotClassifier(random_state=0).fit(data.X[labelled], data.labels[labelled])
    audit = np.where(np.arange(ROWS) < AUDITED, data.labels[batch], None)

    figure, places = Figure((8, 2.8), layout="constrained"), np.arange(WAYS)
    ax = figure.subplots()
    for shift, name, given in ((-0.2, "no audit", None), (0.2, f"{AUDITED} checked", audit)):
        count = clf.count(data.X[batch], given)
        ends = [count["mean"] - count["lower"], count["upper"] - count["mean"]]
        ax.errorbar(
            count["mean"], places + shift, xerr=ends, fmt="o", label=f"90% interval, {name}"
        )
    predicted = (clf.predict(data.X[batch])[:, None] == classes).sum(axis=0)
    ax.plot(predicted, places, "x", color="0.4", label="counted predictions")
    ax.plot(sizes, places, "k|", markersize=22, label="truth")
    ax.set(xlabel=f"Photos in a batch of {ROWS}", yticks=places, yticklabels=classes)
    ax.set_ylim(WAYS - 0.5, -0.5)
    figure.legend(loc="outside right center", frameon=False, labelspacing=1.4)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    app()
