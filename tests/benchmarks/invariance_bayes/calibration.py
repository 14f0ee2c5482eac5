"""Calibration on data drawn from the priors, with more rounds than the tests afford.

python -m tests.benchmarks.invariance_bayes.calibration
"""

import numpy as np
import pandas as pd
from scipy import stats

from tests.invariance.simulations import ranks_from_the_prior, roles_from_the_prior


def main():
    rng = np.random.default_rng(1)
    truth, stated = np.array([roles_from_the_prior(rng) for _ in range(5000)]).swapaxes(0, 1)
    table = pd.DataFrame({"stated": stated[..., 0].ravel(), "observed": truth[..., 0].ravel()})
    bins = table.groupby(np.minimum(table["stated"] * 5, 4).astype(int))
    print(bins.mean().assign(count=bins.size()).round(3).to_string(index=False))

    ranks = pd.DataFrame([ranks_from_the_prior(rng) for _ in range(200)])
    p_values = ranks.apply(lambda column: stats.kstest(column, "uniform").pvalue)
    covered = ((ranks > 0.05) & (ranks < 0.95)).to_numpy().mean()
    print(f"{len(p_values)} parameters: smallest p {p_values.min():.3f}, 90% cover {covered:.3f}")


if __name__ == "__main__":
    main()
