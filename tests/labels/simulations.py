"""A batch with a known truth."""

import numpy as np
import pandas as pd


def camera(seed, rows=2000, audited=200):
    """Foxes are 0.2 more common by night, when the classifier misses more of them."""
    rng, names = np.random.default_rng(seed), np.array(["deer", "fox"])
    night = rng.random(rows) < 0.5
    fox = rng.random(rows) < np.where(night, 0.4, 0.2)
    seen = rng.random(rows) < np.where(fox, np.where(night, 0.6, 0.92), 0.05)
    table = pd.DataFrame({"night": night, "truth": names[1 * fox], "predicted": names[1 * seen]})
    return table.assign(audit=table["truth"].where(rng.permutation(rows) < audited))
