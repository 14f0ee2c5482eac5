"""Compare few-shot methods on episodes of the user's own data."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy import stats

from bayes_transfer.backbones.features import embed, is_samples
from bayes_transfer.backbones.zoo import BackboneLike
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.diagnostics import calibration
from bayes_transfer.fewshot.episodes import methods as known
from bayes_transfer.fewshot.episodes.sampling import Episodes, Method, check_sizes
from bayes_transfer.fewshot.reading import Samples, choose_source, labelled_samples
from bayes_transfer.fewshot.review.report import UNCHECKED
from bayes_transfer.inference.compiling.sizes import blas_threads_for
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.inference.sampling import method_named
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import Seed
from bayes_transfer.runtime.workers import spread

if TYPE_CHECKING:
    from dask.distributed import Client

MAX_EPISODES = 100_000
MEASURES = ("accuracy", "nll", "brier", "ece", "coverage", "set_size")
_MEANS = tuple(name for name in MEASURES if name != "ece")
# The usual number of bins for the calibration error, and the bootstrap's resamples and level.
_BINS = 15
_RESAMPLES = 500
_LEVEL = 0.95


def evaluate(
    X: Samples,
    y: PerSample | None = None,
    methods: known.Methods = known.DEFAULT,
    *,
    backbone: BackboneLike | None = "auto",
    ways: int = 5,
    shots: int | Sequence[int] = (1, 5),
    queries: int = 15,
    episodes: int = 600,
    inference: str = "map",
    prob: float = 0.9,
    client: Client | None = None,
    progressbar: bool = True,
    random_state: Seed = None,
) -> xr.Dataset:
    """Score methods on the same random N-way k-shot episodes.

    Parameters
    ----------
    X, y, backbone
        Labelled images, texts or features, and the network that makes or made the features, as in
        `FewShotClassifier`.
    methods
        A list, or a dict by name, of any of these:

        - ``"hierarchical"``, ``"isotropic"`` or a weight prior: `FewShotClassifier` under it;
        - ``"hierarchical+unlabelled"``, which is also given the queries as unlabelled examples;
        - the baselines ``"logistic-unregularised"``, ``"logistic-variance"``, ``"logistic-cv"``,
          ``"nearest-neighbour"``, ``"prototypes"`` and ``"simpleshot"``;
        - a scikit-learn classifier with ``predict_proba``. A `FewShotClassifier` keeps its
          settings, but for its backbone.
    ways, shots, queries
        An episode's classes, and its labelled and its scored samples from each. Several values of
        ``shots`` share their classes and queries.
    inference
        For the priors among ``methods``. MAP runs in batches; ``"nuts"`` takes a second or more
        an episode.
    prob
        That of the credible sets whose coverage is measured.
    client
        A ``dask.distributed.Client``, whose workers then extract the features and run the episodes.

    Returns
    -------
    xarray.Dataset
        ``accuracy``, ``nll``, ``brier``, ``ece``, ``coverage`` and ``set_size`` over ``(classifier,
        shots, estimate)``, where ``estimate`` is the ``"mean"`` and the ``"lower"`` and ``"upper"``
        ends of a 95% interval. ``difference`` has each ``measure`` of a ``classifier`` minus that
        of ``versus``, with paired intervals. ``by_episode`` has the measures but for ECE, which is
        of all episodes pooled; ``bin_*`` are the reliability diagrams. The intervals come from
        resampling episodes, so they describe these samples, not others of their kind.
    """
    named = known.by_name(methods)
    ways = validation.positive_integer("ways", ways, least=2)
    sizes = sorted({validation.positive_integer("shots", k) for k in np.atleast_1d(shots).tolist()})
    queries = validation.positive_integer("queries", queries)
    episodes = validation.positive_integer("episodes", episodes, least=2)
    if not sizes or episodes > MAX_EPISODES:
        raise ValueError(
            f"Give at least one value of shots, and at most {MAX_EPISODES:,} episodes."
        )
    method_named(inference)
    prob, rng = validation.probability("prob", prob), validation.random_generator(random_state)

    backbone, _ = choose_source(X, backbone, "whole", known.backbone_for(named))
    if samples := is_samples(X):
        given, names = labelled_samples(X, y, backbone)
    else:
        names = validation.labels_of(table := validation.read_features(X), y)
    classes, labels = validation.read_classes(names)
    check_sizes(classes, labels, ways, sizes[-1], queries)
    if samples:
        features = embed(given, backbone, "whole", None, progressbar, client=client)[0]
        table = validation.read_features(features)
    rows = table.values.astype(float)
    prepared = [known.prepare(method, rows, backbone, inference) for method in named.values()]
    drawn = Episodes.draw(labels, ways, sizes[-1], queries, episodes, rng)

    # A batch has at most 50 episodes, and fewer if their rows would take over 32 MiB.
    step = int(np.clip(2**22 // (ways * (sizes[-1] + queries) * rows.shape[1]), 1, 50))
    batches = [slice(start, start + step) for start in range(0, episodes, step)]
    jobs = ((m, drawn.part(batch, k)) for m, k, batch in product(range(len(named)), sizes, batches))
    tallies, missed = [], 0
    total = len(named) * len(sizes) * episodes
    with progress(None, "Episodes", "fit", progressbar, total=total) as bar:
        for scored, warned in spread(_score, (prepared, prob), jobs, client):
            tallies.append(scored)
            missed += warned
            bar.update(len(scored))
    if missed:
        warn(
            f"{missed} of {total} fits did not pass their convergence check, and were scored all "
            "the same. Fit one episode by itself to see why.",
            ConvergenceWarning,
        )
    stacked = np.concatenate(tallies).reshape(len(named), len(sizes), episodes, -1)
    results = summarise(stacked, list(named), sizes, rng)
    return results.assign_attrs(ways=ways, queries=queries, episodes=episodes, prob=prob)


def _score(shared: tuple[list[Method], float], job: tuple[int, Episodes]) -> tuple[np.ndarray, int]:
    """The `tally` of a batch, and the number of its fits that warned of poor convergence."""
    (prepared, prob), (method, episodes) = shared, job
    with blas_threads_for(len(episodes.labels) ** 2), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.filterwarnings("ignore", UNCHECKED)  # The queries check them.
        probabilities = prepared[method](episodes)
    for other in (w for w in seen if w.category is not ConvergenceWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    missed = sum(w.category is ConvergenceWarning for w in seen)
    return tally(probabilities, episodes.truth, prob), missed


def tally(probabilities: np.ndarray, truth: np.ndarray, prob: float) -> np.ndarray:
    """Per episode, one row: the mean of each of `_MEANS`; then, in each bin of confidence, the
    count of predictions, their total confidence and their hits.
    """
    episodes, queries, ways = probabilities.shape
    if np.isnan(probabilities).any():
        return np.full((episodes, len(_MEANS) + 3 * _BINS), np.nan)
    pooled = probabilities.reshape(-1, ways)
    each = calibration.pointwise(pooled, np.tile(truth, episodes), prob)
    means = [each[name].reshape(episodes, queries).mean(axis=1) for name in _MEANS]
    confidence = pooled.max(axis=1)
    cells = np.repeat(np.arange(episodes), queries) * _BINS + calibration.bin_of(confidence, _BINS)
    sums = (
        np.bincount(cells, values, episodes * _BINS).reshape(episodes, _BINS)
        for values in (None, confidence, each["accuracy"])
    )
    return np.column_stack([*means, *sums])


def summarise(
    tallies: np.ndarray, methods: Sequence[str], shots: Sequence[int], rng: np.random.Generator
) -> xr.Dataset:
    """See `evaluate`. ``tallies`` are (method, shots, episode, column)."""
    episodes = tallies.shape[2]
    estimate = _measures(tallies.mean(axis=2))
    resampled = _measures(
        rng.multinomial(episodes, [1 / episodes] * episodes, _RESAMPLES) @ tallies / episodes
    )
    quantile = stats.t.ppf((1 + _LEVEL) / 2, episodes - 1) * np.sqrt(episodes / (episodes - 1))

    def with_bounds(mean: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return mean[..., None] + np.multiply.outer(quantile * draws.std(axis=-1), [0, -1, 1])

    # A dimension called "method" could not be chosen with xarray's `sel(method=...)`.
    dims = ("classifier", "shots", "estimate")
    results = {
        name: (dims, values.clip(0, 1 if name in ("accuracy", "ece", "coverage") else None))
        for name, values in zip(MEASURES, with_bounds(estimate, resampled), strict=True)
    }
    paired = with_bounds(
        *(values[:, :, None] - values[:, None] for values in (estimate, resampled))
    )
    count, confidence, hits = np.split(tallies[..., len(_MEANS) :].sum(axis=2), 3, axis=-1)
    by_bin, occupied = ("classifier", "shots", "bin"), np.where(count > 0, count, np.nan)
    by_episode = np.moveaxis(tallies[..., : len(_MEANS)], -1, 0)
    by_episode = np.insert(by_episode, MEASURES.index("ece"), np.nan, axis=0)
    return xr.Dataset(
        {
            **results,
            "difference": (("measure", "classifier", "versus", "shots", "estimate"), paired),
            "by_episode": (("measure", "classifier", "shots", "episode"), by_episode),
            "bin_count": (by_bin, count),
            "bin_confidence": (by_bin, confidence / occupied),
            "bin_accuracy": (by_bin, hits / occupied),
        },
        {
            "classifier": list(methods),
            "versus": list(methods),
            "shots": list(shots),
            "estimate": ["mean", "lower", "upper"],
            "measure": list(MEASURES),
        },
    )


def _measures(means: np.ndarray) -> np.ndarray:
    """`MEASURES` along a new first axis, from tallies that are averaged over episodes."""
    count, confidence, hits = np.split(means[..., len(_MEANS) :], 3, axis=-1)
    ece = np.abs(confidence - hits).sum(axis=-1) / count.sum(axis=-1)
    return np.insert(np.moveaxis(means[..., : len(_MEANS)], -1, 0), MEASURES.index("ece"), ece, 0)
