from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

from bayes_transfer.invariance import classical
from tests.benchmarks.invariance_thesis import deletions
from tests.invariance.classical.test_knockouts import write

SACHS = Path(__file__).parents[4] / "shared" / "data" / "tables" / "sachs.csv"


@pytest.fixture(scope="module")
def chain():
    """cause -> target -> effect <- other, with 40 deletions of each gene."""
    rng, genes = np.random.default_rng(0), ["cause", "target", "effect", "other"]
    deleted = pd.Series([None] * 300 + genes * 40)
    table = pd.DataFrame(rng.normal(size=(len(deleted), 4)), columns=genes)
    table["cause"] = table["cause"].mask(deleted == "cause", -6)
    table["target"] = (table["cause"] + table["target"]).mask(deleted == "target", -6)
    spread = np.where(deleted.isna(), 0.3, 1.5)
    table["effect"] = (table["target"] + spread * table["effect"]).mask(deleted == "effect", -9)
    return table, deleted


def test_the_plot_sets_the_deletion_apart_and_fits_without_it(chain):
    table, deleted = chain
    ax = classical.plot_deletion(*chain, gene="effect", target="target", ax=Figure().subplots())
    groups = deleted.isin(["cause", "other"]), deleted.isna(), deleted == "effect"
    for points, rows in zip(ax.collections, groups, strict=True):
        np.testing.assert_array_equal(points.get_offsets(), table.loc[rows, ["effect", "target"]])
    seen, (x, y) = table[groups[0] | groups[1]], ax.lines[0].get_data()
    np.testing.assert_allclose(y, np.polyval(np.polyfit(seen["effect"], seen["target"], 1), x))
    with pytest.raises(ValueError, match="not columns"):
        classical.plot_deletion(*chain, gene="efect", target="target")
    with pytest.raises(ValueError, match="was not deleted"):
        classical.plot_deletion(table[:302], deleted[:302], gene="effect", target="target")


def test_the_protocol_keeps_a_cause_and_drops_an_effect(chain):
    table, deleted = chain
    found = classical.evaluate_deletions(
        *chain, targets=["target"], others={"again": classical.PooledRegressor()}, random_state=0
    ).set_index("deleted")
    assert found["causal"].to_dict() == {"cause": True, "effect": False, "other": False}
    assert found.loc[["cause", "effect"], "kept"].tolist() == [True, False]
    assert found.at["effect", "invariant"] < 1.5 < 10 < found.at["effect", "pooled"]
    assert found.at["cause", "invariant"] < 1.5 < 10 < found.at["cause", "mean"]
    np.testing.assert_allclose(found["again"], found["pooled"])

    training, test = table[~deleted.isin(["target", "effect"])], table[deleted == "effect"]
    columns = ["cause", "other"]
    predicted = LinearRegression().fit(training[columns], training["target"]).predict(test[columns])
    assert found.at["effect", "oracle"] == pytest.approx(np.mean((predicted - test["target"]) ** 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {"deleted": d.fillna("wt")}, "no wild-type rows"),
        (lambda d: {"deleted": d.str.upper()}, "names no column"),
        (lambda d: {"deleted": d[1:]}, "each of the 460 rows"),
        (lambda d: {"deleted": d, "targets": ["tarjet"]}, "'tarjet'"),
        (lambda d: {"deleted": d, "causes": {"target": ["kause"]}}, "'kause'"),
        (lambda d: {"deleted": d, "others": {"mean": None}}, "Rename"),
    ],
)
def test_bad_panels_are_explained(chain, change, message):
    with pytest.raises(ValueError, match=message):
        classical.evaluate_deletions(chain[0], **change(chain[1]))


def test_the_command_takes_a_file_in_the_kemmeren_layout(tmp_path):
    panel = classical.simulate_knockouts(6, 40, 6, random_state=0)
    deletions.deletions(tmp_path, kemmeren=write(tmp_path / "yeast.hdf5", panel, transposed=True))
    table = pd.read_csv(tmp_path / "deletions-kemmeren.csv")
    assert len(table) == 6 * 5
    assert np.isfinite(table[deletions.METHODS]).all(axis=None)


@pytest.mark.skipif(not SACHS.exists(), reason="needs sachs.csv in ../shared/data/tables")
def test_the_protocol_runs_on_the_sachs_data():
    panel = deletions.read_sachs(SACHS)
    found = classical.evaluate_deletions(
        panel.expression, panel.deleted, targets=["erk"], causes=panel.causes, random_state=0
    ).set_index("deleted")
    assert set(found.index[found["causal"]]) == {"mek", "pka", "pkc", "pip2"}
    assert not found.at["akt", "causal"]
