"""One regression, in full: its family, its columns and its priors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bayes_transfer.data.columns import Schema
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.regression.design.disclosure import rounded_distance
from bayes_transfer.regression.design.matrix import Batch, Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.design.terms import ERROR, FAR, MEAN, STRAIGHT, Terms
from bayes_transfer.regression.model import noise
from bayes_transfer.regression.model.families import Family, Normal
from bayes_transfer.regression.model.families.base import NUMPY, Local, Namespace, Tensor
from bayes_transfer.regression.model.families.classes import Classes
from bayes_transfer.regression.model.hierarchy import ALL_SLOPES, LEVEL, NONE, Hierarchy

type Variation = Literal["none", "sites", "tasks"]
# What has a noise of its own in the normal likelihood, and so a weight: each row, or each site.
type Weights = Literal["rows", "sites", "equal"]

# The median, and the width of the logarithm, of each log-normal prior. The medians of the first
# three are in units of the noise, or of the link if the family has no noise.
PRIORS = {
    "intercept_spread": (0.3, 1.3),
    "slope_spread": (0.07, 1.0),
    "group_spread": (0.5, 1.0),
    "relative_spread": (1.0, 0.9),
    "noise_spread": (0.18, 0.8),
    "gain_spread": (0.12, 1.0),
    "departure": (0.5, 1.1),
    "slope_scale": (0.25, 1.0),
    "basis_scale": (0.15, 1.3),
    "site_mean_scale": (1.0, 1.0),
}
# The normal prior of the intercept and of each slope, in standard deviations of the linked target.
COEFFICIENT_SCALE = 2.5
# Sites seldom differ in their means by as large a factor as the rows of a skewed target do.
_LARGEST_UNIT = {"identity": np.inf, "log": 0.6, "logit": 1.0}
# The prior of `intercept_spread` for tasks with classes. That a few agree on their base rates says
# little of the next. A pilot fit leaves their intercepts free.
_BASE_RATES, _FREE_RATES = (0.45, 0.7), (5.0, 0.01)
# The prior standard deviations of the log noise and of its trend.
NOISE_WIDTH, TREND_WIDTH = 1.0, 0.25
# The prior of the slope of a site's mean, in standard errors of the slope within sites. It leaves
# the differences between sites a hundredth of the weight in that slope.
_MEAN_ERRORS = 10
# The noise of the working response of log odds, at a probability of a fifth.
_LOGISTIC_NOISE = 2.5
# With more components than this, the predictors with the weakest slopes have one slope everywhere.
MAX_COMPONENTS = 64
# With fewer rows than this for each straight term, slopes are shrunk by a scale that is learnt.
ROWS_PER_SLOPE = 5
NEW_SITE = "(new)"
# The `Labels.role` of the one site of an adapted fit.
ADAPTED = "site"


@dataclass(frozen=True)
class Regression:
    """The likelihood, the columns and the prior of one member.

    Attributes
    ----------
    columns : its own among those of the design, of which ``n_straight`` come before any curve
    unit : the size of the noise on the scale of the link, as a pilot fit found it
    noise_index : the weights on the columns that say how the noise depends on them
    groups : how many groups of repeated measures have an intercept of their own
    kinds : each column's `Terms.block`, with zero for all curves and interactions
    weighted : whether ``noise_index`` enters the likelihood, and not only the predictions
    known_groups : `group_prior`, if an earlier fit gave it
    earlier_rows : the likelihood of rows that the first site no longer has. It is that of a linear
        regression with unit noise, of the last column on the others, with the site's coefficients.
    """

    family: Family
    columns: np.ndarray
    n_straight: int
    hierarchy: Hierarchy
    unit: float
    noise_index: np.ndarray
    groups: int
    kinds: np.ndarray
    weighted: bool
    known_groups: np.ndarray | None = None
    earlier_rows: np.ndarray | None = None

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def outputs(self) -> int:
        return len(self.family.outputs)

    @property
    def n_linear(self) -> int:
        """How many coefficients belong to the linear predictors."""
        return self.outputs * self.width

    @property
    def first_shape(self) -> int:
        return self.n_linear + 2 * self.family.noisy

    @property
    def slopes(self) -> np.ndarray:
        """The positions of the straight terms' coefficients, in all linear predictors."""
        return np.flatnonzero(np.tile(np.r_[False, self.kinds[1:] == STRAIGHT], self.outputs))

    @property
    def group_prior(self) -> tuple[float, float]:
        """The mean and the standard deviation of the log of ``group_spread``."""
        if self.known_groups is not None:
            return float(self.known_groups[0]), float(self.known_groups[1])
        median, width = PRIORS["group_spread"]
        return float(np.log(median * self.unit)), width

    def output(self, j: int) -> slice:
        return slice(j * self.width, (j + 1) * self.width)

    def trend(self, x: Tensor, xp: Namespace = NUMPY) -> Tensor:
        """What ``noise_trend`` multiplies."""
        return noise.trend(x, self.noise_index * self.weighted, xp)

    def log_relative(self, x: Tensor, xp: Namespace = NUMPY) -> Tensor:
        """See `Local`."""
        return None if self.weighted else noise.trend(x, self.noise_index, xp)

    def local(self, batch: Batch, coefficients: np.ndarray) -> Local:
        """Evaluate the rows in each draw of ``coefficients`` (site x coefficient x draw)."""
        own = [coefficients[:, self.output(j)] for j in range(self.outputs)]
        variance = [batch.gaps.drawn_variance(b) if batch.gaps else 0.0 for b in own]
        log_noise = 0.0
        if self.family.noisy:
            trend = self.trend(batch.x)[:, None] * coefficients[-1, self.n_linear + 1]
            log_noise = coefficients[batch.rows.site, self.n_linear] + trend
        shapes = list(coefficients[-1, self.first_shape :])
        linear = [batch.times(b) for b in own]
        exposure, relative = batch.rows.exposure[:, None], self.log_relative(batch.x[:, None])
        return Local(linear, variance, log_noise, shapes, exposure, log_relative=relative)


@dataclass(frozen=True)
class Labels:
    """What the columns, the sites and a classifier's classes are called."""

    schema: Schema
    sites: Sequence[str]
    role: str
    classes: Sequence[Hashable] | None

    @property
    def variation(self) -> Variation:
        """How coefficients vary between sites in the model with all predictors."""
        return "tasks" if self.role == "task" else "sites"


@dataclass(frozen=True)
class Setting:
    """What the regressions of one fit have in common. ``rows`` are labelled and ordered by site."""

    family: Family
    design: Design
    labels: Labels
    rows: Observations
    variation: Variation
    groups: int
    weights: Weights
    shrunk: bool = False


def specify(setting: Setting, batch: Batch, columns: np.ndarray) -> tuple[Regression, np.ndarray]:
    """The regression on ``batch``, and coefficients (site x coefficient) to start a fit from."""
    family, terms, labels = setting.family, setting.design.terms, setting.labels
    variation, groups, weights = setting.variation, setting.groups, setting.weights
    sites, outputs, width = len(labels.sites) + 1, len(family.outputs), len(columns)
    block, straight = terms.block[columns], int((columns < terms.n_straight).sum())
    own, common, residuals, residual = _pilot(family, batch, sites, block, variation == "none")
    slopes, known = np.r_[0, common[0, 1:]], ~np.isnan(residuals)
    residuals, site = residuals[known], batch.rows.site[known] * (variation != "none")
    if family.discrete:  # How much counts vary beyond their mean may depend on that mean.
        fitted = batch.x @ slopes
        index = np.r_[-fitted.mean(), slopes[1:]] / (fitted.std() + 1e-3 * residual)
    else:
        index, main = np.zeros(width), columns < terms.n_main
        index[main] = noise.variance_index(batch.x[known][:, main], residuals, site)
    weighted = weights == "rows" or not isinstance(family, Normal) or not index.any()
    unit = residual if family.noisy and outputs == 1 else family.scale
    unit = min(unit, _LARGEST_UNIT[family.link])

    shrunk = setting.shrunk or variation == "none" or len(batch.x) < ROWS_PER_SLOPE * straight
    hierarchy = common_prior(family, terms, labels.schema, columns, residual, unit, shrunk)
    regression = Regression(
        family, columns, straight, hierarchy, unit, index, groups, block.clip(max=0), weighted
    )
    if variation != "none":
        hierarchy = _with_variation(regression, setting, np.abs(slopes))
        own_noise = weights != "equal" or not isinstance(family, Normal)
        if family.noisy and own_noise and noise.is_at_every_site(batch.rows.target[known], site):
            loadings = np.eye(1, len(hierarchy.mean), regression.n_linear)[None]
            hierarchy = with_site_noise(with_prior(hierarchy, "noise_spread"), loadings)
    if variation == "tasks":
        hierarchy = with_prior(hierarchy, "departure", 1, [*labels.sites, NEW_SITE])
    regression = replace(regression, hierarchy=hierarchy)
    rest = np.tile(hierarchy.mean[regression.n_linear :], (sites, 1))
    return regression, np.c_[own.reshape(sites, -1), rest]


def common_prior(
    family: Family,
    terms: Terms,
    schema: Schema,
    columns: np.ndarray,
    residual: float,
    unit: float,
    shrunk: bool,
) -> Hierarchy:
    """That of coefficients which all sites share, given a first estimate of the ``residual``."""
    outputs, width = len(family.outputs), len(columns)
    block, straight = terms.block[columns], int((columns < terms.n_straight).sum())
    mean, deviation = np.zeros((2, outputs, width))
    scale = np.r_[family.scale, np.ones(outputs - 1)][:, None]
    mean[0, 0], deviation[:] = family.centre, np.where(block < 0, COEFFICIENT_SCALE * scale, 1)
    if MEAN in block:
        size = np.full((outputs, 1), _LOGISTIC_NOISE)
        size[0] = _LOGISTIC_NOISE if isinstance(family, Classes) else residual
        widest = COEFFICIENT_SCALE * scale / terms.means.spread
        deviation[:, block == MEAN] = np.minimum(_MEAN_ERRORS * size * terms.means.error, widest)
    if ERROR in block:  # Only the first linear predictor has them.
        deviation[:, block == ERROR] = np.r_[1, np.full(outputs - 1, 1e-3)][:, None]
    if family.link == "identity":  # A far value's outcome may be far too.
        deviation[:, block == FAR] *= 4
    trend = (0 if family.discrete else 1, TREND_WIDTH)
    rest = [(np.log(family.first_noise(residual)), NOISE_WIDTH), trend] * family.noisy
    centres, widths = np.reshape([*rest, *(shape[2:] for shape in family.shapes)], (-1, 2)).T
    if shrunk := shrunk and straight > 1:
        deviation[:, 1:straight] = 1
    hierarchy = Hierarchy.of(np.r_[mean.ravel(), centres], np.r_[deviation.ravel(), widths])

    shrunk_by = np.full(width, NONE)
    if shrunk:
        hierarchy = with_prior(hierarchy, "slope_scale", family.scale)
        shrunk_by[1:straight] = hierarchy.places("slope_scale")
    if len(used := np.unique(block[block >= 0])):
        names = np.array(terms.block_names(schema))[used]
        hierarchy = with_prior(hierarchy, "basis_scale", np.sqrt(unit * family.scale), names)
        places = np.searchsorted(used, block[block >= 0])
        shrunk_by[block >= 0] = hierarchy.places("basis_scale")[places]
    if MEAN in block:
        hierarchy = with_prior(hierarchy, "site_mean_scale")
        shrunk_by[block == MEAN] = hierarchy.places("site_mean_scale")
    shrunk_by = np.r_[np.tile(shrunk_by, outputs), np.full(len(centres), NONE)]
    return replace(hierarchy, shrunk_by=shrunk_by)


def with_prior(
    hierarchy: Hierarchy, name: str, unit: float = 1.0, labels: Sequence[str] = ("",)
) -> Hierarchy:
    """Add a hyperparameter whose prior is in `PRIORS`."""
    return hierarchy.with_variable(name, (PRIORS[name][0] * unit, PRIORS[name][1]), labels)


def with_site_noise(hierarchy: Hierarchy, loadings: np.ndarray) -> Hierarchy:
    return hierarchy.with_components(["(noise)"], loadings, LEVEL, "noise_spread", distant=False)


def with_gain(regression: Regression, common: np.ndarray) -> Hierarchy:
    """Let a site's slopes be stronger or weaker all together, along a first estimate of them.

    Shrunk coefficients take no part. Their prior would pull them to zero, and leave it to the gains
    to explain what all sites share.
    """
    places = regression.slopes[regression.hierarchy.shrunk_by[regression.slopes] == NONE]
    if not len(places):
        return regression.hierarchy
    loadings = np.zeros((1, 1, len(common)))
    loadings[..., places] = common[places]
    hierarchy = with_prior(regression.hierarchy, "gain_spread")
    return hierarchy.with_components(["(gain)"], loadings, ALL_SLOPES, "gain_spread")


def with_base_rates(regression: Regression, batch: Batch, common: np.ndarray) -> Hierarchy:
    """Let tasks' intercepts differ by at least as much as their predictors' means would move them.

    A predictor may matter only against its task's norm, as a bird's size does for its sex.
    """
    slopes = common[: regression.n_linear].reshape(regression.outputs, -1)
    levels = np.array([slopes @ batch.x[rows].mean(axis=0) for _, rows in batch.sites])
    hierarchy = regression.hierarchy
    own = hierarchy.name == "intercept_spread"
    median = np.hypot(_BASE_RATES[0], np.sqrt(levels.var(axis=0).mean()))
    width = np.where(own, _BASE_RATES[1], hierarchy.width)
    return replace(hierarchy, median=np.where(own, median, hierarchy.median), width=width)


def with_unseen_means(
    regression: Regression, terms: Terms, batch: Batch, common: np.ndarray, covariance: np.ndarray
) -> Hierarchy:
    """Add to a new site's intercept what its means would, beyond what one row says of them.

    The size of that is taken from a first fit, which has these ``common`` coefficients.
    """
    x, hierarchy = batch.x, regression.hierarchy
    means = np.flatnonzero(regression.kinds == MEAN)
    unseen = x[:, means] - x[:, : terms.n_main] @ terms.means.weights
    products = covariance + np.outer(common, common)
    loadings = np.zeros((batch.rows.site.max() + 2, regression.outputs, len(common)))
    for j, own in enumerate(map(regression.output, range(regression.outputs))):
        variance = np.vdot(unseen.T @ unseen / len(x), products[own, own][np.ix_(means, means)])
        loadings[-1, j, own.start] = rounded_distance(np.sqrt(variance))
    names = [f"(means){f', {x}' * (regression.outputs > 1)}" for x in regression.family.outputs]
    return hierarchy.with_components(names, loadings, LEVEL)


def _with_variation(regression: Regression, setting: Setting, strength: np.ndarray) -> Hierarchy:
    """Each site has its own intercept, and its own slope for each number and each level."""
    family, terms, size = regression.family, setting.design.terms, len(regression.hierarchy.mean)
    hierarchy = with_prior(regression.hierarchy, "intercept_spread", regression.unit)
    if setting.variation == "tasks" and family.link == "logit" and not family.noisy:
        hierarchy = regression.hierarchy.with_variable("intercept_spread", _FREE_RATES)
    hierarchy = with_prior(hierarchy, "slope_spread", regression.unit)
    schema = setting.labels.schema.select(terms.kept)
    owner = np.r_[LEVEL, terms.encoding.source][regression.columns[: regression.n_straight]]

    # A predictor that is constant within every site has no slope there.
    predictors = [j for j in np.unique(owner[1:]) if not schema.details[j].get("site_level")]
    sizes = {j: (n := (owner == j).sum()) + (n > 1) for j in predictors}
    ranked = sorted(predictors, key=lambda j: -strength[: len(owner)][owner == j].mean() / sizes[j])
    within = np.cumsum([sizes[j] for j in ranked]) * regression.outputs <= MAX_COMPONENTS
    predictors = sorted(j for j, fits in zip(ranked, within, strict=True) if fits)
    if predictors:
        names = [str(schema.names[j]) for j in predictors]
        hierarchy = with_prior(hierarchy, "relative_spread", 1, names)

    for number, output in enumerate(family.outputs):
        suffix = f", {output}" * (regression.outputs > 1)
        identity = np.eye(len(owner), size, number * regression.width)
        if number:  # Later linear predictors are log odds, whose unit is one.
            identity /= regression.unit
        names = [f"(intercept){suffix}"]
        hierarchy = hierarchy.with_components(names, identity[None, :1], LEVEL, "intercept_spread")
        for j, relative in zip(predictors, hierarchy.places("relative_spread"), strict=True):
            loadings, names = identity[owner == j], [f"{schema.names[j]}{suffix}"]
            if len(loadings) == 1:  # Of two values, a rare one departs no more than a common one.
                loadings = loadings * schema.details[j].get("balance", 1)
            else:  # The reference level departs as the others do.
                loadings = np.r_[-loadings.sum(axis=0, keepdims=True), loadings]
                names = [f"{schema.names[j]}[{x}]{suffix}" for x in schema.levels[j] or ()]
            scales = "slope_spread", relative
            hierarchy = hierarchy.with_components(names, loadings[None], j, *scales)
    return hierarchy


def _pilot(
    family: Family, batch: Batch, sites: int, block: np.ndarray, pooled: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Ridge regressions of the linked target: each site's, the common one, residuals and noise."""
    basis = block != STRAIGHT
    linked = family.linked(batch.rows.target, batch.rows.exposure)
    known, level = ~np.isnan(linked[:, 0]), np.nanmean(linked, axis=0)
    x, y, site = batch.x[known], linked[known, 0] - level[0], batch.rows.site[known] * (not pooled)
    x[:, block < FAR] = 0
    gram = Moments.of(x, y, site, sites).gram
    xx, xy = gram[:, :-1, :-1], gram[:, :-1, -1:]
    pull = np.diag(np.r_[0.3, np.where(basis, 1e6, 10)[1:]])
    inverse = np.linalg.inv(xx + pull)
    kept, ridge = pull @ inverse, np.diag(np.where(basis, 1e-2, 1e-6) + (len(x) < 3 * len(basis)))
    precision = (kept @ xx).sum(axis=0) + ridge
    common = np.linalg.solve(precision, (kept @ xy).sum(axis=0))
    own = (inverse @ (xy + pull @ common))[..., 0]
    own[:] = own[0] if pooled else own
    used = (inverse * xx).sum() + np.linalg.solve(precision, (kept @ xx @ kept.mT).sum(0)).trace()
    residuals = np.full(len(known), np.nan)
    residuals[known] = y - np.vecdot(x, own[site])
    squares, spare = np.nansum(residuals**2), max(len(x) - used, 0)
    size = np.sqrt((squares + family.scale**2 / (1 + spare) ** 4) / (1 + spare))
    start = np.zeros((sites + 1, len(level), len(basis)))
    start[:-1, 0], start[-1, 0] = own, common[:, 0]
    start[..., 0] += level
    return start[:-1], start[-1], residuals, max(float(size), 1e-4 * family.scale)
