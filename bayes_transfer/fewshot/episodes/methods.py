"""From what the user names as a method to a function of episodes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, clone

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import softmax_weights
from bayes_transfer.backbones.zoo import BackboneLike
from bayes_transfer.data.validation import one_of
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.groups import copy_distance, fold_order, squared_distances
from bayes_transfer.fewshot.classifier import FewShotClassifier
from bayes_transfer.fewshot.episodes import baselines, batched
from bayes_transfer.fewshot.episodes.sampling import Episodes, Method
from bayes_transfer.fewshot.model.hyperpriors import shipped_priors
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.densities import Elliptical, Laplace, times_factor

# A method's name, a weight prior or a classifier; and one or several of those.
type MethodLike = str | BaseEstimator
type Methods = MethodLike | Iterable[MethodLike] | Mapping[str, MethodLike]

DEFAULT = ("hierarchical", "logistic-cv", "nearest-neighbour", "prototypes", "simpleshot")
_BASELINES: dict[str, Callable[[np.ndarray, BackboneLike | None], Method]] = {
    "logistic-unregularised": lambda X, _: partial(baselines.unregularised_logistic, X),
    "logistic-variance": lambda X, backbone: partial(baselines.logistic, X, _variance(X, backbone)),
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
        return _Loop(X, method)

    classifier = clone(method).set_params(backbone=backbone, progressbar=False)
    classifier._check_parameters()
    priors, prior = classifier._priors_for(backbone, X.shape[1])
    # Each fit is given features, so it need not load the network or fit the prior again.
    classifier.set_params(backbone=zoo.card_of(backbone), prior=prior or "hierarchical")
    loop, embedding = _Loop(X, classifier, unlabelled), Embedding.fit(X, priors.nuisance)
    even = isinstance(classifier.class_frequencies, str) and classifier.class_frequencies != "batch"
    changed = classifier.priors or classifier.model
    if classifier.inference != "map" or unlabelled or changed or not even:
        return loop

    if prior is not None and classifier.literal:
        density = prior._state.density
        if isinstance(density, Elliptical) and len(density.means) == 1:
            return partial(batched.elliptical, times_factor(X, density.factors[0]), density.degrees)
        return partial(batched.laplace, X * density.scale) if isinstance(density, Laplace) else loop
    if not embedding.directional:
        return loop
    embedded = embedding.without_nuisance(whole := embedding.whole(X))
    if prior is None:
        fast = partial(batched.hierarchical, whole, embedded, priors.embeddings)
    else:
        whitened = times_factor(X, prior._state.density.factor)
        fast = partial(batched.inferred_scale, whitened, shipped_priors(None).linear)  # type: ignore[arg-type]
    return partial(_batched_if_plain, fast, loop, embedded, fold_order(embedded))


@dataclass(frozen=True)
class _Loop:
    """Fit a clone of any classifier to each episode, perhaps with its queries as unlabelled."""

    X: np.ndarray
    classifier: BaseEstimator
    unlabelled: bool = False

    def __call__(self, episodes: Episodes) -> np.ndarray:
        results = []
        for labelled, new, seed in zip(*episodes.take(self.X), episodes.seeds, strict=True):
            classifier = clone(self.classifier)
            if classifier.get_params(deep=False).get("random_state", 0) is None:
                classifier.set_params(random_state=int(seed))
            extra = {"unlabelled": new} if self.unlabelled else {}
            results.append(classifier.fit(labelled, episodes.labels, **extra).predict_proba(new))
        return np.array(results)


def run(method: Method, episodes: Episodes) -> tuple[np.ndarray, int]:
    """The probabilities, and the number of fits that warned of poor convergence."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        probabilities = method(episodes)
    for other in (w for w in caught if w.category is not ConvergenceWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    return probabilities, sum(w.category is ConvergenceWarning for w in caught)


def _batched_if_plain(
    fast: Method, loop: Method, embedded: np.ndarray, order: np.ndarray, episodes: Episodes
) -> np.ndarray:
    """Fit episodes at once, except those whose labelled rows hold near-copies or are zero."""
    episodes = batched.in_order(order, episodes)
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


def _variance(X: np.ndarray, backbone: BackboneLike | None) -> float:
    weights = softmax_weights(backbone)
    if weights.shape[1] != X.shape[1]:
        raise ValueError(
            f"X has {X.shape[1]} features, but the backbone's softmax weights have "
            f"{weights.shape[1]}. Name the backbone that made them."
        )
    return float(weights.var())
