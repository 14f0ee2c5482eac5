"""Calibration of inclusion on data drawn from the prior, with more rounds than the tests afford.

python -m tests.benchmarks.invariance_bayes.calibration
"""

import numpy as np
import pandas as pd

from tests.invariance.simulations import roles_from_the_prior


def main():
    rng = np.random.default_rng(1)
    truth, stated = np.array([roles_from_the_prior(rng) for _ in range(5000)]).swapaxes(0, 1)
    table = pd.DataFrame({"stated": stated[..., 0].ravel(), "observed": truth[..., 0].ravel()})
    bins = table.groupby(np.minimum(table["stated"] * 5, 4).astype(int))
    print(bins.mean().assign(count=bins.size()).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
