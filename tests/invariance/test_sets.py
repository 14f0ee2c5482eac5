"""The posterior over sets, against slow references and against its own prior."""

from itertools import product

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_expit, logsumexp

import bayes_transfer as bt
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.evidence import (
    PRIOR_DEGREES,
    GaussianEvidence,
    SetFits,
    columns_of,
    set_fits,
)
from bayes_transfer.invariance.sets import MAX_DISAGREEMENT, enumerate_sets, masks, search_sets
from tests.invariance.simulations import own, roles_from_the_prior


def table(seed, terms, rows=15, groups=3):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), rows)
    design = np.c_[np.ones(len(group)), rng.normal(size=(len(group), terms))]
    y = design[:, 1] + rng.normal(size=len(group))
    design[:, -1] += 0.5 * (group - 1) * y
    return design, y, group, Moments.of(design, y, group, groups)


def student_evidence(design, y, prior, degrees):
    """The density of ``y`` itself, with the coefficients and the noise integrated out."""
    centre = np.linalg.solve(prior[:-1, :-1], prior[:-1, -1])
    squares = prior[-1, -1] - prior[-1, :-1] @ centre
    shape = np.eye(len(y)) + design @ np.linalg.solve(prior[:-1, :-1], design.T)
    return stats.multivariate_t(design @ centre, shape * squares / degrees, df=degrees).logpdf(y)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.sampled_from([8, 2**18]))
def test_the_walk_gives_the_evidence_of_every_set(widths, block):
    owner = np.random.default_rng(0).permutation(np.repeat(np.arange(len(widths)), widths))
    parents = np.r_[own(owner), [[0, owner.max()], [owner[0], owner[-1]]]]  # Two interactions.
    design, y, group, moments = table(0, len(parents), rows=20)
    evidence = GaussianEvidence.default(moments, parents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bayes_transfer.invariance.evidence._BLOCK", block)
        shared, separate = evidence.everything()
    for i, chosen in enumerate(masks(np.arange(2 ** len(widths)), len(widths))):
        kept = np.r_[True, columns_of(chosen, parents), True]
        X, prior = design[:, kept[:-1]], evidence.scatter[np.ix_(kept, kept)]
        degrees = PRIOR_DEGREES + columns_of(chosen, parents).sum()
        each = [student_evidence(X[group == e], y[group == e], prior, degrees) for e in range(3)]
        one = student_evidence(X, y, evidence.noise * np.eye(kept.sum()), PRIOR_DEGREES)
        np.testing.assert_allclose([separate[i], evidence.separate(chosen)], sum(each))
        np.testing.assert_allclose([shared[i], evidence.shared(chosen)], one)


def test_enumeration_sums_over_all_assignments_of_roles():
    evidence = GaussianEvidence.default(table(1, 4)[3], own(np.arange(4)))
    states = np.array([*product(range(3), repeat=4)])
    logs = np.array([evidence.shared(s == 0) - evidence.separate(s < 2) for s in states])
    chances = np.exp(logs - logsumexp(logs))
    posterior = enumerate_sets(evidence)
    np.testing.assert_allclose(posterior.roles, np.tensordot(chances, np.eye(3)[states], 1))
    for members, probability in zip(posterior.members, posterior.probability, strict=True):
        assert probability == pytest.approx(chances[((states == 0) == members).all(axis=1)].sum())


def test_probabilities_are_calibrated_on_data_from_the_prior():
    rng = np.random.default_rng(0)
    truth, stated = np.array([roles_from_the_prior(rng) for _ in range(1000)]).swapaxes(0, 1)
    for role, low in product(range(3), np.arange(0, 1, 0.2)):
        inside = (stated[..., role] >= low) & (stated[..., role] <= low + 0.2)
        p = stated[..., role][inside]
        assert len(p) > 30
        assert abs((truth[..., role][inside] - p).sum()) < 3.5 * np.sqrt((p * (1 - p)).sum())


def test_the_search_agrees_with_enumeration():
    design, y, group, _ = table(2, 9, rows=40)
    design[:, 2] = design[:, 1] + 0.05 * design[:, 2]  # Two modes: either twin will do.
    evidence = GaussianEvidence.default(Moments.of(design, y, group, 3), own(np.arange(9)))
    exact, searched = enumerate_sets(evidence), search_sets(evidence, np.random.default_rng(0))
    np.testing.assert_allclose(searched.roles, exact.roles, atol=0.06)
    assert searched.disagreement <= MAX_DISAGREEMENT
    assert searched.probability[0] == pytest.approx(exact.probability[0], abs=0.08)


def test_the_check_is_chows_test_and_holds_its_level():
    design, y, group, moments = table(3, 2, rows=60)
    apart = np.hstack([design * (group == e)[:, None] for e in range(3)])
    chow = sm.OLS(y, apart).fit().compare_f_test(sm.OLS(y, design).fit())[1]
    check = SetFits(moments, own(np.arange(2))).check(np.ones(2, bool))
    assert check.p_value == pytest.approx(2 * chow)

    nulls = [table(seed, 2)[3] for seed in range(400)]
    p = [SetFits(m, own(np.arange(2))).check(np.array([True, False])).p_value for m in nulls]
    assert 0.06 < np.mean(np.less(p, 0.1)) < 0.14


def test_logistic_evidence_matches_quadrature():
    design, y, group, _ = table(4, 2, rows=80)
    y = (y > 0).astype(float)
    problem = bt.InvariantClassifier()._prepare(design[:, 1:], y, group, {}).problem
    near, x = problem.fit(np.arange(2)), problem.design.batch(problem.rows).x[:, :3]
    fits = set_fits(near, x, own(np.arange(2)), np.ones(len(y), bool)).evidence()
    design, y, group = x, problem.rows.target, problem.rows.site
    axis = np.linspace(-4, 4, 121)
    grid = np.array([*product(axis, axis)])
    logs = log_expit(grid @ design[:, :2].T * (2 * y - 1))
    prior = stats.norm.logpdf(grid, 0, 2.5).sum(axis=1) + 2 * np.log(axis[1] - axis[0])
    first = np.array([True, False])
    shared = logsumexp(logs.sum(axis=1) + prior)
    separate = sum(logsumexp(logs[:, group == e].sum(axis=1) + prior) for e in range(3))
    assert fits.shared(first) - fits.separate(first) == pytest.approx(shared - separate, abs=0.4)


def test_roles_without_a_set_match_the_dense_gaussian_evidence():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(3), 15)
    design = np.c_[np.ones(45), rng.normal(size=(45, 3))]
    y = design[:, 1] * group / 2 + design[:, 3] / 2 + rng.normal(size=45)
    fits = SetFits(Moments.of(design, y, group, 3), own([0, 0, 1]), unit_noise=True)
    same = group[:, None] == group
    spreads = stats.lognorm(np.hypot(1, 0.9), scale=0.07).ppf((np.arange(400) + 0.5) / 400)
    for found, columns in zip(fits.slope_roles(), ([1, 2], [3]), strict=True):
        x, others = design[:, columns], np.delete(design, columns, axis=1)
        rest, products = np.eye(45) + 1e5 * same * (others @ others.T), x @ x.T
        added = [6.25, 0, *(6.25 + same * spread**2 for spread in spreads)]
        logs = [stats.multivariate_normal.logpdf(y, cov=rest + v * products) for v in added]
        logs = np.r_[logs[:2], logsumexp(logs[2:], b=1 / 400)]
        np.testing.assert_allclose(found, np.exp(logs - logsumexp(logs)), atol=0.003)
