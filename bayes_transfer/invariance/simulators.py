"""Simulated environments in which the invariant set is known."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from bayes_transfer.data.validation import positive_integer, random_generator, within
from bayes_transfer.runtime.types import Seed


@dataclass(frozen=True, repr=False)
class SimulatedEnvironments:
    """Training rows, rows from other environments to test on, and the truth behind both.

    ``coefficients`` has one entry per column of ``X``, zero outside ``invariant_set``. The best
    invariant predictor is ``X @ coefficients``, and its squared error is ``noise ** 2``.
    """

    X: pd.DataFrame
    y: pd.Series
    environment: pd.Series
    X_test: pd.DataFrame
    y_test: pd.Series
    environment_test: pd.Series
    invariant_set: list[str]
    coefficients: pd.Series
    noise: float

    def __repr__(self) -> str:
        return (
            f"SimulatedEnvironments({len(self.X)} training rows, {len(self.X_test)} test rows, "
            f"{self.X.shape[1]} predictors, invariant_set={self.invariant_set})"
        )


def simulate_environments(
    n_environments: int = 3,
    n_rows: int = 1000,
    *,
    n_causes: int = 3,
    n_effects: int = 3,
    n_irrelevant: int = 0,
    n_confounders: int = 1,
    n_shifted: int | None = None,
    shift: float = 0.5,
    test_shift: float | None = None,
    noise: float = 2**0.5,
    noise_df: float | None = None,
    n_test_environments: int = 5,
    n_test_rows: int | None = None,
    random_state: Seed = None,
) -> SimulatedEnvironments:
    """Draw environments that share one law of the target given its causes (thesis, 3.2.7).

    In environment k::

        causes  ~ Normal(0, R_k)
        y       = causes @ alpha + noise * Normal(0, 1)
        effects = gamma_k * y + causes[:n_confounders] @ beta_k + Normal(0, Q_k)
        gamma_k = (1 - shift) * gamma_0 + shift * g_k,  and beta_k likewise

    ``alpha``, ``gamma_0``, ``beta_0`` and each environment's ``g_k`` are standard normal. ``R_k``
    and ``Q_k`` are Wishart draws with a random scale, rescaled to a unit diagonal.

    Parameters
    ----------
    n_environments, n_rows
        Training environments, named ``train_1``, ..., and the rows in each.
    n_causes, n_effects, n_irrelevant
        Columns ``cause_1``, ... (the invariant set), ``effect_1``, ... and ``irrelevant_1``, ...
        The last are standard normal, and independent of everything.
    n_confounders
        How many causes also act on the effects directly.
    n_shifted
        Only the first so many effects differ between environments; by default all do.
    shift, test_shift
        From 0 (the effects' coefficients are the same everywhere) to 1 (unrelated). The test
        environments use ``shift`` unless ``test_shift`` is given.
    noise, noise_df
        The scale of the target's noise. With ``noise_df``, above 2, it follows Student's t with
        that many degrees of freedom, scaled so that ``noise`` is still its standard deviation.
    n_test_environments, n_test_rows
        Test environments, named ``test_1``, ..., and the rows in each (by default ``n_rows``).
    random_state
        With one seed, asking for more environments keeps the earlier ones as they were.

    Examples
    --------
    >>> data = simulate_environments(3, 500, random_state=0)
    >>> data.X.shape, data.invariant_set
    ((1500, 6), ['cause_1', 'cause_2', 'cause_3'])
    """
    positive_integer("n_environments", n_environments)
    positive_integer("n_test_environments", n_test_environments)
    positive_integer("n_rows", n_rows)
    n_test_rows = n_rows if n_test_rows is None else positive_integer("n_test_rows", n_test_rows)
    counts = {
        "cause": positive_integer("n_causes", n_causes),
        "effect": positive_integer("n_effects", n_effects, least=0),
        "irrelevant": positive_integer("n_irrelevant", n_irrelevant, least=0),
    }
    n_shifted = n_effects if n_shifted is None else n_shifted
    within("n_shifted", positive_integer("n_shifted", n_shifted, 0), 0, n_effects)
    within("n_confounders", positive_integer("n_confounders", n_confounders, 0), 0, n_causes)
    shift = within("shift", shift, 0, 1)
    test_shift = shift if test_shift is None else within("test_shift", test_shift, 0, 1)
    noise = within("noise", noise, 0)
    if noise_df is not None and not (isinstance(noise_df, Real) and 2 < float(noise_df) < np.inf):
        raise ValueError(f"noise_df must be None or a number above 2; got {noise_df!r}.")

    shared, training, testing = random_generator(random_state).spawn(3)
    alpha = shared.normal(size=n_causes)
    common = shared.normal(size=(1 + n_confounders, n_effects))  # gamma_0, stacked on beta_0.
    stable_root = _correlation_root(shared, n_effects - n_shifted)
    columns = [f"{kind}_{i + 1}" for kind, count in counts.items() for i in range(count)]

    def draw(rng: np.random.Generator, rows: int, amount: float) -> tuple[np.ndarray, np.ndarray]:
        loadings = common.copy()
        loadings[:, :n_shifted] *= 1 - amount
        loadings[:, :n_shifted] += amount * rng.normal(size=(len(common), n_shifted))
        roots = _correlation_root(rng, n_causes), _correlation_root(rng, n_shifted), stable_root
        causes, *disturbances = (rng.normal(size=(rows, len(root))) @ root.T for root in roots)
        if noise_df is None:
            errors = rng.normal(size=rows)
        else:
            errors = rng.standard_t(noise_df, rows) * np.sqrt(1 - 2 / noise_df)
        y = causes @ alpha + noise * errors
        effects = np.c_[y, causes[:, :n_confounders]] @ loadings + np.hstack(disturbances)
        return np.c_[causes, effects, rng.normal(size=(rows, n_irrelevant))], y

    def table(
        prefix: str, streams: list[np.random.Generator], rows: int, amount: float
    ) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
        X, y = zip(*(draw(rng, rows, amount) for rng in streams), strict=True)
        names = [f"{prefix}_{k + 1}" for k in range(len(streams))]
        return (
            pd.DataFrame(np.concatenate(X), columns=columns),
            pd.Series(np.concatenate(y), name="y"),
            pd.Series(np.repeat(names, rows), name="environment"),
        )

    return SimulatedEnvironments(
        *table("train", training.spawn(n_environments), n_rows, shift),
        *table("test", testing.spawn(n_test_environments), n_test_rows, test_shift),
        invariant_set=columns[:n_causes],
        coefficients=pd.Series(np.pad(alpha, (0, len(columns) - n_causes)), columns),
        noise=noise,
    )


def _correlation_root(rng: np.random.Generator, size: int) -> np.ndarray:
    """``A`` such that ``A A'`` is a Wishart(V V', size) draw rescaled to a unit diagonal."""
    root = rng.normal(size=(size, size)) @ rng.normal(size=(size, size))
    return root / np.linalg.norm(root, axis=1, keepdims=True)
