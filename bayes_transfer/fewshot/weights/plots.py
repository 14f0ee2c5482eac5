"""Pictures of weights, and of what a prior predicts."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special
from sklearn.base import BaseEstimator
from sklearn.manifold import TSNE

from bayes_transfer.data import validation
from bayes_transfer.diagnostics.figures import new_figure
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.runtime.types import Seed, TableLike

# The sets of weights that a check draws, the rows that it shows, and the classes of its task.
_REPLICATES, _MOST_ROWS, _WAYS = 20, 1000, 5


def plot_prior_check(
    prior: WeightPrior, X: TableLike | None = None, *, random_state: Seed = 0
) -> Figure:
    """Predictive checks: the base weights beside sets of as many drawn from the fitted ``prior``.

    Given features ``X``, one more panel shows the prior predictive of a task: how confident five
    new classes' weights would be about those rows, before any label is seen.
    """
    rng, weights = validation.random_generator(random_state), (prior := _prior_of(prior)).weights_
    if X is not None:
        X = validation.read_features(X).values[:_MOST_ROWS]
        prior._check_width(X.shape[1], "X has")
    weights = weights[rng.permutation(len(weights))[:_MOST_ROWS]]
    real = _statistics(weights)
    drawn = [_statistics(prior.sample(len(weights), rng)) for _ in range(_REPLICATES)]

    panels = len(real) + (X is not None)
    figure = new_figure(3.3 * panels, 3)
    axes = figure.subplots(1, panels)
    for ax, (name, values) in zip(axes, real.items(), strict=False):
        every = np.concatenate([values, drawn[0][name]])
        edges = np.linspace(every.min(), every.max(), min(60, 5 + int(len(values) ** 0.5)))
        for i, replicate in enumerate(drawn):
            label = None if i else "drawn from the prior"
            ax.stairs(*np.histogram(replicate[name], edges), color="C0", alpha=0.3, label=label)
        ax.stairs(*np.histogram(values, edges), color="black", lw=1.5, label="base weights")
        ax.set(xlabel=name, ylabel="Count")
    axes[0].set_yscale("log")
    if X is not None:
        logits = prior.sample(100 * _WAYS, rng).reshape(-1, _WAYS, X.shape[1]) @ X.T
        confidence = special.softmax(logits, axis=1).max(axis=1).ravel()
        axes[-1].hist(confidence, 32, range=(1 / _WAYS, 1), density=True, color="C0", alpha=0.6)
        axes[-1].set(xlabel=f"Prior confidence, {_WAYS} classes", ylabel="Density")
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    return figure


def plot_weights(fitted: BaseEstimator, *, ax: Axes | None = None, random_state: Seed = 0) -> Axes:
    """The t-SNE picture of a prior's base weights (the thesis's Figure 4.3), by their direction.

    Given a classifier that was fitted under the prior, its classes' posterior means are there
    too. Base classes are coloured by the superclasses that the prior was given, if any.
    """
    prior = _prior_of(fitted)
    old, groups = prior.weights_, prior._state.superclasses
    new = None if isinstance(fitted, WeightPrior) else fitted.weights_.mean("draw")
    rows = unit_rows(np.concatenate([old, old[:0] if new is None else new]) - old.mean(axis=0))
    seed = int(validation.random_generator(random_state).integers(2**31))
    embedding = TSNE(perplexity=min(len(old) / 10 + 1, 30), init="random", random_state=seed)
    places = embedding.fit_transform(rows)

    ax = ax or plt.subplots(figsize=(7.5, 5.5), layout="constrained")[1]
    groups = np.full(len(old), "base classes") if groups is None else groups
    names, handles = [str(name) for name in np.unique(groups)], []
    for i, name in enumerate(np.unique(groups)):
        colour = plt.colormaps["tab20"](i % 20 if len(names) > 1 else 1)
        x, y = places[: len(old)][groups == name].T
        handles.append(ax.scatter(x, y, np.clip(4000 / len(old), 8, 36), color=colour))
    if new is not None:
        x, y = places[len(old) :].T
        handles.append(ax.scatter(x, y, 110, marker="*", color="black"))
        names.append("new classes")
        for name, place in zip(new["class"].to_numpy(), places[len(old) :], strict=True):
            ax.annotate(str(name), place, (5, 5), textcoords="offset points", parse_math=False)
    if len(names) <= 21:
        legend = ax.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
        plt.setp(legend.get_texts(), parse_math=False)
    ax.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    return ax


def _prior_of(fitted: BaseEstimator) -> WeightPrior:
    prior = fitted if isinstance(fitted, WeightPrior) else getattr(fitted, "prior_", None)
    if prior is None:
        raise TypeError(
            "Pass a fitted weight prior, or a classifier that was fitted under one, such as "
            "FewShotClassifier(prior=bt.fewshot.GaussianPrior())."
        )
    return prior


def _statistics(weights: np.ndarray) -> dict[str, np.ndarray]:
    centred = weights - weights.mean(axis=0)
    cosines = unit_rows(centred) @ unit_rows(centred).T
    np.fill_diagonal(cosines, -1)
    return {
        "Single weights": weights.ravel(),
        "Distance of a class from the mean": np.linalg.norm(centred, axis=1),
        "Cosine with the nearest class": cosines.max(axis=1),
    }
