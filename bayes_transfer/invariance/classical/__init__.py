"""Invariant prediction as the thesis has it: hypothesis tests over subsets, and its baselines."""

from bayes_transfer.diagnostics.hypothesis_tests import (
    hsic_d_sample_test,
    hsic_test,
    levene_test,
    mmd_test,
)
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning
from bayes_transfer.invariance.classical.baselines import (
    DICARegressor,
    ImportanceWeightedRegressor,
    MeanRegressor,
    MSDARegressor,
    PooledRegressor,
)
from bayes_transfer.invariance.classical.genes import (
    evaluate_deletions,
    plot_deletion,
    read_kemmeren,
    simulate_knockouts,
)
from bayes_transfer.invariance.classical.search import (
    GreedySearch,
    InvariantCausalPrediction,
    SubsetSearch,
)

__all__ = [
    "DICARegressor",
    "GreedySearch",
    "ImportanceWeightedRegressor",
    "InvariantCausalPrediction",
    "MSDARegressor",
    "MeanRegressor",
    "NoInvariantSetWarning",
    "PooledRegressor",
    "SubsetSearch",
    "evaluate_deletions",
    "hsic_d_sample_test",
    "hsic_test",
    "levene_test",
    "mmd_test",
    "plot_deletion",
    "read_kemmeren",
    "simulate_knockouts",
]
