"""From fits and tables to each study's estimate: supports, labels and bad input."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import bayes_transfer as bt
from bayes_transfer.priors.studies.reading import read_studies
from bayes_transfer.priors.studies.supports import SUPPORTS, Support
from tests.priors.studies.references import fit_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
rng = np.random.default_rng(0)
TERMS = {"term": ["a", "b", "c"]}
TABLE = pd.DataFrame({"mean": [0.1, 0.3], "sd": [0.1, 0.2]})
COUNTS = pd.DataFrame({"study": ["Oslo", "Lima"], "events": [0, 3], "n": [20, 30]})


def read(fits, names, support=None, sizes=None):
    return read_studies(fits, names, support, sizes)


def vector_fit(labels=("a", "b", "c"), dim="term"):
    return fit_of({dim: list(labels)}, b=rng.normal(size=(400, len(labels))))


@pytest.mark.parametrize("support", [*SUPPORTS.values(), Support(-1, 3), Support(upper=2)], ids=str)
def test_a_support_maps_onto_the_real_line_and_back(support):
    free = rng.normal(size=(5, 3))
    values = support.constrain(free)
    assert support.holds(values).all()
    np.testing.assert_allclose(support.unconstrain(values), free, atol=1e-10)
    symbolic = support.constrain(pt.as_tensor(free)).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(symbolic, values)
    if support.joint != "ordered":
        assert support.holds(
            support.constrain(free * (30 if support.upper == 2 else 1e6) / 3)
        ).all()
    if not support.drops_one:
        steps = (support.unconstrain(values + 1e-7 * step) - free for step in np.eye(3))
        slopes = np.column_stack([step[:, k] / 1e-7 for k, step in enumerate(steps)])
        np.testing.assert_allclose(np.exp(support.log_slope(values)), slopes, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "draw", "support", "doubtful"),
    [
        ("slope", lambda: rng.normal(3, 0.3, 4000), "real", False),
        ("x", lambda: rng.normal(3, 0.3, 4000), "real", True),
        ("x", lambda: rng.normal(0.5, 0.05, 4000), "real", True),
        ("log_sigma", lambda: rng.normal(3, 0.3, 4000), "real", True),
        ("sigma", lambda: rng.normal(0.5, 0.01, 4000), "positive", False),
        ("sigma", lambda: rng.normal(0, 1, 4000), "real", False),
        ("x", lambda: np.sqrt(1000 / rng.chisquare(100, 4000)), "positive", True),
        ("x", lambda: np.abs(rng.normal(1.5, 1, 4000)), "positive", True),
        ("x", lambda: rng.beta(20, 3, 4000), "unit", True),
        ("p", lambda: rng.beta(500, 500, 4000), "unit", False),
        ("x", lambda: rng.dirichlet([30, 20, 10], 4000), "simplex", False),
        ("x", lambda: np.sort(rng.normal(size=(4000, 3))), "ordered", True),
        ("x", lambda: rng.normal([-20, 0, 20], size=(4000, 3)), "real", True),
    ],
)
def test_a_bound_that_no_fit_records_needs_evidence(name, draw, support, doubtful, recwarn):
    studies = read([fit_of(TERMS, **{name: draw()}) for _ in range(3)], [name])
    assert str(studies.variables[0].support) == support
    assert sum("do not record" in str(each.message) for each in recwarn) == doubtful


def test_fits_of_few_events_are_named_as_skewed():
    def fits(events):
        return [fit_of(p=rng.beta(1 + k, 100 - k, 4000), b=rng.normal(size=4000)) for k in events]

    read(fits([6, 9, 23]), ["b", "p"])
    with pytest.warns(UserWarning, match="draws of p are skewed.*'events'"):
        read(fits([0, 2, 1]), ["b", "p"])


def test_what_the_user_states_or_a_fit_records_comes_before_a_guess(tmp_path):
    with pm.Model():
        pm.Normal("sigma", 5, 0.1)
        pm.LogNormal("slope", 1, 0.01)
        pm.TruncatedNormal("x", 3, 0.1, lower=2, upper=7)
        bt.sample(inference="laplace", random_state=0).to_netcdf(tmp_path / "fit.nc")
    fit = xr.load_datatree(tmp_path / "fit.nc")
    names = ["sigma", "slope", "x"]
    assert [str(v.support) for v in read([fit], names).variables] == ["real", "positive", "(2, 7)"]
    assert read([fit], names, {"slope": (None, 9)}).variables[1].support == Support(upper=9)
    draws = rng.normal(3, 0.1, 400)
    kept = fit_of(sigma=draws, sigma_log__=np.log(draws), x=draws, x_log__=np.log(draws))
    assert str(read([kept], ["x"]).variables[0].support) == "positive"
    with pytest.raises(ValueError, match="different supports: positive and real"):
        read([fit, kept], ["sigma"])


def test_labels_are_matched_by_name():
    first, second = (vector_fit()["posterior"].to_dataset() for _ in range(2))
    shuffled = second.isel(term=[2, 0, 1]).transpose("term", "draw", "chain")
    plain, other = read([first, second], ["b"]), read({"x": first, "y": shuffled}, "b")
    np.testing.assert_allclose(other.estimates, plain.estimates)
    np.testing.assert_allclose(other.covariances, plain.covariances)
    assert other.names == ["x", "y"]


def test_a_fit_that_is_given_twice_counts_once():
    first, second = vector_fit(), vector_fit()
    thinned = first.isel(draw=slice(None, None, 2), term=[1, 0, 2])
    with pytest.warns(UserWarning, match="study 2 has the same draws as study 1"):
        studies = read([first, thinned, second], ["b"], sizes=[10, 20, 30])
    assert studies.names == ["study 1", "study 3"] and studies.sizes.tolist() == [10, 30]


def test_a_table_on_a_bounded_scale_is_converted():
    studies = read(TABLE, ["risk"], {"risk": "unit"}, sizes={1: 20, 0: 10})
    np.testing.assert_allclose(studies.estimates[:, 0], np.log([1 / 9, 3 / 7]))
    np.testing.assert_allclose(studies.covariances.ravel() ** 0.5, [0.1 / 0.09, 0.2 / 0.21])
    assert studies.sizes.tolist() == [10, 20]


@pytest.mark.parametrize(
    ("studies", "options", "message"),
    [
        ([], {}, "no studies"),
        ("fit.nc", {}, "a list or a dict of fits"),
        ([np.ones(3)], {}, "study 1 is a ndarray"),
        ([vector_fit(), fit_of(c=np.ones(400))], {}, r"study 2 lacks \['b'\]; it has c"),
        ([vector_fit(), vector_fit("abd")], {}, "'term' of 'b' in study 2 lacks c, and adds d"),
        ([vector_fit("aab")], {}, "repeats a"),
        ([vector_fit(), vector_fit(dim="x")], {}, r"dimensions \['x'\] in study 2, but \['term'\]"),
        ([vector_fit().isel(draw=slice(5))], {}, "10 draws, too few"),
        ([fit_of(b=np.arange(400))], {}, "discrete, NaN or infinite"),
        ([fit_of(TERMS, b=rng.normal(size=(400, 3)) * [1, 0, 1])], {}, r"b\[b\] cannot vary"),
        ([fit_of(TERMS, b=rng.normal(size=(400, 2))[:, [0, 1, 0]])], {}, r"b\[a\] and b\[c\] cann"),
        ([vector_fit(range(65))], {}, "65 elements, and the limit is 64"),
        ([fit_of(b=rng.normal(size=400), learnt_prior_b=np.ones(400))], {}, "counted twice"),
        ([vector_fit()], {"support": {"b": "positive"}}, "not inside its support"),
        ([vector_fit()], {"support": {"b": (1, 0)}}, "one of .*'simplex'"),
        ([vector_fit()], {"support": {"c": "real"}}, "not among the variables"),
        ([vector_fit()], {"sizes": [1, 2]}, "number of rows for each of study 1"),
        (TABLE.rename(columns={"sd": "se"}), {}, "the columns 'mean' and 'sd'"),
        (TABLE.assign(sd=[0.1, 0]), {}, "remove the studies 1"),
        (TABLE.assign(mean=[0.1, None]), {}, "'mean' holds NaN"),
        (pd.concat([TABLE, TABLE]), {}, "repeats the studies 0 and 1"),
        (COUNTS.assign(mean=1, sd=1), {}, "both counts .* and estimates"),
        (COUNTS.drop(columns="n"), {}, "or 'events' and 'n'"),
        (COUNTS.assign(events=[-1, 3]), {}, "'events' must be whole .* studies Oslo"),
        (COUNTS.assign(events=[0, 0.3]), {}, "'events' must be whole .* studies Lima"),
        (COUNTS.assign(events=[0, None]), {}, r"'events' holds NaN .* rows \[1\]"),
        (COUNTS.assign(events=[0, 31]), {}, "cannot exceed 'n'.* studies Lima"),
        (COUNTS.assign(n=[0, 30.5]), {}, "'n' must be whole .* studies Oslo and Lima"),
        (COUNTS.assign(exposure=[0, 2.5]), {}, "'exposure' must be above 0.* studies Oslo"),
        (COUNTS.assign(events=0), {}, "Oslo and Lima have no events.*priors="),
        (COUNTS.assign(events=[20, 30]), {}, "nothing but events"),
        (COUNTS, {"support": {"b": "positive"}}, "log odds or, with the support 'unit'"),
        (TABLE, {"vague": 1.5}, "vague must lie between 0 and 1"),
        (TABLE, {"density": "t"}, "'mixture', 'gaussian', 'laplace'"),
        (TABLE, {"priors": {"tau": None}}, r"It takes \['mean', 'spread'\]"),
        (TABLE, {"priors": {"spread": 0.5}}, "must be made with .dist"),
    ],
)
def test_bad_input_is_refused_with_its_cause(studies, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bt.learn_prior(studies, ["b"], **options)
