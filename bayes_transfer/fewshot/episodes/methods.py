"""From what the user names as a method to a function of episodes.

`FewShotClassifier` with ``inference="map"`` is run by its own functions on many episodes at once.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, clone

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import softmax_weights
from bayes_transfer.backbones.zoo import BackboneLike
from bayes_transfer.data.validation import one_of
from bayes_transfer.fewshot.centres import ridge, support
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.groups import (
    Groups,
    copy_distance,
    fold_order,
    squared_distances,
)
from bayes_transfer.fewshot.classifier import FewShotClassifier
from bayes_transfer.fewshot.episodes import baselines
from bayes_transfer.fewshot.episodes.sampling import Episodes, Method
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, shipped_priors
from bayes_transfer.fewshot.model.temperature import Marginal
from bayes_transfer.fewshot.weights import point_estimates
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.densities import Elliptical, Laplace, times_factor

# A method's name, a weight prior or a classifier; and one or several of those.
type MethodLike = str | BaseEstimator
type Methods = MethodLike | Iterable[MethodLike] | Mapping[str, MethodLike]

DEFAULT = ("hierarchical", "logistic-cv", "nearest-neighbour", "prototypes", "simpleshot")
_BASELINES: dict[str, Callable[[np.ndarray, BackboneLike | None], Method]] = {
    "logistic-unregularised": lambda X, _: partial(baselines.unregularised_logistic, X),
    "logistic-variance": lambda X, backbone: partial(
        baselines.logistic, X * _weights_sd(X, backbone), np.inf
    ),
    "logistic-cv": lambda X, _: partial(baselines.cross_validated_logistic, X),
    "nearest-neighbour": lambda X, _: partial(baselines.nearest_neighbour, X),
    "prototypes": lambda X, _: partial(baselines.prototypes, X),
    "simpleshot": lambda X, _: partial(baselines.simpleshot, unit_rows(X - X.mean(axis=0))),
}
NAMES = ("hierarchical", "hierarchical+unlabelled", "isotropic", *_BASELINES)


def by_name(methods: Methods) -> dict[str, MethodLike]:
    """Check the user's methods, and name those that came without a name."""
    if isinstance(methods, str) or not isinstance(methods, Iterable) or hasattr(methods, "fit"):
        methods = [methods]
    if isinstance(methods, Mapping):
        pairs = [(str(name), method) for name, method in methods.items()]
    else:
        pairs = [(m if isinstance(m, str) else " ".join(repr(m).split()), m) for m in methods]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"methods must hold one or more with names that differ; got {[n for n, _ in pairs]}. "
            "Pass a dict from name to method."
        )
    for _, method in pairs:
        if isinstance(method, str):
            one_of("A method's name", method, NAMES)
        elif not (isinstance(method, WeightPrior) or hasattr(method, "predict_proba")):
            raise TypeError(
                "A method must be a name, a weight prior, or a classifier with predict_proba; "
                f"got {method!r}."
            )
    return dict(pairs)


def backbone_for(methods: Mapping[str, MethodLike]) -> str:
    """The default backbone, or one with softmax weights if any of the methods needs them."""
    priors = [getattr(method, "prior", method) for method in methods.values()]
    needed = (isinstance(p, WeightPrior) or p in ("isotropic", "logistic-variance") for p in priors)
    return zoo.WITH_SOFTMAX if any(needed) else zoo.DEFAULT


def prepare(
    method: MethodLike, X: np.ndarray, backbone: BackboneLike | None, inference: str
) -> Method:
    """Do once, for all rows ``X``, whatever does not depend on the episode."""
    unlabelled = False
    if isinstance(method, str):
        if method in _BASELINES:
            return _BASELINES[method](X, backbone)
        method, unlabelled = method.removesuffix("+unlabelled"), method.endswith("+unlabelled")
    if isinstance(method, str | WeightPrior):
        method = FewShotClassifier(prior=method, inference=inference)
    if not isinstance(method, FewShotClassifier):
        return partial(_one_by_one, X, method, False)

    classifier = clone(method).set_params(backbone=backbone, progressbar=False)
    classifier._check_parameters()
    if classifier.descriptions is not None:
        raise ValueError("The classes of an episode have no names. Leave out `descriptions`.")
    priors, prior = classifier._priors_for(backbone, X.shape[1])
    # Each fit is given features, so it need not load the network or fit the prior again.
    named = zoo.card_of(backbone) if zoo.reads(backbone) == "images" else backbone
    classifier.set_params(backbone=named, prior=prior or "hierarchical")
    loop = partial(_one_by_one, X, classifier, unlabelled)
    embedding = Embedding.fit(X, priors.nuisance)
    even = isinstance(classifier.class_frequencies, str) and classifier.class_frequencies != "batch"
    changed = classifier.priors or classifier.model
    if classifier.inference != "map" or unlabelled or changed or not even:
        return loop

    if prior is not None and classifier.literal:
        density = prior._state.density
        if isinstance(density, Elliptical) and len(density.means) == 1:
            return partial(baselines.logistic, times_factor(X, density.factors[0]), density.degrees)
        return partial(_laplace, X * density.scale) if isinstance(density, Laplace) else loop
    if not embedding.directional:
        return loop
    embedded = embedding.without_nuisance(whole := embedding.whole(X))
    if prior is None:
        fast = partial(_hierarchical, whole, embedded, priors.embeddings)
    else:
        whitened = times_factor(X, prior._state.density.factor)
        fast = partial(_inferred_scale, whitened, shipped_priors(None).linear)  # type: ignore[arg-type]
    return partial(_batched_if_plain, fast, loop, embedded, fold_order(embedded))


def _one_by_one(
    X: np.ndarray, template: BaseEstimator, unlabelled: bool, episodes: Episodes
) -> np.ndarray:
    """Fit a clone of any classifier to each episode, perhaps with its queries as unlabelled."""
    results = []
    for labelled, new, seed in zip(*episodes.take(X), episodes.seeds, strict=True):
        classifier = clone(template)
        if classifier.get_params(deep=False).get("random_state", 0) is None:
            classifier.set_params(random_state=int(seed))
        extra = {"unlabelled": new} if unlabelled else {}
        results.append(classifier.fit(labelled, episodes.labels, **extra).predict_proba(new))
    return np.array(results)


def _batched_if_plain(
    fast: Method, loop: Method, embedded: np.ndarray, order: np.ndarray, episodes: Episodes
) -> np.ndarray:
    """Fit episodes at once, except those whose labelled rows hold near-copies or are zero."""
    ranks = np.argsort(order[episodes.labelled], axis=2, kind="stable")  # For `Groups.independent`.
    episodes = replace(episodes, labelled=np.take_along_axis(episodes.labelled, ranks, axis=2))
    rows = embedded[episodes.labelled]
    limit = copy_distance(rows.reshape(len(rows), -1, rows.shape[-1]), episodes.labels)
    near = squared_distances(rows) <= limit[..., None, None]
    no_copies = near.sum(axis=(1, 2, 3)) == len(episodes.labels)
    plain = no_copies & order[episodes.labelled].all(axis=(1, 2))
    result = np.empty((len(plain), len(episodes.truth), episodes.ways))
    for method, own in ((fast, plain), (loop, ~plain)):
        if own.any():
            result[own] = method(episodes.part(own, episodes.shots))
    return result


def _laplace(scaled: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Under a literal Laplace prior, given all rows times its scales."""
    labelled, new = episodes.take(scaled)
    offsets = np.zeros((len(new), episodes.ways, labelled.shape[1]))
    weights = point_estimates.lasso_weights(labelled, episodes.labels, offsets, episodes.ways)
    return special.softmax(new @ weights.mT, axis=2)


def _inferred_scale(whitened: np.ndarray, hyperprior: Hyperprior, episodes: Episodes) -> np.ndarray:
    """Under any weight prior, given all rows times its factor."""
    labelled, new = point_estimates.span_coordinates(*episodes.take(whitened))
    groups = Groups.independent(episodes.labels, episodes.shots)
    centre, scores = ridge.held_out_fits(labelled, episodes.labels, groups)
    geometry = ridge.geometry(groups.shots(episodes.labels))
    return _tempered(new @ centre.mT, scores, hyperprior, geometry, episodes, groups)


def _hierarchical(
    whole: np.ndarray, embedded: np.ndarray, hyperprior: Hyperprior, episodes: Episodes
) -> np.ndarray:
    """Under the default prior, given all rows after each step of a directional `Embedding`."""
    labels, width = episodes.labels, embedded.shape[1]
    labelled, new = episodes.take(embedded)
    squares = np.vecdot(new, new)
    labelled, new = point_estimates.span_coordinates(labelled, new)
    # One more coordinate holds a new row's length outside the labelled rows' span.
    outside = np.sqrt(np.maximum(squares - np.vecdot(new, new), 0))
    labelled, new = np.pad(labelled, [(0, 0), (0, 0), (0, 1)]), np.dstack([new, outside])
    groups = Groups.independent(labels, episodes.shots)
    full, scores, _ = support.held_out_fits(labelled, labels, groups, True, width)
    scores = scores * groups.discount(labels)
    middle = whole[episodes.labelled].mean(axis=(1, 2))
    kept = labelled.var(axis=1).sum(axis=1) / np.maximum(1 - np.vecdot(middle, middle), 1e-300)
    geometry = support.geometry(full.centre(labelled), labels, full, kept, width)
    return _tempered(full.scores(new), scores, hyperprior, geometry, episodes, groups)


def _tempered(
    new: np.ndarray,
    scores: np.ndarray,
    hyperprior: Hyperprior,
    geometry: np.ndarray,
    episodes: Episodes,
    groups: Groups,
) -> np.ndarray:
    prior = hyperprior.temperature(geometry, groups.held_out)
    offsets = np.zeros(scores.shape[1:])
    marginal = Marginal.of(prior, scores, offsets, episodes.labels, groups.held_out)
    return special.softmax(marginal.mode[:, None, None] * new, axis=2)


def _weights_sd(X: np.ndarray, backbone: BackboneLike | None) -> float:
    weights = softmax_weights(backbone)
    if weights.shape[1] != X.shape[1]:
        raise ValueError(
            f"X has {X.shape[1]} features, but the backbone's softmax weights have "
            f"{weights.shape[1]}. Name the backbone that made them."
        )
    return float(weights.std())
