import numpy as np
import pytest
from scipy import stats

from bayes_transfer.diagnostics.variance_tests import levene_test


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_levene_matches_scipy(unit):
    rng = np.random.default_rng(0)
    parts = [rng.normal(k, 1 + k / 5, size) for k, size in enumerate((2, 40, 90))]
    groups, order = np.repeat(["NA", "b", "c"], (2, 40, 90)), rng.permutation(132)
    found = levene_test(unit * np.concatenate(parts)[order], groups[order])
    np.testing.assert_allclose(found, stats.levene(*parts, center="mean"), rtol=1e-9)


def test_constant_values_are_no_evidence():
    assert levene_test(np.full(9, 0.1), np.arange(9) % 3).pvalue == 1
    assert levene_test([0.1, 0.3] * 6, np.arange(12) // 4).pvalue == pytest.approx(1)


def test_several_columns_are_refused():
    with pytest.raises(ValueError, match="one column"):
        levene_test(np.eye(4), [0, 0, 1, 1])
