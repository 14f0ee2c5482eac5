"""Files of formats 3 to 5, as they were first written."""

from pathlib import Path

import numpy as np
import pytest

import bayes_transfer as bt
from tests.regression.simulations import sites

FIXTURES = Path(__file__).parent / "fixtures"


def first_log_density(fit):
    """Of ``model_`` at the first draw, on the unconstrained scale."""
    model, draw = fit.model_, fit._state.idata["posterior"].isel(chain=0, draw=0)
    names = {variable.name: model.rvs_to_values[variable].name for variable in model.free_RVs}
    point = {free: draw[k] if free == k else np.log(draw[k]) for k, free in names.items()}
    return model.compile_logp(mode="FAST_COMPILE")({k: x.to_numpy() for k, x in point.items()})


def answers(fit):
    X = sites("normal", count=1, rows=4)[0].assign(none=[0, 1, np.nan, 2])
    interval = fit.predict_interval(X, **({"task": 0} if hasattr(fit, "tasks_") else {}))
    return np.r_[interval.to_dataarray().to_numpy().ravel(), fit.effects()["upper"]]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-*.nc")), ids=lambda path: path.stem)
def test_a_file_gives_what_it_gave(path):
    fit = bt.load(path)
    expected = {k: x for file in FIXTURES.glob("expected*.npz") for k, x in np.load(file).items()}
    np.testing.assert_allclose(answers(fit), expected[path.stem], 1e-6)
    assert f"Its family is {fit.family_}" in " ".join(fit.summary().paragraphs[1:3])
