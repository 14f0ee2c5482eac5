"""All that comes before sampling: wild values, the predictors, the family and the terms."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_transfer.data.tables.columns import Schema, SuspectDataWarning
from bayes_transfer.regression.design import disclosure
from bayes_transfer.regression.design.encoding import informative
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations, Table
from bayes_transfer.regression.design.terms import Terms
from bayes_transfer.regression.model import families
from bayes_transfer.regression.model.specification import Labels, Variation
from bayes_transfer.regression.outliers import Screen
from bayes_transfer.regression.selection import family as family_choice
from bayes_transfer.regression.selection import screening
from bayes_transfer.regression.selection.terms import select_terms
from bayes_transfer.regression.variational.approximation import Approximation, Problem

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
    wild : how many values were set aside
    scores : each family's leave-one-out log score, if several were tried
    withheld : the sites whose checks a fit without rows leaves out
    """

    counts: np.ndarray
    measured: np.ndarray
    varied: np.ndarray
    outcome: np.ndarray
    wild: int
    scores: dict[str, np.ndarray]
    withheld: np.ndarray


@dataclass(frozen=True)
class Prepared:
    """``rows`` include the unlabelled ones, and ``wild`` names the values that were set aside."""

    table: Table
    problem: Problem
    rows: Observations
    screen: Screen
    facts: Facts
    wild: list[str]

    def on_all_rows(self, fit: Approximation) -> Approximation:
        if len(self.rows) == self.facts.counts.sum():
            return fit
        return self.problem.extended(fit, self.table, self.screen)


def prepare(
    table: Table, family: str, nonlinear: bool | str, interactions: Any, variation: Variation
) -> Prepared:
    """The arguments after the first are an estimator's parameters."""
    schema, sites, classes = table.grouped.schema, table.grouped.groups, table.grouped.classes
    given, counts = table.sample()
    _check_target(given.labelled.target, classes)
    _kinds(family, given.labelled, table)  # A wrong family is refused before any row is set aside.
    screen = Screen.of(given, schema, classes is None)
    rows = screen.cleaned(given)
    schema, varied = _with_details(schema, rows, screen), disclosure.usable(rows.values)
    by_site = [rows.values[rows.site == k] for k in range(len(sites))]
    measured = np.array([(~np.isnan(values)).sum(axis=0) for values in by_site])
    named = _named_pairs(interactions, schema, varied)
    kept = _predictors(rows.labelled, schema, varied, variation, named or ())
    pairs = named and [(int(a), int(b)) for a, b in np.searchsorted(kept, named)]
    straight = Terms.straight(disclosure.with_rare_values_rounded(rows.values), schema, kept)
    _check_size(straight.n_straight - 1, len(sites), table.role)
    labels = Labels(disclosure.with_rounded_ranges(schema, measured.sum(axis=0)), sites, table.role)
    groups = int(given.group.max()) + 1

    def posed(rows: Observations, kind: type[families.Family]) -> tuple[Problem, Approximation]:
        labelled, design = rows.labelled, Design.learn(straight, rows, len(sites))
        start = kind.of(labelled.target, labelled.exposure, len(classes or ()))
        problem = Problem(start, design, labels, labelled, "sites", groups)
        terms, fit = select_terms(problem.thinned(_SELECTION_ROWS), nonlinear, pairs)
        if terms.n_main > straight.n_main:
            design = Design.learn(terms, rows, len(sites))
        return replace(problem, design=replace(design, terms=terms)), fit

    kinds = _kinds(family, rows.labelled, table)
    problem, fit = posed(rows, _first(kinds))
    suspects = fit.batch.rows[family_choice.suspects(fit)]
    if len(suspects):
        rest = replace(screen, positions=suspects.position).cleaned(given)
        if informative(rest.labelled.target):
            others = _kinds(family, rest.labelled, table)
            known, first = rest.labelled, _first(others)
            start = first.of(known.target, known.exposure)
            without = replace(problem, rows=known, family=start)
            best = family_choice.choose_family(without, others)[0]
            wild = family_choice.confirmed(best, without, suspects)
            screen = replace(screen, positions=suspects.position[wild])
        if len(screen.positions):
            rows = screen.cleaned(given)
            kinds = _kinds(family, rows.labelled, table)
            problem = posed(rows, _first(kinds))[0]
    scores: dict[str, float] = {}
    if len(kinds) > 1:
        best, scores = family_choice.choose_family(problem, kinds)
        if (chosen := best.regression.family).link != problem.family.link:
            problem = posed(rows, type(chosen))[0]
        problem = replace(problem, family=chosen)

    wild_cells = _name_wild(screen, given, schema)
    moments = disclosure.SiteMoments.of_rows(
        problem.design.terms.encoding,
        schema.select(kept),
        problem.design.joint.moments[:-1],
        [values[:, kept] for values in by_site],
        rows.individuals(len(sites)),
    )
    design = problem.design.with_shareable(moments, by_site=variation == "tasks")
    problem = replace(problem, design=design, variation=variation)
    facts = Facts(
        counts,
        measured / np.maximum([*map(len, by_site)], 1)[:, None],
        varied,
        _outcome(problem.rows, counts[:, 0], len(classes or ())),
        len(wild_cells),
        {name: np.array(score) for name, score in scores.items()},
        np.zeros(len(sites), bool),
    )
    return Prepared(table, problem, rows, screen, facts, wild_cells)


def _first(kinds: families.Kinds) -> type[families.Family]:
    """The family under which terms are chosen. Without noise, overdispersion passes for one."""
    return next((kind for kind in kinds if kind.noisy), kinds[0])


def _kinds(name: str, rows: Observations, table: Table) -> families.Kinds:
    """The families to choose among."""
    classes = table.grouped.classes
    allowed = {k.name: k for k in (families.FOR_CLASSES if classes else families.FOR_NUMBERS)}
    if name == "auto" and classes:
        several = "ordinal" if table.grouped.ordered else "categorical"
        name = "bernoulli" if len(classes) == 2 else several
    if name == "auto":
        if table.exposed and rows.target.min() < 0:
            raise ValueError("`exposure` is for counts and amounts, but the target is negative.")
        return families.candidates(rows.target, table.exposed)
    if not isinstance(name, str) or name not in allowed:
        raise ValueError(f"family must be 'auto' or one of {list(allowed)}; got {name!r}.")
    kind = allowed[name]
    if not (inside := kind.accepts(rows.target)).all():
        row = inside.argmin()
        value = classes[int(rows.target[row])] if classes else float(rows.target[row])
        suitable = [k.name for k in allowed.values() if k.accepts(rows.target).all()]
        raise ValueError(
            f"family={name!r} takes {kind.support}, but the target is {value!r} in row "
            f"{rows.label[row]}. Correct it, or use family='auto' or one of {suitable}."
        )
    if table.exposed and kind.link != "log":
        raise ValueError(
            f"`exposure` multiplies a rate, which family={name!r} does not have. Leave it out, or "
            "use a family for counts or amounts."
        )
    return [kind]


def _predictors(
    rows: Observations, schema: Schema, varied: np.ndarray, variation: Variation, named: Any
) -> np.ndarray:
    if not varied.any():
        raise ValueError("Every predictor is constant or empty. Pass at least one that varies.")
    kept = np.flatnonzero(varied)
    if variation == "tasks" or len(kept) <= max(min(_UNSCREENED, len(rows) / 2), _FEW):
        return kept
    among = kept[informative(rows.values[:, kept])]
    return np.union1d(screening.screen(rows, schema, among), np.array(named, int))


def _with_details(schema: Schema, rows: Observations, screen: Screen) -> Schema:
    """Mark the predictors that are constant within every site, and those with two values.

    A wild value is no part of its column's range.
    """
    starts = np.unique(rows.site, return_index=True)[1]
    low, high = (extreme.reduceat(rows.values, starts) for extreme in (np.fmin, np.fmax))
    level = ~(high > low).any(axis=0) & informative(low)
    details: dict[Any, dict[str, Any]] = {
        schema.names[j]: {"site_level": True} for j in np.flatnonzero(level)
    }
    low, high = np.fmin.reduce(low), np.fmax.reduce(high)
    between = ((low < rows.values) & (rows.values < high)).any(axis=0)
    for j in np.flatnonzero((low < high) & ~between & ~level):
        balance = 2 * np.nanstd(rows.values[:, j]) / (high[j] - low[j])
        details[schema.names[j]] = {"balance": float(balance)}
    wild = np.flatnonzero(np.isfinite([screen.low, screen.high]).any(axis=0)[:-1])
    ranges = {schema.names[j]: {"range": [float(low[j]), float(high[j])]} for j in wild}
    return schema.with_details(details).with_details(ranges)


def _named_pairs(given: Any, schema: Schema, varied: np.ndarray) -> list[tuple[int, int]] | None:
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
        names = [*map(str, pair.split(":") if isinstance(pair, str) else np.atleast_1d(pair))]
        if len(set(names)) != 2 or len(names) != 2 or not usable.keys() >= set(names):
            raise ValueError(
                f"interactions holds {pair!r}, which is no pair of different predictors. Choose "
                f"two of {list(usable)[:30]}."
            )
        first, second = sorted(usable[name] for name in names)
        pairs.append((first, second))
    return list(dict.fromkeys(pairs))


def _check_target(target: np.ndarray, classes: list[Any] | None) -> None:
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


def _name_wild(screen: Screen, rows: Observations, schema: Schema) -> list[str]:
    names, cells = [*map(repr, schema.names), "the target"], np.c_[rows.values, rows.target]
    places = np.argwhere(screen.wild(rows))
    if len(places):
        found = [f"{names[j]} is {cells[i, j]:g} in row {rows.label[i]}" for i, j in places[:10]]
        warnings.warn(
            f"{len(places)} value(s) lie so far from what the rest of the table suggests that they "
            f"are treated as missing: {'; '.join(found)}. Check these rows for typing errors.",
            SuspectDataWarning,
            stacklevel=5,
        )
    return [f"{names[j]} in row {rows.label[i]}" for i, j in places]


def _outcome(rows: Observations, counts: np.ndarray, classes: int) -> np.ndarray:
    """``counts`` are the sites' labelled rows, of which ``rows`` may be a sample."""
    values = rows.target[:, None] == np.arange(classes) if classes else rows.target[:, None]
    return np.average(values, axis=0, weights=counts[rows.site] / np.bincount(rows.site)[rows.site])
