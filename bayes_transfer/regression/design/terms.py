"""The columns of the regression, and which of their effects can be estimated within sites."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Self

import numpy as np

from bayes_transfer.data.columns import FEWEST_ROWS, Schema
from bayes_transfer.data.tables.moments import aliased, within
from bayes_transfer.regression.design.disclosure import rounded, rounded_distance
from bayes_transfer.regression.design.encoding import Encoding, spline, spline_table
from bayes_transfer.regression.design.far import FarValues
from bayes_transfer.regression.design.observations import Observations

# Differences between sites can bias a slope by at most half the root of the number of sites times
# the ratio of its information between and within them, in standard errors. This much is tolerated.
_BIAS = 0.15
PRODUCT, SURFACE, BEND = 0, 1, 2
# What a column is, if it is in no curve or interaction.
STRAIGHT, FAR, MEAN, ERROR = -1, -2, -3, -4
# A surface has this many functions of each of two numbers, and at most so many columns.
_SURFACE_SIDE, _MAX_COLUMNS = 4, 100
# The notes on an effect that the rows can tell only between sites, or not at all.
BETWEEN, NOT_ESTIMABLE = "between sites", "not estimable"


@dataclass(frozen=True)
class SiteMeans:
    """Each site's means of some terms, as terms of their own (Mundlak, 1978).

    They take up whatever differs between sites along with a predictor, so that the predictor's own
    slope is the one within sites.

    Attributes
    ----------
    columns : the main columns of the design whose means are terms
    error, spread : for each, the standard error of its slope within sites if the noise is one, and
        the standard deviation of its means
    weights : the regression of a site's means on one row's main columns. It stands in for the
        means of a new site, which the other rows that are predicted must not inform.
    """

    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    error: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: np.ndarray = field(default_factory=lambda: np.zeros(0))
    weights: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def learn(cls, x: np.ndarray, site: np.ndarray, among: np.ndarray) -> Self:
        """Choose among the main columns ``x`` that the mask ``among`` allows. They have no gaps."""
        sites, centred, identity = len(np.unique(site)), within(x, site), np.eye(x.shape[1])
        between = (means := x - centred).var(axis=0) * len(x)
        variance = np.linalg.inv(centred.T @ centred + 1e-6 * identity).diagonal()
        columns = np.flatnonzero(among & (np.sqrt(sites * between * variance) / 2 > _BIAS))
        weights = np.linalg.solve(x.T @ x + identity, x.T @ means[:, columns])
        error, spread = rounded_distance(np.sqrt([variance, between / len(x)])[:, columns])
        # Rounded, so that no small site's total can be solved for.
        return cls(columns, error, spread, rounded(weights, max(1 / 64, 1 / len(x))))

    def values(self, x: np.ndarray, site: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The means for rows with the main columns ``x``. The last ``moments`` mark a new site."""
        means = moments[:, 0]
        new = (means == means[-1]).all(axis=1)
        return np.where(new[site, None], x @ self.weights, means[:, self.columns][site])


@dataclass(frozen=True)
class Terms:
    """The design is ``[1, encoding's terms, interactions, far levels, sites' means, errors]``.

    Predictors count among ``kept``. An *error* is a combination of other columns in the training
    rows, and zero in all others. Its coefficient is noise that happens to lie along that direction.

    An interaction multiplies functions of two predictors. A *product* takes each number as it is
    and each factor's levels. A *surface* adds the numbers' curves, so that it is a curve for each
    level or a smooth function of two numbers. A *bend* pairs a number with itself: it is the
    smoothest of its curves, a parabola that is uncorrelated with its line.

    Attributes
    ----------
    kept : the positions in the schema of the predictors that are used
    pairs : each interaction's two predictors, and its kind: `PRODUCT`, `SURFACE` or `BEND`
    margins : by predictor, a number's `spline_table` with its bounded straight line first
    reach : for each straight term, the range to which products hold it
    centre, variance, pair : of each column of the interactions, and the interaction that it is in
    errors : the weights of the first columns in each error, whose coefficient is standard normal
    """

    kept: np.ndarray
    encoding: Encoding
    reach: np.ndarray
    pairs: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), int))
    margins: dict[str, np.ndarray] = field(default_factory=dict)
    centre: np.ndarray = field(default_factory=lambda: np.zeros(0))
    variance: np.ndarray = field(default_factory=lambda: np.zeros(0))
    pair: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    far: FarValues = field(default_factory=FarValues)
    means: SiteMeans = field(default_factory=SiteMeans)
    errors: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def straight(cls, values: np.ndarray, schema: Schema, kept: np.ndarray) -> Self:
        encoding = Encoding.learn(values[:, kept], schema.select(kept)).without_first_levels()
        terms = encoding.terms(values[:, kept])
        low, high = np.nanquantile(terms, [0.01, 0.99], axis=0)
        few = (encoding.level >= 0) | (low == high)
        low, high = np.where(few, [np.fmin.reduce(terms), np.fmax.reduce(terms)], [low, high])
        reach = np.array([low - (high - low) / 4, high + (high - low) / 4])
        return cls(kept, encoding, rounded_distance(reach))

    def with_curves(self, values: np.ndarray, predictors: Collection[int] | None = None) -> Self:
        return replace(self, encoding=self.encoding.with_curves(values[:, self.kept], predictors))

    def with_margins(self, values: np.ndarray) -> Self:
        """Learn the spline bases that surfaces and bends are made of."""
        margins, terms = {}, self.encoding.terms(values[:, self.kept])
        for column in np.flatnonzero(self.encoding.level < 0):
            if (table := spline_table(terms[:, column])) is not None:
                margins[str(self.encoding.source[column])] = np.c_[table[:, 0], table]
        return replace(self, margins=margins)

    def with_pairs(self, values: np.ndarray, pairs: Iterable[Iterable[int]]) -> Self:
        """Replace the interactions by these, leaving out any that has no columns."""
        main = self.encoding.terms(values[:, self.kept])
        blocks = {(a, b, kind): self.interaction(main, a, b, kind) for a, b, kind in pairs}
        blocks = {pair: x for pair, x in blocks.items() if x.size and not np.isnan(x).all()}
        columns = np.hstack([main[:, :0], *blocks.values()])
        # A rare level's product with a number would otherwise hold the total of that level's rows.
        step = FEWEST_ROWS / len(columns)
        return replace(
            self,
            pairs=np.array([*blocks], int).reshape(-1, 3),
            centre=rounded(np.nanmean(columns, axis=0), step),
            variance=np.ceil(np.nanvar(columns, axis=0) / step) * step,
            pair=np.repeat(np.arange(len(blocks)), [x.shape[1] for x in blocks.values()] or 0),
        )

    @property
    def n_straight(self) -> int:
        """The columns up to the first curve, with the intercept."""
        return 1 + len(self.encoding.source)

    @property
    def n_main(self) -> int:
        """The columns up to the first interaction, with the intercept."""
        return 1 + len(self.encoding.owner)

    @property
    def parents(self) -> np.ndarray:
        """The two predictors of each column after the intercept. A main term has one, twice."""
        owner, far = self.encoding.owner, np.searchsorted(self.kept, self.far.predictor)
        own = np.r_[np.c_[owner, owner], self.pairs[self.pair, :2], np.c_[far, far][self.far.level]]
        return np.r_[own, own[self.means.columns - 1], np.zeros((self.errors.shape[1], 2), int)]

    @property
    def block(self) -> np.ndarray:
        """For each column, the curve or interaction whose prior scale it shares, or its kind."""
        bent, curve = np.unique(self.encoding.owner[self.n_straight - 1 :], return_inverse=True)
        # The bends share one scale, so that together they learn whether lines will do.
        bends = self.pairs[:, 2] == BEND
        pair = np.where(bends[self.pair], np.cumprod(~bends).sum(), self.pair)
        return np.r_[np.full(self.n_straight, STRAIGHT), curve, len(bent) + pair, self._last]

    @property
    def interactions(self) -> np.ndarray:
        """The distinct pairs of different predictors that interact."""
        return np.unique(self.pairs[self.pairs[:, 2] != BEND, :2], axis=0)

    @property
    def rare_levels(self) -> np.ndarray:
        """The columns of far values that have too few rows to be shared."""
        return np.flatnonzero(self.block == FAR)[self.far.rare[self.far.level]]

    @property
    def _last(self) -> np.ndarray:
        """The kinds of the columns after the interactions."""
        counts = self.far.level.sum(), len(self.means.columns), self.errors.shape[1]
        return np.repeat([FAR, MEAN, ERROR], np.array(counts))

    def columns(self, chosen: np.ndarray) -> np.ndarray:
        """The positions of the columns that need no predictors but those in a mask.

        Bends, sites' means and errors are not among them. They serve the effects, so only the
        model with all predictors has them.
        """
        wanted = np.r_[True, chosen[self.parents].all(axis=1)] & (self.block >= FAR)
        wanted[self.n_main + np.flatnonzero(self.pairs[self.pair, 2] == BEND)] = False
        return np.flatnonzero(wanted)

    def names(self, schema: Schema) -> list[str]:
        """The name of each column."""
        pairs = self._pair_names(schema)
        numbers = np.arange(len(self.pair)) - np.searchsorted(self.pair, self.pair) + 1
        names = ["(intercept)", *self.encoding.names(schema.select(self.kept))]
        names += [f"{pairs[pair]}[{i}]" for pair, i in zip(self.pair, numbers, strict=True)]
        names += compress(self.far.names(schema), self.far.level)
        names += [f"mean of {names[column]}" for column in self.means.columns]
        return names + [f"error {i + 1}" for i in range(self.errors.shape[1])]

    def block_names(self, schema: Schema) -> list[str]:
        bent = self.kept[np.unique(self.encoding.owner[self.n_straight - 1 :])]
        joint = np.where(self.pairs[:, 2] == BEND, "bends", self._pair_names(schema)).tolist()
        return [*(f"{schema.names[j]} curve" for j in bent), *joint]

    def _pair_names(self, schema: Schema) -> list[str]:
        names, forms = schema.select(self.kept).names, ("{}:{}", "{}:{} curves", "{} bend")
        return [forms[kind].format(names[a], names[b]) for a, b, kind in self.pairs.tolist()]

    def design(self, values: np.ndarray) -> np.ndarray:
        """Row x column, with NaN wherever a predictor is missing or its value does not suffice."""
        main = self.encoding.terms(values[:, self.kept])
        last = np.full((len(main), len(self._last)), np.nan)
        products = [self.interaction(main, *pair) for pair in self.pairs.tolist()]
        design = np.hstack([np.ones((len(main), 1)), main, *products, last])
        design[:, self.n_main : self.n_main + len(self.centre)] -= self.centre
        return design

    def interaction(self, main: np.ndarray, a: int, b: int, kind: int) -> np.ndarray:
        """Its columns before centring, given the encoding's terms."""
        if kind == BEND:
            return self.margin(main, a, SURFACE)[:, 1:2]
        first, second = (self.margin(main, j, kind) for j in (a, b))
        curved = [kind == SURFACE and str(j) in self.margins for j in (a, b)]
        if all(curved):
            first, second = first[:, :_SURFACE_SIDE], second[:, :_SURFACE_SIDE]
        elif curved[0]:
            first = first[:, 1 : 1 + _MAX_COLUMNS // second.shape[1]]
        elif curved[1]:
            second = second[:, 1 : 1 + _MAX_COLUMNS // first.shape[1]]
        width = first.shape[1] * second.shape[1]
        if width > _MAX_COLUMNS or (kind == SURFACE and not any(curved)):
            return main[:, :0]
        return (first[:, :, None] * second[:, None]).reshape(len(main), width)[:, all(curved) :]

    def margin(self, main: np.ndarray, predictor: int, kind: int) -> np.ndarray:
        """The functions of one predictor that an interaction multiplies."""
        own = np.flatnonzero(self.encoding.source == predictor)
        if kind == SURFACE and str(predictor) in self.margins:
            return spline(self.margins[str(predictor)], main[:, own[0]])
        if len(own) == 1:
            return main[:, own].clip(*self.reach[:, own])
        return np.c_[-main[:, own].sum(axis=1), main[:, own]]


def estimability(terms: Terms, rows: Observations, classes: bool) -> np.ndarray:
    """For each straight term: "" if the rows tell its effect within sites, or else a note."""
    x = terms.encoding.terms(rows.values[:, terms.kept])[:, : terms.n_straight - 1]
    measured, outcomes = ~np.isnan(x), len(np.unique(rows.target)) if classes else 2
    unseen = [len(np.unique(rows.target[known])) < outcomes for known in measured.T]
    site, between = rows.site, np.zeros(x.shape[1], bool)
    for j, known in enumerate(measured.T):
        between[j] = known.any() and np.ptp(within(x[known, j, None], site[known])) < 1e-9
    lost = np.zeros_like(between)
    # Few complete rows have linear relations by chance, and so do more predictors than rows.
    complete = measured.all(axis=1)
    if enough := complete.sum() > max(2 * x.shape[1] + len(np.unique(site)), len(x) / 4):
        x, site = x[complete], site[complete]
        varies = np.ptp(x, axis=0) > 0
        overall, inner = (aliased(z.T @ z, len(x)) for z in (x - x.mean(axis=0), within(x, site)))
        lost, between = overall & varies, between | (inner & varies & complete.all())
    if enough and between.any():
        # If they leave no two sites to compare, they cannot be told from the sites' own levels.
        taken = np.linalg.matrix_rank(x - x.mean(axis=0)) - np.linalg.matrix_rank(within(x, site))
        lost |= between & (taken >= len(np.unique(site)) - 1)
    return np.where(lost | unseen, NOT_ESTIMABLE, np.where(between, BETWEEN, ""))
