"""Rebuild a shipped prior from its recipe: ``python -m models.build NAME FOLDER``."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import bayes_transfer as bt
from bayes_transfer import storage
from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import embed
from bayes_transfer.data.texts import find_texts
from bayes_transfer.data.validation import one_of
from bayes_transfer.fewshot.centres.descriptions import DescriptionPrior
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, ShippedPriors
from bayes_transfer.fewshot.reading import read_descriptions
from bayes_transfer.runtime.files import MODELS
from models import text_sets
from models.fitting import FeatureSet, episodes, fit_hyperprior, fit_nuisance, simulate
from models.image_sets import STAMPS, fitting_sets

# A set of features, the nuisance directions to read it with, and how often to draw each design.
type Case = tuple[FeatureSet, np.ndarray | None, int]


def build(name: str, folder: Path, stamps: Path = STAMPS) -> None:
    """Fit models/NAME/prior.nc on the images or texts in FOLDER, and those of Debian's packages."""
    recipe = zoo.recipes()[one_of("NAME", name, zoo.recipes())]
    rng = np.random.default_rng(recipe["seed"])
    sets = {
        backbone: fitting_features(backbone, folder, stamps)
        for backbone in recipe.get("backbones", [name])
    }
    with threadpool_limits(1):
        if zoo.reads(next(iter(sets))) == "texts":
            priors = _texts(recipe, [data for each in sets.values() for data in each.values()], rng)
        else:
            priors = _card(recipe, sets[name], rng) if name in sets else _generic(recipe, sets, rng)
    saved = storage.Saved("FewShotPriors", {}, {"arrays": storage.pack(priors)})
    storage.write(MODELS / name / "prior.nc", saved)
    print(priors.embeddings, priors.tables, priors.linear, priors.described, sep="\n")


def fitting_features(backbone: str, folder: Path, stamps: Path) -> dict[str, FeatureSet]:
    def features(samples: list) -> np.ndarray:
        return bt.extract_features(samples, backbone).to_numpy().astype(float)

    def names(labels: np.ndarray) -> dict[object, np.ndarray]:
        classes, texts = read_descriptions("names", labels, zoo.reads(backbone) == "both")
        vectors = embed(find_texts(texts), backbone, "whole", None, False)[0].to_numpy()
        return dict(zip(classes.tolist(), vectors.astype(float), strict=True))

    if zoo.reads(backbone) == "texts":
        return {
            x.name: FeatureSet(features(x.texts), x.labels, x.groups, None, names(x.labels))
            for x in text_sets.fitting_sets(folder)
        }
    recipe, sets = zoo.recipe_of(backbone), {}
    for x in fitting_sets(folder, stamps):
        if x.name in recipe.get("sets", [x.name]):
            labels, named = x.labels, None
            if x.name in recipe.get("named", []):
                named = names(labels := labels if x.class_names is None else x.class_names[labels])
            sets[x.name] = FeatureSet(features(x.images), labels, x.groups, x.later, named)
    return sets


def _texts(
    recipe: dict[str, Any], sets: list[FeatureSet], rng: np.random.Generator
) -> ShippedPriors:
    """Removing nuisance directions gains nothing for texts, so a card records only their width."""
    cases: list[Case] = [(data, None, recipe["repeats"]) for data in sets]
    width = np.zeros((0, sets[0].X.shape[1]), "f4") if "source" in recipe else None
    priors = ShippedPriors(_with_pools(cases, recipe["embeddings"], rng), nuisance=width)
    return _with_descriptions(priors, recipe, cases, rng)


def _with_descriptions(
    priors: ShippedPriors, recipe: dict[str, Any], cases: list[Case], rng: np.random.Generator
) -> ShippedPriors:
    if "descriptions" not in recipe:
        return priors
    prior, named = DescriptionPrior(**recipe["descriptions"]), [x for x in cases if x[0].names]
    described = _with_pools(named, recipe["embeddings"], rng, prior)
    return replace(priors, descriptions=prior, described=described)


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
    priors = ShippedPriors(hyperprior, nuisance=nuisance.astype("f4"), base_weights=weights)
    return _with_descriptions(priors, recipe, cases, rng)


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
    cases: list[Case],
    settings: dict[str, float],
    rng: np.random.Generator,
    descriptions: DescriptionPrior | None = None,
) -> Hyperprior:
    """Unlabelled rows are blended in by way of a first hyperprior, which is fitted without them."""
    draw = partial(episodes, descriptions=descriptions)
    drawn = [episode for case in cases for episode in draw(*case, rng)]
    first = fit_hyperprior(drawn, **settings)
    for data, nuisance, repeats in cases:
        drawn += draw(data, nuisance, rng.binomial(repeats, 0.2), rng, first)
    return fit_hyperprior(drawn, **settings)


if __name__ == "__main__":
    typer.run(build)
