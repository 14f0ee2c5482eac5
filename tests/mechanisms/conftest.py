import pytest

import bayes_transfer as bt
from tests.mechanisms.material import THREE, digits


@pytest.fixture(scope="session")
def heap():
    """Clean digits, and others with their distorted forms."""
    clean, truth = digits()
    return clean, truth, bt.mechanisms.distort(truth, THREE, random_state=0)


@pytest.fixture(scope="session")
def experts(heap):
    clean, _, distorted = heap
    estimator = bt.mechanisms.CompetingExperts(n_iterations=250, random_state=0)
    return estimator.fit(clean, distorted.images, mechanism=distorted.mechanism)
