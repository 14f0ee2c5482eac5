"""Invariant prediction as the thesis has it: hypothesis tests over subsets, and its baselines."""

from bayes_transfer.diagnostics.kernel_tests import hsic_d_sample_test, hsic_test, mmd_test
from bayes_transfer.diagnostics.variance_tests import levene_test
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning
from bayes_transfer.invariance.classical.icp import InvariantCausalPrediction
from bayes_transfer.invariance.classical.search import GreedySearch, SubsetSearch

__all__ = [
    "GreedySearch",
    "InvariantCausalPrediction",
    "NoInvariantSetWarning",
    "SubsetSearch",
    "hsic_d_sample_test",
    "hsic_test",
    "levene_test",
    "mmd_test",
]
