import numpy as np
import pytest

from bayes_transfer.invariance.classical import PooledRegressor
from tests.benchmarks.invariance_thesis import experiments, figures


def test_proposition_14_matches_a_simulation():
    rng, gammas = np.random.default_rng(0), np.array([0.4, 1.5])

    def draw(gamma):
        cause = rng.normal(0, 2**0.5, len(gamma))
        y = cause + rng.normal(size=len(gamma))
        return np.c_[cause, gamma * y + rng.normal(0, 0.5**0.5, len(gamma))], y

    pooled = PooledRegressor().fit(*draw(gammas.repeat(100_000)))
    error = np.exp(experiments.log_mse(pooled, *draw(rng.normal(0, 3**0.5, 200_000))))
    assert error == pytest.approx(experiments.pooled_risk(gammas, 3, 0.5, 2), rel=0.03)


def test_the_command_draws_every_figure(tmp_path, monkeypatch):
    small = {"n_rows": 40, "n_test_rows": 25}
    monkeypatch.setattr(experiments, "THESIS", experiments.THESIS | small)
    monkeypatch.setattr(experiments, "PANELS", {"a": {}, "b": {}, "c": {"n_causes": 2}})
    with pytest.warns(UserWarning, match="Every set"):
        figures.figures(tmp_path, repeats=1)
    assert sorted(path.stem[-3:] for path in tmp_path.glob("*.png")) == list(figures.FIGURES)
