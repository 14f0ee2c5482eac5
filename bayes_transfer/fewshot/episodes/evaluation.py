"""Compare few-shot methods on episodes of the user's own data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayes_transfer.backbones.features import extract_features
from bayes_transfer.backbones.zoo import BackboneLike
from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import PerSample, is_images
from bayes_transfer.fewshot.episodes import methods as known
from bayes_transfer.fewshot.episodes import scoring
from bayes_transfer.fewshot.episodes.sampling import Episodes, Method, check_sizes
from bayes_transfer.fewshot.reading import Samples, choose_source, labelled_images
from bayes_transfer.inference.compiling.small_models import blas_threads_for
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.inference.sampling import method_named
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import Seed
from bayes_transfer.runtime.workers import spread

if TYPE_CHECKING:
    from dask.distributed import Client

MAX_EPISODES = 100_000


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
        Labelled images or features, and the network that makes or made the features, as in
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

    if is_images(X):
        given, names = labelled_images(X, y)
    else:
        names = validation.labels_of(table := validation.read_features(X), y)
    classes, labels = validation.read_classes(names)
    check_sizes(classes, labels, ways, sizes[-1], queries)
    backbone, _ = choose_source(X, backbone, "whole", known.backbone_for(named))
    if is_images(X):
        features = extract_features(given, backbone, progressbar=progressbar, client=client)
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
        for tally, warned in spread(_score, (prepared, prob), jobs, client):
            tallies.append(tally)
            missed += warned
            bar.update(len(tally))
    if missed:
        warn(
            f"{missed} of {total} fits did not pass their convergence check, and were scored all "
            "the same. Fit one episode by itself to see why.",
            ConvergenceWarning,
        )
    stacked = np.concatenate(tallies).reshape(len(named), len(sizes), episodes, -1)
    results = scoring.summarise(stacked, list(named), sizes, rng)
    return results.assign_attrs(ways=ways, queries=queries, episodes=episodes, prob=prob)


def _score(shared: tuple[list[Method], float], job: tuple[int, Episodes]) -> tuple[np.ndarray, int]:
    (prepared, prob), (method, episodes) = shared, job
    with blas_threads_for(len(episodes.labels) ** 2):
        probabilities, warned = known.run(prepared[method], episodes)
    return scoring.tally(probabilities, episodes.truth, prob), warned
