"""Rebuild a shipped prior from its recipe: ``python -m models.build NAME IMAGES``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import bayes_transfer as bt
from bayes_transfer import storage
from bayes_transfer.backbones import zoo
from bayes_transfer.data.validation import one_of
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, ShippedPriors
from bayes_transfer.runtime.files import MODELS
from models.fitting import FeatureSet, episodes, fit_hyperprior, fit_nuisance, simulate
from models.image_sets import STAMPS, fitting_sets

# A set of features, the nuisance directions to read it with, and how often to draw each design.
type Case = tuple[FeatureSet, np.ndarray | None, int]


def build(name: str, images: Path, stamps: Path = STAMPS) -> None:
    """Fit models/NAME/prior.nc on the image sets in the folder IMAGES and Tux Paint's stamps."""
    recipe = zoo.recipes()[one_of("NAME", name, zoo.recipes())]
    rng = np.random.default_rng(recipe["seed"])
    sets = {
        backbone: fitting_features(backbone, images, stamps)
        for backbone in recipe.get("backbones", [name])
    }
    with threadpool_limits(1):
        priors = _card(recipe, sets[name], rng) if name in sets else _generic(recipe, sets, rng)
    saved = storage.Saved("FewShotPriors", {}, {"arrays": storage.pack(priors)})
    storage.write(MODELS / name / "prior.nc", saved)
    print(priors.embeddings, priors.tables, priors.linear, sep="\n")


def fitting_features(backbone: str, images: Path, stamps: Path) -> dict[str, FeatureSet]:
    return {
        data.name: FeatureSet(
            bt.extract_features(data.images, backbone).to_numpy().astype(float),
            data.labels,
            data.groups,
            data.later,
        )
        for data in fitting_sets(images, stamps)
    }


def _card(
    recipe: dict[str, Any], sets: dict[str, FeatureSet], rng: np.random.Generator
) -> ShippedPriors:
    one_occasion = [data for data in sets.values() if data.later is None]
    cases: list[Case] = []
    for data in sets.values():
        # A user's classes had no part in the nuisance directions, so neither may these. The
        # directions may come from images of their kind, from other kinds, or be of no use at all.
        others = [other for other in one_occasion if other is not data]
        # Most users classify another occasion's photos, so the one such set counts four times.
        bases = [(data, others, 16), (data, [], 8)]
        if data.later is None:
            first, second = data.halves()
            bases = [(data, others, 2), (data, [], 2)]
            bases += [(first, [*others, second], 1), (second, [*others, first], 1)]
        for tasks, base, share in bases:
            nuisance = fit_nuisance(base, **recipe["nuisance"]) if base else None
            cases += [(level, nuisance, share * recipe["repeats"]) for level in tasks.levels()]
    nuisance = fit_nuisance(one_occasion, **recipe["nuisance"])
    hyperprior, weights = _with_pools(cases, recipe["embeddings"], rng), None
    if head := recipe.get("softmax_head"):
        layer = LogisticRegression(alpha=1 / head["C"], fit_intercept=False, max_iter=2000)
        weights = layer.fit(sets[head["set"]].X, sets[head["set"]].labels).coef_.astype("f4")
    return ShippedPriors(hyperprior, nuisance=nuisance.astype("f4"), base_weights=weights)


def _generic(
    recipe: dict[str, Any], sets: dict[str, dict[str, FeatureSet]], rng: np.random.Generator
) -> ShippedPriors:
    def simulated(kind: str) -> list[Case]:
        widths = recipe["simulated"][kind] * recipe["simulated"]["repeats"]
        return [(simulate(width, rng), None, 1) for width in widths]

    levels = [level for each in sets.values() for data in each.values() for level in data.levels()]
    real: list[Case] = [(level, None, recipe["repeats"]) for level in levels]
    linear = [episode for level in levels for episode in episodes(level, None, 2, rng, linear=True)]
    return ShippedPriors(
        _with_pools(simulated("embeddings") + real, recipe["embeddings"], rng),
        _with_pools(simulated("tables"), recipe["tables"], rng),
        fit_hyperprior(linear, **recipe["linear"]),
    )


def _with_pools(
    cases: list[Case], settings: dict[str, float], rng: np.random.Generator
) -> Hyperprior:
    """Unlabelled rows are blended in by way of a first hyperprior, which is fitted without them."""
    drawn = [episode for case in cases for episode in episodes(*case, rng)]
    first = fit_hyperprior(drawn, **settings)
    for data, nuisance, repeats in cases:
        drawn += episodes(data, nuisance, rng.binomial(repeats, 0.2), rng, first)
    return fit_hyperprior(drawn, **settings)


if __name__ == "__main__":
    typer.run(build)
