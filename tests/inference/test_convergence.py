from dataclasses import replace

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import signal

from bayes_transfer.inference.convergence import Convergence, diagnose


@pytest.mark.parametrize("correlation", [-0.4, 0, 0.5, 0.9])
def test_diagnostics_agree_with_arviz(correlation):
    rng = np.random.default_rng(0)
    draws = signal.lfilter([1], [1, -correlation], rng.standard_t(3, (5, 4, 601)))
    draws[1, 0] += 0.3  # One chain apart,
    draws[2, 0] *= 3  # one too wide,
    draws[3] = np.repeat(draws[3], 2, axis=1)[:, :601]  # and ties.
    data = xr.Dataset({"x": (("parameter", "chain", "draw"), draws)})
    r_hat, bulk, tail = diagnose(draws)
    np.testing.assert_allclose(r_hat, az.rhat(data)["x"], atol=1e-4)
    np.testing.assert_allclose(bulk, az.ess(data, method="bulk")["x"], rtol=0.03)
    np.testing.assert_allclose(tail, az.ess(data, method="tail", prob=(0.05, 0.95))["x"], rtol=0.05)


def test_a_constant_chain_fails_r_hat():
    draws = np.random.default_rng(0).normal(size=(3, 4, 100))
    draws[0], draws[1, 2] = 0.1, 0.1
    assert (diagnose(draws)[0] < 1.05).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "fault",
    [
        {"chains": 1},
        {"r_hat": 1.011},
        {"r_hat": np.nan},
        {"ess_bulk": 399},
        {"ess_tail": 399},
        {"divergences": 1},
        {"bfmi": 0.29},
    ],
)
def test_each_criterion_can_fail_the_check(fault):
    good = Convergence(chains=4, r_hat=1.01, ess_bulk=400, ess_tail=400, divergences=0, bfmi=0.3)
    assert good.passed
    assert not replace(good, **fault).passed
