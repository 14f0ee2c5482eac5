"""Agreement, level and speed beside causalicp and hyppo."""

import time
from itertools import product

import causalicp
import numpy as np
import pandas as pd

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.classical.scoring import TESTS
from bayes_transfer.invariance.simulators import simulate_environments
from tests.invariance.classical.references import peer_icp

NOISES = {
    "Gaussian": lambda rng, n: rng.normal(size=n),
    "t(3)": lambda rng, n: rng.standard_t(3, n),
    "exponential": lambda rng, n: rng.exponential(size=n),
}


def agreement(repeats: int = 50):
    """Compare ICP's accepted sets with causalicp's, and the kernel p-values with hyppo's."""
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    same, sets, gaps = 0, 0, []
    for seed in range(repeats):
        data = simulate_environments(2 + seed % 5, 100 * (1 + seed % 4), random_state=seed)
        X = data.X.to_numpy()
        ours = classical.InvariantCausalPrediction(test="gaussian").fit(X, data.y, data.environment)
        theirs, table = peer_icp(X, data.y, data.environment), ours.sets_
        accepted = set(table["predictors"][table["accepted"]])
        same += accepted == {tuple(sorted(found)) for found in theirs.accepted_sets}
        sets += len(accepted)
        if accepted:
            bounds = ours.intervals_[["lower", "upper"]].to_numpy().T
            gaps.append(np.abs(bounds - theirs.conf_intervals[:, :-1]).max())
    print(f"ICP: the same sets on {same} of {repeats} data sets ({sets} accepted in all)")
    print(f"Largest difference in an interval's end: {max(gaps):.1e}")

    rng, width, found = np.random.default_rng(0), 1.2, []
    settings = {"bias": True, "gamma": 0.5 / width**2}
    for _ in range(repeats // 5):
        x, noise = rng.normal(size=(2, 60, 1))
        for ours, theirs, y in (
            (classical.hsic_test, Hsic, noise + 0.2 * x),
            (classical.mmd_test, MMD, noise + 0.3),
        ):
            if theirs is Hsic:
                statistic = Hsic(**settings).statistic
                shuffled = [statistic(x, rng.permutation(y)) for _ in range(1000)]
            else:
                statistic, both = MMD(**settings).statistic, np.r_[x, y]
                shuffled = [statistic(*np.split(rng.permutation(both), 2)) for _ in range(1000)]
            pvalue = np.mean(np.array(shuffled) >= statistic(x, y))
            found.append((ours.__name__, abs(ours(x, y, bandwidth=width).pvalue - pvalue)))
    print("Distance from the p-value of 1,000 shuffles of hyppo's statistic")
    print(pd.DataFrame(found).groupby(0)[1].agg(["mean", "max"]).round(3).to_string())


def level(repeats: int = 1000):
    """How often each test rejects the true set at 5%, when the cause's mean and spread vary."""
    rows = []
    for (noise, draw), sizes in product(NOISES.items(), ([500] * 3, [30, 100, 1000])):
        rng, codes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
        for repeat in range(repeats):
            X = (2 * codes + (1 + codes) * rng.normal(size=len(codes)))[:, None]
            y = X[:, 0] + draw(rng, len(codes))
            tests = TESTS if repeat < repeats // 2 else [t for t in TESTS if t != "hsic"]
            fits = {f"ICP {test}": classical.InvariantCausalPrediction(test=test) for test in tests}
            fits["search robust"] = classical.SubsetSearch(random_state=repeat)
            row = {"noise": noise, "rows": str(sizes)}
            for name, estimator in fits.items():
                table = estimator.fit(X, y, codes).sets_
                row[name] = float((0,) not in set(table["predictors"][table["accepted"]]))
            row["causalicp"] = float(
                {0} not in peer_icp(X, y, codes, sets=[set(), {0}]).accepted_sets
            )
            rows.append(row)
    shares = pd.DataFrame(rows).groupby(["noise", "rows"], sort=False).mean()
    print((100 * shares).round(1).to_string())


def cpu_seconds(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def speed(predictors: int = 12):
    """CPU time for all subsets at 6 x 4,000 rows, and at the sizes that the thesis timed."""

    def sample(p):
        data = simulate_environments(6, 4000, n_causes=p // 2, n_effects=p - p // 2, random_state=0)
        return data.X.to_numpy(), data.y, data.environment

    def ours(estimator, problem):
        return np.median([cpu_seconds(estimator.fit, *problem)[0] for _ in range(5)])

    X, y, environment = problem = sample(predictors)
    parts = [np.c_[X, y][environment == name] for name in environment.unique()]
    peer, theirs = cpu_seconds(causalicp.fit, parts, predictors)
    print(f"causalicp: {peer:.1f} s, {len(theirs.accepted_sets)} sets accepted")
    for estimator in (
        classical.InvariantCausalPrediction(test="gaussian"),
        classical.InvariantCausalPrediction(),
        classical.SubsetSearch(random_state=0),
    ):
        seconds, accepted = ours(estimator, problem), estimator.sets_["accepted"].sum()
        print(f"{estimator}: {seconds:.3f} s, {peer / seconds:.0f}x, {accepted} sets accepted")
    for search, sizes in ((classical.SubsetSearch, (6, 10)), (classical.GreedySearch, (6, 10, 30))):
        for p in sizes:
            seconds = ours(search(test="levene", random_state=0), sample(p))
            print(f"{search.__name__} with Levene's test, {p} predictors: {seconds:.3f} s")
