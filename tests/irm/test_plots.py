"""The label given the representation."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import bayes_transfer as bt


def test_each_environment_shows_its_own_conditional_probability():
    rng, slopes = np.random.default_rng(0), {"a": 1, "b": -0.5}
    score, site = rng.uniform(-0.5, 0.5, 20_000), rng.choice([*slopes], 20_000)
    y = rng.random(20_000) < 0.5 + score * [slopes[name] for name in site]
    ax = bt.irm.plot_label_given_representation(score, y, site, ax=Figure().subplots())
    assert len(ax.containers) == 2
    for curve in ax.containers:
        x, share = np.array(curve[0].get_data(), float)
        np.testing.assert_allclose(share, 0.5 + slopes[curve.get_label()[-1]] * x, atol=0.05)
    with pytest.raises(ValueError, match="one column of predict_proba"):
        bt.irm.plot_label_given_representation(np.c_[score, score], y, site)
