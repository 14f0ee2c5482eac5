"""Robust and invariant linear regression."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import RegressorMixin

from bayes_transfer.data import validation
from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.data.pairing import paired
from bayes_transfer.diagnostics.figures import new_axes, short_label
from bayes_transfer.estimator.base import Contents
from bayes_transfer.irm.base import EnvironmentEstimator, Examples, Fitted, read_table
from bayes_transfer.irm.risks import Risks, enumerate_solutions, minimax
from bayes_transfer.regression.design.disclosure import too_few, unusual_rows
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, TableLike

MAX_ROBUST_TERMS = 1000
MAX_INVARIANT_TERMS = 50


class LinearEstimator(RegressorMixin, EnvironmentEstimator):
    """A linear fit, whose ``w`` and ``offset`` map standardised columns to the target's units."""

    def predict(self, X: TableLike) -> np.ndarray:
        """The predicted target of each row."""
        return self._rows(X) @ self._state.arrays["w"] + self._state.arrays["offset"]

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None) -> float:
        """The coefficient of determination. A pandas ``y`` is paired with ``X`` by its index."""
        return super().score(X, paired(y, X, "y"), paired(sample_weight, X, "sample_weight"))

    def _adopt(self, fitted: Fitted) -> Self:
        encoding, arrays = fitted.layout.encoding, fitted.arrays
        assert encoding is not None and fitted.schema is not None
        terms = encoding.names(fitted.schema.select(fitted.layout.kept))
        self._scale = encoding.scale
        self.coef_ = pd.Series(arrays["w"] / encoding.scale, terms, name="coefficient")
        self.intercept_ = float(arrays["offset"] - self.coef_.to_numpy() @ encoding.centre)
        places = pd.Index(fitted.environments, name="environment")
        self.risks_ = pd.Series(arrays["risks"], places, name="risk")
        return super()._adopt(fitted)

    def _contents(self, data: bool) -> Contents:
        """Unless ``data`` is true, blank the statistics that rest on too few rows to be shared."""
        settings, groups = super()._contents(data)
        for name, environments in self._state.facts["withheld"].items():
            if not data and name in groups["arrays"]:
                groups["arrays"][name] = groups["arrays"][name].copy()
                groups["arrays"][name][environments] = np.nan
        return settings, groups

    def _adopt_new(self, examples: Examples, arrays: dict[str, np.ndarray]) -> Self:
        """Take on a new fit, and record which environments' statistics a shared file withholds."""
        rows = [examples.X[examples.environment == e] for e in range(len(examples.environments))]
        small = [e for e, own in enumerate(rows) if len(own) < FEWEST_ROWS]
        # Only the plot of two terms reads the environments' moments.
        thin = [e for e, x in enumerate(rows) if x.shape[1] != 2 or too_few(unusual_rows(x)).any()]
        withheld = {"risks": small, "xx": thin, "xy": thin}
        return self._adopt(Fitted.of(examples, arrays, withheld=withheld))

    def _read(
        self, X: TableLike, y: ColumnLike, environment: ColumnLike, most: int
    ) -> tuple[Examples, np.ndarray]:
        """The examples, and their target standardised."""
        examples = read_table(X, y, environment)
        if examples.X.shape[1] > most:
            raise ValueError(
                f"X comes to {examples.X.shape[1]:,} terms, and {type(self).__name__} takes at "
                f"most {most:,}. Pass fewer predictors, or use IRMRegressor."
            )
        return examples, (examples.y - examples.y.mean()) / examples.y.std()


@with_constructor
class RobustRegressor(LinearEstimator):
    """The linear fit whose mean squared error is least in the environment where it is greatest.

    It equals least squares on one mixture of the environments. So its error is bounded in any
    mixture of them, but it keeps a shortcut that helps in all, and promises nothing beyond them.

    Parameters
    ----------
    regret
        Measure each environment's error above that of its own best fit, so that a noisy
        environment does not take over.

    Attributes
    ----------
    weights_ : pandas.Series
        The equivalent mixture: each environment's share, whatever its number of rows.
    risks_ : pandas.Series
        Each environment's mean squared error.
    coef_ : pandas.Series
    intercept_ : float
    environments_ : list of str
    """

    _: KW_ONLY
    regret: bool = False

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """Learn from a table. ``y`` and ``environment`` hold a value per row, or name columns."""
        regret = validation.flag("regret", self.regret)
        examples, target = self._read(X, y, environment, MAX_ROBUST_TERMS)
        design = np.c_[np.ones(len(target)), examples.X]
        risks, basis = Risks.of(design, target, examples.environment).whitened()
        w, weights = minimax(risks, risks(risks.own) * regret)
        raw = basis @ w * examples.y.std()
        arrays = {"w": raw[1:], "offset": raw[0] + examples.y.mean(), "weights": weights}
        return self._adopt_new(examples, arrays | {"risks": risks(w) * examples.y.var()})

    def _adopt(self, fitted: Fitted) -> Self:
        super()._adopt(fitted)
        self.weights_ = pd.Series(fitted.arrays["weights"], self.risks_.index, name="weight")
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        text = (
            f"The mean squared error is at most {self.risks_.max():.3g} in every environment. The "
            "fit is least squares on this mixture of them."
        )
        return text, self.weights_.round(3).to_frame().join(self.risks_)


@with_constructor
class LinearInvariantRegressor(LinearEstimator):
    """Linear regression on the largest linear representation that suits every environment.

    It solves the conditions of Theorem 4 of the slides, ``w @ gradient_e(w) = 0``, and predicts
    with the solution of highest rank, and among those of least error. The representation may mix
    columns, so it can drop a shortcut that no subset of them leaves out. Columns and target are
    centred on their overall means.

    Parameters
    ----------
    level
        Samples meet the conditions only up to noise. A solution is accepted unless a
        likelihood-ratio test rejects it at this level. If all are rejected, the fit warns.

    Attributes
    ----------
    solutions_ : pandas.DataFrame
        A row for each, the chosen one first. The columns ``rank``, ``risk`` (the environments' mean
        squared error) and ``pvalue`` are followed by ``coef[term]``. Zero is not listed.
    risks_ : pandas.Series
        Each environment's mean squared error.
    coef_ : pandas.Series
    intercept_ : float
    environments_ : list of str
    """

    _: KW_ONLY
    level: float = 0.001

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """Learn from a table. ``y`` and ``environment`` hold a value per row, or name columns."""
        level = validation.probability("level", self.level)
        examples, target = self._read(X, y, environment, MAX_INVARIANT_TERMS)
        plain = Risks.of(examples.X, target, examples.environment)
        risks, basis = plain.whitened()
        if (few := np.flatnonzero(risks.count <= basis.shape[1])).size:
            raise ValueError(
                f"Each environment needs more rows than the {basis.shape[1]} independent terms, "
                f"but {[examples.environments[e] for e in few[:10]]} have fewer. Merge or drop "
                "them, or pass fewer predictors."
            )
        solutions, sd = enumerate_solutions(risks, level), examples.y.std()
        if not solutions or solutions[0].pvalue <= level:
            instead = "the nearest to one" if solutions else "a constant"
            warn(
                f"No invariant solution was found but zero, so the predictor is {instead}. "
                "bt.InvariantRegressor allows for approximate invariance."
            )
        ws = np.reshape([s.w for s in solutions], (-1, basis.shape[1]))
        w = ws[:1].sum(axis=0)
        scores = [(s.rank, risks(s.w).mean() * sd**2, s.pvalue) for s in solutions]
        arrays = {
            "w": basis @ w * sd,
            "offset": np.array(examples.y.mean()),
            "risks": risks(w) * sd**2,
            "solutions": np.c_[np.reshape(scores, (-1, 3)), ws @ basis.T * sd],
            "xx": plain.xx,
            "xy": plain.xy * sd,
        }
        return self._adopt_new(examples, arrays)

    def plot_ellipsoids(self, ax: Axes | None = None) -> Axes:
        """For two predictors: each environment's ellipse of solutions, and where they meet."""
        arrays, terms = self._state.arrays, self.coef_.index.tolist()
        if len(terms) != 2:
            raise ValueError(f"The plot needs exactly two terms, and this fit has {len(terms)}.")
        if np.isnan(arrays["xx"]).any():
            raise ValueError(
                "The plot needs moments of a few rows, which this fit's file leaves out. Save the "
                "fit with save(path, data=True)."
            )
        xx, xy = arrays["xx"] * np.outer(self._scale, self._scale), arrays["xy"] * self._scale
        solutions = self.solutions_.iloc[:, 3:].to_numpy()
        ax = ax or new_axes(7, 4)
        angle = np.linspace(0, 2 * np.pi, 400)
        # Each environment's w @ (xx @ w - xy) = 0, which runs through zero and its own fit.
        for name, moments, products in zip(self.environments_, xx, xy, strict=True):
            variance, axes = np.linalg.eigh(moments)
            if variance[0] <= 1e-14 * np.abs(axes[:, 0]) @ np.abs(moments) @ np.abs(axes[:, 0]):
                raise ValueError(f"The two terms are collinear in {name!r}, which has no ellipse.")
            own = np.linalg.solve(moments, products)
            circle = np.c_[np.cos(angle), np.sin(angle)] * np.sqrt(own @ products / variance)
            ellipse = (own + circle @ axes.T) / 2
            (line,) = ax.plot(*ellipse.T, label=f"environment {short_label(name)}")
            ax.plot(*own, "o", color=line.get_color())
        ax.plot([], [], "o", color="0.5", label="least squares in each")
        ax.plot(*np.linalg.solve(xx.sum(axis=0), xy.sum(axis=0)), "s", color="0.5", label="pooled")
        ax.plot(*np.r_[solutions[1:], [[0, 0]]].T, "kx", label="zero, other solutions")
        ax.plot(*solutions[:1].T, "k*", markersize=14, label="chosen solution")
        ax.set_xlabel(f"Coefficient of {short_label(terms[0])}")
        ax.set_ylabel(f"Coefficient of {short_label(terms[1])}")
        ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _adopt(self, fitted: Fitted) -> Self:
        super()._adopt(fitted)
        names = ["rank", "risk", "pvalue", *(f"coef[{term}]" for term in self.coef_.index)]
        values = fitted.arrays["solutions"] / np.r_[1, 1, 1, self._scale]
        self.solutions_ = pd.DataFrame(values, columns=names).astype({"rank": int})
        return self

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        if self.solutions_.empty:
            return "No invariant solution was found but zero, so the predictor is a constant.", None
        rank, _, pvalue = self.solutions_.iloc[0, :3]
        kind = "invariant solution" if pvalue > self.level else "nearest to an invariant solution"
        text = f"The {kind} has rank {rank:.0f} of {len(self.coef_)} (p = {pvalue:.2g})."
        return text, self.coef_.to_frame()
