"""Every public estimator, with a small problem for it, for the contract that they all keep."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

import bayes_transfer as bt
from tests.samples import embeddings
from tests.weight_priors import base_weights, heavy_tails


@dataclass
class Case:
    """``data`` gives the arguments of ``fit``; ``answer`` asks a fit for numbers, given them."""

    estimator: object
    data: Callable[[], dict]
    answer: Callable = lambda fit, data: fit.predict(data["X"])


def table(group, binary=False, unlabelled=False):
    def data():
        rng = np.random.default_rng(0)
        site = np.repeat(["a", "b", "c"], 40)
        cause = rng.normal(size=120) * np.repeat([1, 2, 3], 40)
        y = cause + rng.normal(size=120)
        X = pd.DataFrame(
            {"cause": cause, "effect": y * np.repeat([1, -1, 2], 40) + rng.random(120)}
        )
        extra = {"unlabelled": X[::3] + 1} if unlabelled else {}
        return {"X": X, "y": y > 0 if binary else y, group: site, **extra}

    return data


def rows():
    X, y, *_ = embeddings(np.random.default_rng(0), [5] * 5)
    return {"X": X, "y": y}


def predictions():
    return {"predictions": np.arange(60) % 2, "audit": dict(enumerate([0, 1, 0, 0, 0, 1]))}


def weights():
    return {"weights": base_weights()[0]}


def images():
    clean, distorted = np.random.default_rng(0).integers(256, size=(2, 16, 8, 8), dtype=np.uint8)
    return {"clean": clean, "distorted": distorted}


def probabilities(fit, data):
    return fit.predict_proba(data["X"])


def densities(fit, data):
    return fit.score_samples(data["weights"])


@cache
def cases():
    seed, sites, tasks = {"random_state": 0}, table("environment"), table("task")
    sampled = {"inference": "laplace", "draws": 50, **seed}
    classical, thesis = bt.invariance.classical, bt.multitask.classical
    quick, point = {"hidden": (4,), "epochs": 2, **seed}, {"inference": "map"}
    old = {"base_weights": np.random.default_rng(1).normal(size=(6, 64)), **point, **seed}
    listed = [
        Case(bt.FewShotClassifier(None, **seed), rows, probabilities),
        Case(
            bt.fewshot.OnlineClassifier(None, base_classes=range(5, 11), **old), rows, probabilities
        ),
        Case(bt.fewshot.GaussianPrior("full", "map"), weights, densities),
        Case(bt.fewshot.LaplacePrior(), weights, densities),
        Case(bt.fewshot.MixturePrior(), weights, densities),
        Case(bt.fewshot.CustomPrior(heavy_tails), weights, densities),
        Case(bt.PredictedLabels(draws=50, **seed), predictions, lambda fit, _: fit.predict_proba()),
        Case(bt.InvariantRegressor(**sampled), sites),
        Case(bt.InvariantClassifier(**sampled), table("environment", binary=True), probabilities),
        Case(
            bt.MultiTaskRegressor(nonlinear=False, **sampled),
            tasks,
            lambda fit, data: fit.predict(data["X"], task="a"),
        ),
        Case(
            bt.MultiTaskClassifier(**sampled),
            table("task", binary=True),
            lambda fit, data: fit.predict_proba(data["X"], task="a"),
        ),
        Case(
            bt.irm.IRMClassifier(**quick),
            table("environment", binary=True),
            probabilities,
        ),
        Case(bt.irm.IRMRegressor(**quick), sites),
        Case(bt.irm.RobustRegressor(), sites),
        Case(bt.irm.LinearInvariantRegressor(), sites),
        Case(
            bt.mechanisms.CompetingExperts(n_iterations=3, batch_size=4, **seed),
            images,
            lambda fit, data: fit.transform(data["distorted"]),
        ),
        Case(classical.SubsetSearch(**seed), sites),
        Case(classical.GreedySearch(**seed), sites),
        Case(classical.InvariantCausalPrediction(), sites),
        Case(classical.PooledRegressor(), sites),
        Case(classical.MeanRegressor(), sites),
        Case(classical.DICARegressor(n_components=1, **seed), sites),
        Case(classical.MSDARegressor(), table("environment", unlabelled=True)),
        Case(classical.ImportanceWeightedRegressor(), table("environment", unlabelled=True)),
        *(
            Case(kind("a", **seed), tasks)
            for kind in (thesis.EMRegressor, thesis.PlugInRegressor, thesis.ConstrainedRegressor)
        ),
        Case(thesis.FeatureLearningRegressor("a"), tasks),
        Case(thesis.PooledRegressor("a"), tasks),
        Case(thesis.TargetOnlyRegressor("a"), tasks),
    ]
    return {name_of(type(case.estimator)): case for case in listed}


def name_of(kind):
    return f"{kind.__module__.split('.')[1]}.{kind.__name__}"
