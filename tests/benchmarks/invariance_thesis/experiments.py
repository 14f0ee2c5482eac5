"""The experiments behind the thesis's Figures 3.2 and 3.4 to 3.7, as tables."""

import numpy as np
import pandas as pd

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.simulators import simulate_environments

# The text gives no shift. These, and the noise's deviation, are those of the author's script.
THESIS = {"n_rows": 4000, "noise": 2.0, "shift": 0.5, "test_shift": 0.99, "n_test_rows": 500}
PANELS = {
    "3 causes, 3 effects": {},
    "with 30 irrelevant predictors": {"n_irrelevant": 30},
    "15 causes, 15 effects": {"n_causes": 15, "n_effects": 15, "n_rows": 1000, "noise": 6.0},
}
LEVELS = (0, 1e-10, 1e-4, 0.01, 0.05, 0.2, 0.5, 0.9, 0.999)


def toy(repeats):
    """Figure 3.2. The two training variances are set to give the thesis's training errors."""
    rng = np.random.default_rng(0)

    def draw(cause_variance, effect_variance, rows=2000):
        cause = rng.normal(0, cause_variance**0.5, rows)
        y = cause + rng.normal(0, 0.2**0.5, rows)
        return np.c_[cause, y + rng.normal(0, effect_variance**0.5, rows)], y

    X, y = draw(1, 0.072)
    pooled, causal = (classical.PooledRegressor().fit(X[:, :k], y) for k in (2, 1))
    for _ in range(10 * repeats):
        X, y = draw(*rng.exponential(size=2))
        yield {"method": "pooled", "log_mse": log_mse(pooled, X, y)}
        yield {"method": "true causes", "log_mse": log_mse(causal, X[:, :1], y)}


def pooled_risk(gammas, spread, effect_variance, signal, noise=1.0):
    """Proposition 14: the pooled fit's error, averaged over a test gamma of variance ``spread``.

    ``gammas`` is (simulation, training task), and ``signal`` the variance of ``alpha' X``. With g
    the mean of the gammas, the pooled residual is ``eps - b (Z - g alpha' X)``.
    """
    mean, square = gammas.mean(axis=-1), np.square(gammas).mean(axis=-1)
    b = mean * noise / (square * (signal + noise) - mean**2 * signal + effect_variance)
    return noise + b**2 * (spread * (signal + noise) + mean**2 * signal + effect_variance)


def against_pooling(repeats):
    """Figure 3.4: two training tasks, three causes, and noise of variance 1."""
    rng, size = np.random.default_rng(0), 100 * repeats
    for spread in np.linspace(0, 4, 17):
        signal = (rng.normal(size=(size, 3)) ** 2 * rng.exponential(size=(size, 3))).sum(axis=1)
        gammas = rng.normal(0, spread**0.5, (size, 2))
        risk = pooled_risk(gammas, spread, rng.exponential(size=size), signal)
        low, high = np.quantile(risk, [0.05, 0.95])
        yield {"spread": spread, "mean": risk.mean(), "low": low, "high": high, "min": risk.min()}


def log_mse(fitted, X, y):
    return np.log(np.mean((fitted.predict(X) - y) ** 2))


def errors(data, methods):
    """Each method's log test error, and that of least squares on the true causes."""
    for name, method in methods.items():
        # DICA costs more than the others together, so it gets 1,000 rows per environment.
        step = max(data.environment.value_counts().max() // 1000, 1) if name == "DICA" else 1
        extra = {"unlabelled": data.X_test[::25]} if name == "mSDA" else {}
        method.fit(data.X[::step], data.y[::step], data.environment[::step], **extra)
        yield {"method": name, "log_mse": log_mse(method, data.X_test, data.y_test)}
    oracle = classical.PooledRegressor().fit(data.X[data.invariant_set], data.y)
    error = log_mse(oracle, data.X_test[data.invariant_set], data.y_test)
    yield {"method": "true causes", "log_mse": error}


def searches(seed, full=True, **settings):
    settings |= {"test": "levene", "random_state": seed}
    methods = {"Algorithm 1": classical.SubsetSearch(screen=10, **settings)} if full else {}
    return methods | {
        "Algorithm 2": classical.GreedySearch(**settings),
        "pooled": classical.PooledRegressor(),
    }


def generalisation(repeats):
    """Figure 3.5."""
    for panel, settings in PANELS.items():
        for seed in range(repeats):
            for count in range(2, 7):
                data = simulate_environments(count, **THESIS | settings, random_state=seed)
                methods = searches(seed, full="n_causes" not in settings) | {
                    "mean": classical.MeanRegressor(),
                    "mSDA": classical.MSDARegressor(),
                    "DICA": classical.DICARegressor(random_state=seed),
                }
                for row in errors(data, methods):
                    yield {"panel": panel, "environments": count} | row


def acceptance_level(repeats):
    """Figure 3.6."""
    for seed in range(repeats):
        data = simulate_environments(3, **THESIS, random_state=seed)
        for level in LEVELS:
            yield from ({"level": level} | r for r in errors(data, searches(seed, level=level)))


def informativeness(repeats):
    """Figure 3.7."""
    for shifted in range(4):
        for seed in range(repeats):
            data = simulate_environments(3, **THESIS, n_shifted=shifted, random_state=seed)
            search = searches(seed)["Algorithm 1"].fit(data.X, data.y, data.environment)
            chosen = pd.Series(data.X.columns.isin(search.subset_), data.X.columns)
            yield {"shifted": shifted} | chosen.to_dict()
