"""Average marginal effects: how the expected outcome of the training rows follows one predictor.

They are taken over all rows, at each site, or in each level of another predictor.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.diagnostics.summaries import interval, listed
from bayes_transfer.regression.design.disclosure import with_rare_values_rounded
from bayes_transfer.regression.design.encoding import quantiles
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.design.observations import TYPICAL_GROUP, Observations
from bayes_transfer.regression.design.terms import NOT_ESTIMABLE, PRODUCT, estimability
from bayes_transfer.regression.model.families import Family, Normal
from bayes_transfer.regression.model.hierarchy import ALL_SLOPES, NONE
from bayes_transfer.regression.model.specification import COEFFICIENT_SCALE, Weights
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.prediction import Predictor
from bayes_transfer.regression.selection.family import with_errors
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.runtime import memory

_DRAWS, _FEW_DRAWS, _GRID = 1000, 400, 21
# The rows that each draw averages over, and those that a few draws do; see `_average`.
_ROWS, _MANY_ROWS, _CONTROL_DRAWS = 400, 6000, 16
# The most levels that effects are split by.
MAX_LEVELS = 12


@dataclass(frozen=True)
class Effects:
    """Draws as term x class x draw. A number, or two classes, count as one class.

    Attributes
    ----------
    term, reference, predictor : each one's name, what it is measured against, and its predictor
    average, new_site : the effect with the sites' average slopes, and with those of a new site
    log_ratio : the former as a difference of log means or log odds; NaN under an identity link
    note : whether it is one between sites, or is not estimable and so is not shown
    """

    term: np.ndarray
    reference: np.ndarray
    predictor: np.ndarray
    average: np.ndarray
    new_site: np.ndarray
    log_ratio: np.ndarray
    note: np.ndarray


@dataclass(frozen=True)
class Profiles:
    """What the plots show, in fewer draws.

    Attributes
    ----------
    by_site : site x term x class x draw, each site's own effects. They are averaged over its own
        rows or, if it has too few, over those of all sites.
    predictor, value : the points at which the next are taken, with each predictor's reference first
    average, new_site : point x class x draw, the change in the expected outcome from the reference
    """

    by_site: np.ndarray
    predictor: np.ndarray
    value: np.ndarray
    average: np.ndarray
    new_site: np.ndarray


type Drawn = tuple[Effects, Profiles]


class _Contrast(NamedTuple):
    """One predictor's settings: the first is compared with each other, ``step`` units away.

    A ``relative`` setting is added to each row's own value.
    """

    predictor: int
    settings: np.ndarray
    step: float
    relative: bool
    terms: list[str]
    reference: str


def effects(fitted: Fitted[object], among: np.ndarray | slice = slice(None)) -> Effects:
    """Draw the effects, averaged over the training rows that ``among`` picks."""
    rows = fitted.training_rows("effects")
    drawn, parts = _predictor(fitted, _FEW_DRAWS if fitted.model_of else _DRAWS), []
    for contrast, known in _contrasts(fitted, rows, among):
        few = known.spaced(max(2 * _ROWS // len(contrast.settings), 40))
        fewer = few.spaced(max(len(few) // 3, 40))
        many, site = known.spaced(_MANY_ROWS), fitted.new_site
        new = _average(drawn, contrast, fewer.at(site), many.at(site))
        ratio = np.full_like(new, np.nan)
        if fitted.family.ratio:
            some, more = (replace(x, group=np.full(len(x), TYPICAL_GROUP)) for x in (few, many))
            ratio = _average(drawn, contrast, some, more, linked=True)
        count, average = len(new), _average(drawn, contrast, few, many)
        names = (contrast.terms, [contrast.reference] * count, [contrast.predictor] * count)
        parts.append((*names, average, new, ratio))
    notes = estimability(fitted.design.terms, rows[among], bool(fitted.classes))
    return Effects(*[*map(np.concatenate, zip(*parts, strict=True)), notes])


def profiles(fitted: Fitted[object]) -> Profiles:
    rows, sites = fitted.training_rows("Effects by site"), fitted.new_site
    drawn = _predictor(fitted, _FEW_DRAWS)
    by_site, points = [], []
    for contrast, known in _contrasts(fitted, rows):
        each = max(min(200, 4000 // (sites * len(contrast.settings))), 5)
        own = [known[known.site == k].spaced(each) for k in range(sites)]
        enough = known.individuals(sites) >= FEWEST_ROWS
        own = [x if enough[k] else known.spaced(each).at(k) for k, x in enumerate(own)]
        joined = zip(*(vars(x).values() for x in own), strict=True)
        differences = _differences(drawn, contrast, Observations(*map(np.concatenate, joined)))
        blocks = np.split(differences, np.cumsum([len(x) for x in own])[:-1], axis=1)
        by_site.append([block.mean(axis=1) for block in blocks])

        if contrast.relative:
            values = with_rare_values_rounded(known.values[:, [contrast.predictor]])[:, 0]
            median, low, high = quantiles(values, np.array([0.5, 0.02, 0.98]))
            if fitted.adapted and low == high:  # Its rows do not vary, but the earlier sites' did.
                low, high = fitted.schema.details[contrast.predictor].get("range") or (low, high)
            contrast = contrast._replace(settings=np.r_[median, np.linspace(low, high, _GRID)])
        contrast, few = contrast._replace(step=1.0, relative=False), known.spaced(60)
        changes = [_mean_difference(drawn, contrast, x) for x in (few, few.at(sites))]
        changes = [np.r_[0 * change[:1], change].astype(np.float32) for change in changes]
        points.append(([contrast.predictor] * len(contrast.settings), contrast.settings, *changes))
    together = np.concatenate(by_site, axis=1).astype(np.float32)
    return Profiles(together, *map(np.concatenate, zip(*points, strict=True)))


def table(
    fitted: Fitted[object], found: Effects, prob: float, own: np.ndarray | None = None
) -> pd.DataFrame:
    """See ``effects`` of the estimators. ``own`` are the draws at one site."""
    # Sorted, as a file without rows holds them, so that the means agree to the last digit.
    drawn = np.sort(found.average if own is None else own)
    columns = dict(zip(("mean", "lower", "upper"), interval(drawn, prob, axis=2), strict=True))
    if own is None and not fitted.adapted:
        columns["new_lower"], columns["new_upper"] = interval(found.new_site, prob, axis=2)[1:]
    if (name := fitted.family.ratio) and own is None:
        logs = [np.median(found.log_ratio, axis=2), *interval(found.log_ratio, prob, axis=2)[1:]]
        with np.errstate(over="ignore"):
            columns[name], columns[f"{name}_lower"], columns[f"{name}_upper"] = np.exp(logs)
    for values in columns.values():
        values[found.note == NOT_ESTIMABLE] = np.nan
    index = pd.Index(found.term.tolist(), name="term")
    if drawn.shape[1] > 1:
        index = pd.MultiIndex.from_product([index, fitted.classes], names=["term", "class"])
    result = pd.DataFrame({name: x.ravel() for name, x in columns.items()}, index, dtype=float)
    texts = {"reference": found.reference} | ({"note": found.note} if any(found.note) else {})
    return result.assign(**{k: np.repeat(x, drawn.shape[1]).tolist() for k, x in texts.items()})


def between(fitted: Fitted[object], rows: Observations, baseline: Observations) -> np.ndarray:
    """Row x draw (x class): how the expected outcome changes from each row of the ``baseline``."""
    if fitted.caveat:
        raise ValueError(fitted.caveat)
    if len(rows) != len(baseline):
        raise ValueError(
            f"X has {len(rows):,} rows and the baseline {len(baseline):,}, but they are compared "
            "row by row. Make both from one table, as with X.assign(dose=2)."
        )
    if (unknown := (np.isnan(rows.values) != np.isnan(baseline.values)).any(axis=0)).any():
        raise ValueError(
            f"{listed(compress(fitted.schema.names, unknown))} is missing, far or of an unknown "
            "level in a row of one table, and not of the other. Compare values that the fit knows."
        )
    memory.check_draws(len(rows), 8 * _DRAWS * len(fitted.classes or [0]))
    drawn = _predictor(fitted, _DRAWS)
    pairs = zip(rows.chunks(_ROWS), map(drawn.batch, baseline.chunks(_ROWS)), strict=True)
    chunks = ([_changed(drawn, before, after) - drawn.expected(before)] for after, before in pairs)
    return memory.joined(chunks, len(rows))[0]


def _predictor(fitted: Fitted[object], count: int) -> Predictor:
    """Predict from the first member, with a normal family's mean not clipped at its bounds.

    Its slope is already the average over the rows that lie at a bound and those that do not.
    """
    drawn, family = fitted.predictor(fitted.members[0], count), fitted.family
    if not isinstance(family, Normal):
        return drawn
    regression = replace(drawn.member.regression, family=replace(family, lower=-np.inf))
    return replace(drawn, member=replace(drawn.member, regression=regression))


def _contrasts(
    fitted: Fitted[object], every: Observations, among: np.ndarray | slice = slice(None)
) -> Iterator[tuple[_Contrast, Observations]]:
    """Each predictor's contrast, and the rows in which it was measured, or else all rows."""
    schema, encoding, rows = fitted.schema, fitted.design.terms.encoding, every[among]
    if fitted.family.trials:  # Effects are on the proportion.
        rows = replace(rows, exposure=np.ones(len(rows)))
    for position, j in enumerate(fitted.design.terms.kept):
        name, levels = str(schema.names[j]), schema.levels[j]
        if not len(known := rows[~np.isnan(rows.values[:, j])]):
            values = rows.values.copy()
            values[:, j] = 0 if levels else encoding.centre[encoding.source == position]
            known = replace(rows, values=values)
        if levels:
            terms = [f"{name}[{level}]" for level in levels[1:]]
            settings = np.arange(len(levels), dtype=float)
            yield _Contrast(j, settings, 1, False, terms, levels[0]), known
        elif len(values := _values(fitted, every, j)) == 2:
            yield _Contrast(j, values, values[1] - values[0], False, [name], "per unit"), known
        else:
            step = min(encoding.scale[encoding.source == position][0], 1)
            unit = "per day" if schema.details[j].get("dates") else "per unit"
            yield _Contrast(j, np.array([0, step]), step, True, [name], unit), known


def _values(fitted: Fitted[object], rows: Observations, j: int) -> np.ndarray:
    """A number's distinct values. An adapted fit's few rows may not show that it has two."""
    values, facts = _distinct_values(rows.values[:, j]), fitted.schema.details[j]
    return np.array(facts.get("range") or ()) if len(values) < 2 and "balance" in facts else values


def _distinct_values(column: np.ndarray) -> np.ndarray:
    """Its distinct values, of which a rare one is rounded."""
    return np.unique(with_rare_values_rounded(column[~np.isnan(column), None]))


def _average(
    drawn: Predictor,
    contrast: _Contrast,
    few: Observations,
    many: Observations,
    linked: bool = False,
) -> np.ndarray:
    """The mean over ``many`` rows, with the mean over ``few`` of them as a control variate."""
    average = _mean_difference(drawn, contrast, few, linked)
    if len(many) > len(few):
        step = average.shape[-1] // _CONTROL_DRAWS
        some = drawn.with_draws({name: values[::step] for name, values in drawn.draws.items()})
        many = many.spaced(max(4 * _MANY_ROWS // len(contrast.settings), len(few)))
        control = _mean_difference(some, contrast, many, linked)
        average += (control - average[..., ::step]).mean(axis=-1, keepdims=True)
    return average


def _mean_difference(
    drawn: Predictor, contrast: _Contrast, rows: Observations, linked: bool = False
) -> np.ndarray:
    """The mean of `_differences` over rows that are all at a new site, or all at their own.

    In the latter case the sites' departures in this predictor's slope are centred over the rows.
    The effect is then that in the population of sites, and not in the few that were seen. An
    adapted fit has one site, and its effect is that site's own.
    """
    sites = drawn.design.sites
    if "offset" in drawn.draws and sites > 1 and (rows.site < sites).all():
        position = int(np.searchsorted(drawn.design.terms.kept, contrast.predictor))
        own = np.isin(drawn.member.regression.hierarchy.predictor, [position, ALL_SLOPES])
        offsets = drawn.draws["offset"]
        shares = np.bincount(rows.site, minlength=offsets.shape[1]) / len(rows)
        drawn = drawn.with_draws({"offset": offsets - (shares @ offsets)[:, None] * own})
    return _differences(drawn, contrast, rows, linked).mean(axis=1)


def _differences(
    drawn: Predictor, contrast: _Contrast, rows: Observations, linked: bool = False
) -> np.ndarray:
    """Setting x row x class x draw."""
    count = len(contrast.settings)
    copies = np.tile(np.arange(len(rows)), count)
    changed = rows[copies]
    changed.values[:, contrast.predictor] *= contrast.relative
    changed.values[:, contrast.predictor] += np.repeat(contrast.settings, len(rows))
    expected = _changed(drawn, drawn.batch(rows), changed, copies)
    expected = expected.reshape(count, len(rows), expected.shape[1], -1).swapaxes(2, 3)
    if linked:
        expected = _link(drawn.member.regression.family, expected)
    expected = expected[:, :, 1:] if expected.shape[2] == 2 else expected
    return (expected[1:] - expected[0]) / contrast.step


def _changed(
    drawn: Predictor, batch: Batch, changed: Observations, origin: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """The expected values of rows that were ``changed`` from those at ``origin`` in the batch.

    The site's means stay as they were, and missing values keep their distribution.
    """
    x = drawn.design.terms.design(changed.values)
    x = np.where(np.isnan(x), batch.x[origin], x)
    gaps = replace(batch.gaps, pattern=batch.gaps.pattern[origin])
    return drawn.expected(Batch(changed, x, gaps))


def _link(family: Family, expected: np.ndarray) -> np.ndarray:
    """Log means; log odds against the first class; or those of at least each ordered class."""
    logs = np.log(np.maximum(expected, 1e-300))
    if family.link == "log":
        return logs
    if expected.shape[2] == 1:
        return logs - np.log(np.maximum(1 - expected, 1e-300))
    if family.name != "ordinal":
        return logs - logs[:, :, :1]
    below, above = expected.cumsum(axis=2), expected[:, :, ::-1].cumsum(axis=2)[:, :, ::-1]
    odds = np.log(np.maximum(above[:, :, 1:], 1e-300) / np.maximum(below[:, :, :-1], 1e-300))
    return np.concatenate([0 * odds[:, :, :1], odds], axis=2)


def _level_rows(fitted: Fitted[object], by: Hashable) -> tuple[int, dict[str, np.ndarray]]:
    """The predictor's position in the schema, and the training rows of each of its levels."""
    rows, schema = fitted.training_rows("effects(by=)"), fitted.schema
    values = {j: _distinct_values(rows.values[:, j]) for j in fitted.design.terms.kept}
    usable = {
        str(schema.names[j]): j
        for j, own in values.items()
        if len(own) <= (MAX_LEVELS if schema.levels[j] else 2)
    }
    if str(by) not in usable or len(values) < 2:
        raise ValueError(
            f"by must name one of several predictors, and one with two values or a factor with up "
            f"to {MAX_LEVELS} levels, such as {list(usable)[:30]}; got {by!r}. Cut a number into "
            "classes with pd.cut, and fit again."
        )
    names = schema.levels[j := usable[str(by)]]
    return j, {
        names[int(x)] if names else f"{x:g}": rows.values[:, j] == x
        for x in np.unique(rows.values[:, j])
        if not np.isnan(x)
    }


def with_products(fitted: Fitted[object], by: Hashable) -> tuple[Problem, Approximation]:
    """The first member with all products of ``by``, under a prior as wide as a slope's.

    Without them the model would assume that the levels do not differ, and report it as found.
    """
    predictor = _level_rows(fitted, by)[0]
    terms = fitted.design.terms
    rows = fitted.training_rows("")
    regression = fitted.members[0].regression
    by_site = "noise_spread" in regression.hierarchy.name
    weights: Weights = "rows" if regression.weighted else "sites" if by_site else "equal"
    own = int(np.searchsorted(terms.kept, predictor))
    added = [(min(own, j), max(own, j), PRODUCT) for j in range(len(terms.kept)) if j != own]
    terms = terms.with_pairs(rows.values, [*map(tuple, terms.pairs.tolist()), *added])
    design = replace(fitted.design, terms=replace(terms, errors=np.zeros((0, 0))))
    variation, groups = fitted.labels.variation, regression.groups
    problem = Problem(fitted.family, design, fitted.labels, rows, variation, groups, weights)
    products = [tuple(pair) in added for pair in terms.pairs[terms.pair].tolist()]
    columns = terms.n_main + np.flatnonzero(products)
    slopes, given = np.r_[1 : terms.n_straight, columns], terms.errors[: terms.n_straight]
    problem, fit = with_errors(problem, problem.fit(), slopes, given)
    regression, hierarchy = fit.regression, fit.regression.hierarchy
    starts = regression.width * np.arange(regression.outputs)[:, None]
    places = starts + columns
    deviation, shrunk_by = hierarchy.deviation.copy(), hierarchy.shrunk_by.copy()
    deviation[places], shrunk_by[places] = deviation[starts] / COEFFICIENT_SCALE, NONE
    return problem, fit.refined(replace(hierarchy, deviation=deviation, shrunk_by=shrunk_by))


def table_by_level(fitted: Fitted[object], by: Hashable, prob: float) -> pd.DataFrame:
    """The table of ``effects(by=)``, from a fit `with_products`."""
    predictor, masks = _level_rows(fitted, by)
    rows, terms, found = fitted.training_rows(""), fitted.design.terms, {}
    pairs = terms.kept[terms.pairs[:, :2]]  # Two large factors get no product.
    crossed = np.isin(terms.kept[terms.encoding.source], pairs[(pairs == predictor).any(axis=1)])
    for name, among in masks.items():
        own = effects(fitted, among)
        # Within one level, a term that does not vary has no effect to tell.
        x = terms.encoding.terms(rows.values[among][:, terms.kept])
        constant = ~(np.fmax.reduce(x) > np.fmin.reduce(x))[: len(own.term)]
        own = replace(own, note=np.where(constant | ~crossed, NOT_ESTIMABLE, own.note))
        found[name] = Effects(*(x[own.predictor != predictor] for x in vars(own).values()))
    for (first, a), (second, b) in combinations(list(found.items()), 2):
        drawn = {k: getattr(b, k) - getattr(a, k) for k in ("average", "new_site", "log_ratio")}
        note = np.where(a.note == NOT_ESTIMABLE, a.note, np.where(b.note == "", a.note, b.note))
        found[f"{second} - {first}"] = replace(a, **drawn, note=note)
    tables = {name: table(fitted, own, prob) for name, own in found.items()}
    return pd.concat(tables, names=[str(by)]).fillna({"note": ""})
