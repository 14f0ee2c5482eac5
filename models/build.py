"""Rebuild a shipped prior from its recipe: ``python -m models.build NAME IMAGES``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import bayes_transfer as bt
from bayes_transfer.data.validation import one_of
from bayes_transfer.fewshot import zoo
from bayes_transfer.fewshot.backbones import load_backbone
from bayes_transfer.fewshot.priors import IsotropicPrior, Priors
from bayes_transfer.runtime.files import MODELS
from models.fitting import Episode, FeatureSet, episodes, fit_hyperprior, fit_nuisance, simulate
from models.image_sets import STAMPS, fitting_sets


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
    priors.save(MODELS / name / "prior.nc")
    print(
        priors.embeddings,
        priors.tables or f"isotropic sd {priors.isotropic and priors.isotropic.sd}",
        sep="\n",
    )


def fitting_features(backbone: str, images: Path, stamps: Path) -> dict[str, FeatureSet]:
    return {
        data.name: FeatureSet(
            bt.extract_features(data.images, backbone).to_numpy().astype(float),
            data.labels,
            data.groups,
        )
        for data in fitting_sets(images, stamps)
    }


def _card(recipe: dict[str, Any], sets: dict[str, FeatureSet], rng: np.random.Generator) -> Priors:
    drawn: list[Episode] = []
    for data in sets.values():
        # A user's classes had no part in the nuisance directions, so neither may these. The
        # directions may come from images of their kind, from other kinds, or be of no use at all.
        others = [other for other in sets.values() if other is not data]
        first, second = data.halves()
        cases = [
            (first, [*others, second], 1),
            (second, [*others, first], 1),
            (data, others, 2),
            (data, [], 2),
        ]
        for tasks, base, share in cases:
            nuisance = fit_nuisance(base, **recipe["nuisance"]) if base else None
            for level in tasks.levels():
                drawn += episodes(level, nuisance, share * recipe["repeats"], rng)
    if layer := load_backbone(recipe["source"]).layer:
        weights = layer.weights
    else:
        data = sets[recipe["softmax_head"]["set"]]
        head = LogisticRegression(
            alpha=1 / recipe["softmax_head"]["C"], fit_intercept=False, max_iter=2000
        )
        weights = head.fit(data.X, data.labels).coef_
    return Priors(
        fit_hyperprior(drawn, **recipe["embeddings"]),
        nuisance=fit_nuisance(list(sets.values()), **recipe["nuisance"]),
        isotropic=IsotropicPrior.fit(weights),
    )


def _generic(
    recipe: dict[str, Any], sets: dict[str, dict[str, FeatureSet]], rng: np.random.Generator
) -> Priors:
    def simulated(kind: str) -> list[Episode]:
        widths = recipe["simulated"][kind] * recipe["simulated"]["repeats"]
        return [
            episode for width in widths for episode in episodes(simulate(width, rng), None, 1, rng)
        ]

    drawn = simulated("embeddings")
    for by_name in sets.values():
        for data in by_name.values():
            for level in data.levels():
                drawn += episodes(level, None, recipe["repeats"], rng)
    return Priors(
        fit_hyperprior(drawn, **recipe["embeddings"]),
        fit_hyperprior(simulated("tables"), **recipe["tables"]),
    )


if __name__ == "__main__":
    typer.run(build)
