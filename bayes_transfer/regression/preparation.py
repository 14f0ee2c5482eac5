"""All that comes before sampling: the predictors, their far values, the family and the terms."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.data.columns import Schema, SuspectDataWarning
from bayes_transfer.data.tables.partitions import Rows
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.regression.design import disclosure, far
from bayes_transfer.regression.design.encoding import informative
from bayes_transfer.regression.design.matrix import Batch, Design
from bayes_transfer.regression.design.observations import Observations, Table
from bayes_transfer.regression.design.terms import MEAN, SiteMeans, Terms, estimability
from bayes_transfer.regression.model.specification import Labels, Regression, with_unseen_means
from bayes_transfer.regression.selection import family as families
from bayes_transfer.regression.selection import link, screening
from bayes_transfer.regression.selection.terms import select_terms, with_bends
from bayes_transfer.regression.variational.approximation import Approximation, Problem, Total
from bayes_transfer.runtime.notices import warn

# The parameter ``interactions``: "auto", False, or pairs of predictors.
type Interactions = str | bool | Sequence[str | tuple[Hashable, Hashable]] | None

MAX_TERMS, MAX_COEFFICIENTS, MAX_CLASSES = 500, 50_000, 20
# Beyond this many predictors, or half as many as rows, those of an invariant fit are screened.
_UNSCREENED, _FEW = 100, 10
_SELECTION_ROWS = 20_000


@dataclass(frozen=True)
class Facts:
    """What a summary says of the table.

    Attributes
    ----------
    counts : each site's labelled and unlabelled rows
    measured : site x predictor, the share of rows that have a value
    varied : which predictors are neither constant nor empty
    outcome : the mean target, or the share of each class
    far, strange : how many rows have a predictor's far value, and how many an outcome that is far
        from its prediction
    withheld : the sites whose checks a fit without rows leaves out
    """

    counts: np.ndarray
    measured: np.ndarray
    varied: np.ndarray
    outcome: np.ndarray
    far: int
    strange: int
    withheld: np.ndarray


@dataclass(frozen=True)
class Prepared:
    """The chosen model of a table, ready to be sampled.

    Attributes
    ----------
    full : the fit on all predictors
    sampled : whether the problem holds only a sample of the table's rows
    named : the rows with far values and strange outcomes, in words
    """

    table: Table
    problem: Problem
    full: Approximation
    facts: Facts
    sampled: bool
    named: list[str]

    def total(self, regression: Regression) -> Total | None:
        """The way to all rows, if the problem holds only a sample of them."""
        if not self.sampled:
            return None
        design = self.problem.design
        low, high = (f.reduce(self.problem.rows.values) for f in (np.fmin, np.fmax))

        def batch(chunk: Rows) -> Batch:
            """A value far beyond the sample's range was never screened, so it counts as missing."""
            rows = Observations.from_rows(chunk)
            rows = design.terms.far.applied(rows[regression.family.in_support(rows.target)])
            unlike = (rows.values < low - (high - low)) | (rows.values > high + (high - low))
            rows = replace(rows, values=np.where(unlike, np.nan, rows.values))
            return design.batch(rows, regression.columns)

        return lambda statistic: self.table.total(lambda chunk: statistic(batch(chunk)))


def completed(problem: Problem, fit: Approximation, total: Total | None = None) -> Approximation:
    """A member's fit as it is sampled: with a new site's means, on all rows, and `shaped`."""
    if MEAN in fit.regression.kinds and problem.variation == "sites":
        terms, root = problem.design.terms, fit.conditional.root[0]
        hierarchy = with_unseen_means(fit.regression, terms, fit.batch, fit.common, root.T @ root)
        fit = fit.refined(hierarchy)
    if total:
        fit = replace(fit, total=total).refined(fit.regression.hierarchy, tolerance=0.1)
    return fit.shaped()


def prepare(
    table: Table, family: str, nonlinear: bool | str, interactions: Interactions, screen: bool
) -> Prepared:
    """The arguments after the first are an estimator's parameters."""
    schema, sites, classes = table.schema, table.sites, table.classes
    given, counts = table.observations(), table.strata.sum(axis=0)
    _check_target(given.labelled.target, classes)
    kind = families.first_family(family, given.labelled, table)

    suspects = far.clusters(given, schema) if screen else []
    ordinary = replace(given, values=far.without(given.values, suspects))
    varied = disclosure.usable(ordinary.values)
    named = _named_pairs(interactions, schema, varied)
    if not len(kept := np.flatnonzero(varied)):
        raise ValueError("Every predictor is constant or empty. Pass at least one that varies.")
    if table.role != "task":
        kept = _screened(ordinary.labelled, schema, kept, named or ())
    _check_size(sum(len(schema.levels[j] or "01") - 1 for j in kept), len(sites), table.role)
    far_values = far.FarValues()
    if screen:
        far_values = far.weigh(given, schema, kept, suspects, len(classes or ()))
    rows = far_values.applied(given)

    schema = _with_details(schema, rows, far_values)
    by_site = [rows.values[rows.site == k] for k in range(len(sites))]
    measured = np.array([(~np.isnan(values)).sum(axis=0) for values in by_site])
    pairs = named and [(int(a), int(b)) for a, b in np.searchsorted(kept, named)]
    straight = Terms.straight(disclosure.with_rare_values_rounded(rows.values), schema, kept)
    design = Design.learn(replace(straight, far=far_values), rows, len(sites))
    shareable = disclosure.with_rounded_ranges(schema, measured.sum(axis=0))
    labels = Labels(shareable, sites, table.role, classes)
    labelled, groups = rows.labelled, int(given.group.max()) + 1
    start = kind.of(labelled.target, labelled.exposure, len(classes or ()))
    problem = Problem(start, design, labels, labelled, "sites", groups, weights="sites")

    def select(problem: Problem) -> families.Posed:
        terms, fit = select_terms(problem.thinned(_SELECTION_ROWS), nonlinear, pairs)
        curved = terms.n_main > straight.n_main
        own = Design.learn(terms, rows, len(sites)) if curved else replace(design, terms=terms)
        return replace(problem, design=own), fit

    if family == "auto":
        chosen, moves = link.choose(problem, select)
        problem, rough = families.plainest(*chosen)
    else:
        (problem, rough), moves = select(problem), np.zeros(straight.n_straight)
    design = _with_site_means(problem.design, labelled, bool(classes))
    # Any other link is curved itself, and an uncertain bend under it would inflate the mean.
    if nonlinear == "auto" and problem.family.link == "identity":
        design = replace(design, terms=with_bends(design.terms, rough))
    if screen and problem.family.link == "log":
        design = replace(design, terms=replace(design.terms, far=far_values.bounded(rows.values)))
    sizes, encoding = rows.individuals(len(sites)), design.terms.encoding
    unusual = np.array([disclosure.unusual_rows(values[:, kept]) for values in by_site])
    moments = disclosure.SiteMoments.of(
        encoding, schema.select(kept), design.joint.moments[:-1], sizes, measured[:, kept], unusual
    )
    design = design.with_shareable(moments, by_site=table.role == "task")
    problem, full = families.weigh_rows(replace(problem, design=design, variation=labels.variation))
    share, slopes = len(labelled) / counts[:, 0].sum(), np.arange(1, straight.n_straight)
    link_error = link.error_term(moves, design.terms, full)
    problem, full = families.with_errors(problem, full, slopes, link_error, share)

    far_rows, strange = _name_far(far_values, given, schema), name_strange(full) if screen else []
    facts = Facts(
        counts,
        measured / np.maximum([*map(len, by_site)], 1)[:, None],
        varied,
        mean_outcome(labelled, counts[:, 0], len(classes or ())),
        int(far_values.found(given.values).any(axis=1).sum()),
        len(strange),
        np.zeros(len(sites), bool),
    )
    return Prepared(table, problem, full, facts, len(rows) < counts.sum(), far_rows + strange)


def _with_site_means(design: Design, rows: Observations, classes: bool) -> Design:
    """Add the sites' means of those terms that have a slope within sites."""
    terms = design.terms
    owner, notes = terms.encoding.owner, estimability(terms, rows, classes)
    curves = ~np.isin(owner, terms.encoding.source[notes != ""])[len(notes) :]
    among = np.r_[False, notes == "", curves]
    means = SiteMeans.learn(design.batch(rows, np.arange(terms.n_main)).x, rows.site, among)
    return replace(design, terms=replace(terms, means=means))


def _screened(
    rows: Observations, schema: Schema, kept: np.ndarray, named: Sequence[tuple[int, int]]
) -> np.ndarray:
    if len(kept) <= max(min(_UNSCREENED, len(rows) / 2), _FEW):
        return kept
    among = kept[informative(rows.values[:, kept])]
    return np.union1d(screening.screen(rows, schema, among), np.array(named, int))


def _with_details(schema: Schema, rows: Observations, far_values: far.FarValues) -> Schema:
    """Mark the predictors that are constant within every site, have two values, or have bounds.

    A far value is no part of its column's range.
    """
    starts = np.unique(rows.site, return_index=True)[1]
    low, high = (extreme.reduceat(rows.values, starts) for extreme in (np.fmin, np.fmax))
    level = ~(high > low).any(axis=0) & informative(low)
    details: dict[Hashable, dict[str, object]] = {
        schema.names[j]: {"site_level": True} for j in np.flatnonzero(level)
    }
    low, high = np.fmin.reduce(low), np.fmax.reduce(high)
    between = ((low < rows.values) & (rows.values < high)).any(axis=0)
    for j in np.flatnonzero((low < high) & ~between & ~level):
        balance = 2 * np.nanstd(rows.values[:, j]) / (high[j] - low[j])
        details[schema.names[j]] = {"balance": float(balance)}
    bounds = {
        schema.names[j]: {"bounds": [0.0, 1.0][: 1 + (high[j] <= 1)]}
        for j in np.flatnonzero(low >= 0)
        if not schema.levels[j]
    }
    ranges, ends = {}, np.c_[far_values.low, far_values.high]
    for j in np.unique(far_values.predictor):
        known = ends[(far_values.predictor == j) & ~far_values.rare].tolist()
        ranges[schema.names[j]] = {"range": [float(low[j]), float(high[j])], "far": known}
    return schema.with_details(details).with_details(bounds).with_details(ranges)


def _named_pairs(
    given: Interactions, schema: Schema, varied: np.ndarray
) -> list[tuple[int, int]] | None:
    """The positions of the predictors in the interactions that the user named."""
    if isinstance(given, str) and given == "auto":
        return None
    if given is None or given is False:
        return []
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(
            "interactions must be 'auto', False, or a list of pairs such as [('age', 'sex')]; got "
            f"{given!r}."
        )
    usable = {str(name): j for j, name in enumerate(schema.names) if varied[j]}
    pairs = []
    for pair in given:
        parts = pair.split(":") if isinstance(pair, str) else np.array(pair, object, ndmin=1)
        names = [*map(str, parts)]
        if len(set(names)) != 2 or len(names) != 2 or not usable.keys() >= set(names):
            raise ValueError(
                f"interactions holds {pair!r}, which is no pair of different predictors. Choose "
                f"two of {list(usable)[:30]}."
            )
        first, second = sorted(usable[name] for name in names)
        pairs.append((first, second))
    return list(dict.fromkeys(pairs))


def _check_target(target: np.ndarray, classes: Sequence[Hashable] | None) -> None:
    if len(target) < 3:
        raise ValueError(
            f"Only {len(target)} row(s) have a target, and at least 3 are needed. Check that y is "
            "the right column, and that its values were read as numbers."
        )
    if not informative(target):
        raise ValueError(
            f"The target has the same value in every row ({'one class' if classes else target[0]})"
            ", so there is nothing to learn. Check that y is the right column."
        )
    if classes and len(classes) > MAX_CLASSES:
        raise ValueError(
            f"The target has more than {MAX_CLASSES} classes, the limit, such as {classes[:4]}. "
            "Merge the rare ones, or use a regressor if the target is continuous."
        )


def _check_size(terms: int, sites: int, role: str) -> None:
    if terms > MAX_TERMS or terms * sites > MAX_COEFFICIENTS:
        raise ValueError(
            f"The predictors make {terms:,} terms (one for each number and level) in each of "
            f"{sites} {role}s. The limits are {MAX_TERMS} terms, and {MAX_COEFFICIENTS:,} in all "
            f"{role}s. Leave out some predictors, or merge rare levels."
        )


def _name_far(values: far.FarValues, rows: Observations, schema: Schema) -> list[str]:
    named = []
    clusters = values.found(rows.values).T
    for j, rare, found in zip(values.predictor, values.rare, clusters, strict=True):
        where = f"row {listed(rows.label[found])}" if rare else f"{found.sum():,} rows"
        numbers = listed(f"{x:.10g}" for x in np.unique(rows.values[found, j]))
        named.append(f"{schema.names[j]!r} is {numbers} in {where}")
    if named:
        warn(
            "Some values lie far from the others, and their outcomes do not show them to be on the "
            f"same line: {'; '.join(named[:10])}. They do not tilt the effect. Check whether they "
            "are typing errors, or codes to name in `missing_values`.",
            SuspectDataWarning,
        )
    return named


def name_strange(fit: Approximation) -> list[str]:
    """The few rows, if any, whose residuals are over three times as large as all others."""
    family, rows, expansion = fit.regression.family, fit.batch.rows, fit.expansion
    if family.classes or family.name == "bernoulli" or len(rows) < 30:
        return []
    sizes = np.sqrt(fit.errors())
    if family.link != "identity":  # The noise grows with the mean.
        sizes /= np.sqrt(family.mean(expansion.local) + rows.target.mean())
    order = np.argsort(-sizes)[:4]
    places = order[sizes[order] > 3 * sizes[order[-1]]]
    if named := [f"the target is {rows.target[i]:.10g} in row {rows.label[i]}" for i in places]:
        warn(
            f"Some outcomes lie far from what the rest of the table suggests: {'; '.join(named)}. "
            "They are kept, and widen the intervals. Check them for typing errors.",
            SuspectDataWarning,
        )
    return named


def mean_outcome(rows: Observations, counts: np.ndarray, classes: int) -> np.ndarray:
    """``counts`` are the sites' labelled rows, of which ``rows`` may be a sample."""
    values = rows.target[:, None] == np.arange(classes) if classes else rows.target[:, None]
    return np.average(values, axis=0, weights=counts[rows.site] / np.bincount(rows.site)[rows.site])
