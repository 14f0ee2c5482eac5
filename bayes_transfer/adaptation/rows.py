"""The local rows, and the earlier fit's design as they need it.

The earlier terms stay, so that the earlier coefficients keep their meaning. What only this site
has, such as a level or a code, gets a term of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import FEWEST_ROWS, Schema, SuspectDataWarning
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.data.tables.screening import INDIVIDUALS
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.regression.design import disclosure, gaps
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import MAX_GROUPS, Observations, check_trials
from bayes_transfer.regression.design.terms import SiteMeans, Terms
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.queries import row_sizes
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike

# In the earlier rows' standard deviations: how far out a typical value of another unit lies, and
# how far from the site's other values a code or a typing error does.
_SHIFTED, _FAR = 3.0, 4.0
# The least factor between two units, and the one beyond which values are too small for the same.
_UNIT, _SMALL = 2.0, 8.0
_FEW_DRAWS = 200


@dataclass(frozen=True)
class Local:
    """The site's rows, with or without a target, and how they are read.

    Attributes
    ----------
    converted : a mask of the predictors that seem to be in another unit
    suspects : the far values in words
    far : how many rows have one
    """

    rows: Observations
    schema: Schema
    design: Design
    converted: np.ndarray
    suspects: list[str]
    far: int


def read(
    earlier: Fitted[object], new: NewRows, y: ColumnLike, per_row: dict, screen: bool
) -> Local:
    """``per_row`` are those columns of `PerRow` that the user gave."""
    terms, schema = earlier.design.terms, _with_added_levels(earlier, new.frame)
    values = np.full((len(new.frame), len(schema.names)), np.nan)
    values[:, terms.kept] = schema.select(terms.kept).values(new.frame)
    rows = Observations.of(values, 0, target=new.target(y, earlier.classes), label=new.labels)
    sizes = {name: column for name, column in per_row.items() if name != "group"}
    rows = replace(rows, exposure=row_sizes(earlier, new, sizes, needed=True))
    _check_target(earlier, rows.labelled)
    rows = _with_groups(earlier, new, rows, per_row.get("group"))

    far = terms.far
    if not far.reach.size:
        far = replace(far, reach=np.outer([-np.inf, np.inf], np.ones(len(schema.names))))
    terms = replace(terms, far=far, means=SiteMeans(), errors=np.zeros((0, 0)))
    found, converted = far.found(values), np.zeros(len(schema.names), bool)
    ordinary = ~np.isnan(values) & ~(found @ (far.predictor[:, None] == np.arange(len(converted))))
    numbers = [j for j in terms.kept if not schema.levels[j] and ordinary[:, j].any()]
    strays = ordinary & (values >= [len(levels or ()) or np.inf for levels in schema.levels])
    for j in numbers:
        terms, converted[j] = _in_local_unit(terms, schema, j, values[ordinary[:, j], j])
        if screen and not converted[j]:
            strays[ordinary[:, j], j] = _far(terms, schema, j, values[ordinary[:, j], j])
    if strays[:, numbers].any() and not earlier.classes:
        strays[:, numbers] &= ~_on_the_line(earlier, rows, strays, converted)[:, numbers]
    for j in numbers:
        schema = _with_range(schema, j, values[ordinary[:, j] & ~strays[:, j], j], converted[j])

    suspects, count = [], int((strays.any(axis=1) | terms.far.found(values).any(axis=1)).sum())
    for j, value, own in _clusters(values, strays):
        if own.sum() < FEWEST_ROWS:
            suspects.append(f"{schema.names[j]!r} is {value:.10g} in row {listed(rows.label[own])}")
            values[own, j] = np.nan
        else:
            terms = replace(terms, far=terms.far.with_level(j, value))
            known = [*schema.details[j].get("far", []), [value, value]]
            schema = schema.with_details({schema.names[j]: {"far": known}})
    _warn_of(schema, converted, suspects)
    rows = terms.far.applied(rows[np.argsort(rows.target, kind="stable")])
    design = Design(terms, _joint(earlier, terms, schema, rows))
    return Local(rows, schema, design, converted, suspects, count)


def _clusters(values: np.ndarray, strays: np.ndarray) -> Iterator[tuple[int, float, np.ndarray]]:
    """Each predictor and value among the ``strays``, with the rows that have it."""
    for j in np.flatnonzero(strays.any(axis=0)).tolist():
        for value in np.unique(values[strays[:, j], j]).tolist():
            yield j, value, values[:, j] == value


def _on_the_line(
    earlier: Fitted[object], rows: Observations, strays: np.ndarray, converted: np.ndarray
) -> np.ndarray:
    """Which ``strays`` have far outcomes too, and just where the earlier fit expects them."""
    mixture, far = earlier.mixture(_FEW_DRAWS), earlier.design.terms.far
    rows = rows.at(0 if earlier.adapted else earlier.new_site)

    def residuals(values: np.ndarray) -> np.ndarray:
        return rows.target - mixture.mean(far.applied(replace(rows, values=values)))

    agree, without = np.zeros_like(strays), np.where(strays | converted, np.nan, rows.values)
    plain = residuals(without)
    if (usual := ~strays.any(axis=1) & ~np.isnan(plain)).sum() < FEWEST_ROWS:
        return agree
    level, noise = plain[usual].mean(), plain[usual].std()
    believed = residuals(np.where(converted, np.nan, rows.values))
    for j, _, own in _clusters(rows.values, strays):
        if (known := own & ~np.isnan(plain)).any():
            missed, left = (abs(x[known].mean() - level) for x in (plain, believed))
            agree[own, j] = missed > 2 * max(left, noise)
    return agree


def is_in_another_unit(values: np.ndarray, centre: float, scale: float) -> bool:
    """Whether ``values`` are far too large or too small for rows with this mean and deviation."""
    values, size = np.unique(values), np.hypot(centre, scale)  # A code counts once.
    ratio = np.median(np.abs(values)) / size
    if np.median(np.abs(values - centre)) > _SHIFTED * scale and not 1 / _UNIT < ratio < _UNIT:
        return True
    return bool(len(values) >= FEWEST_ROWS and np.abs(values).max() < size / _SMALL)


def _in_local_unit(terms: Terms, schema: Schema, j: int, values: np.ndarray) -> tuple[Terms, bool]:
    """Standardise a number by the site's own mean and deviation, if it seems to need that."""
    encoding, distinct, facts = terms.encoding, np.unique(values), schema.details[j]
    own = terms.kept[encoding.source] == j
    centre, scale = encoding.centre[own][0], encoding.scale[own][0]
    low, high = facts.get("range") or (-np.inf, np.inf)
    outside = np.maximum(low - distinct, distinct - high) > (high - low) / 2
    recoded = "balance" in facts and len(distinct) == 2 and outside.sum() == 1
    recoded = recoded and np.isclose(np.ptp(distinct), high - low)
    unlike = "balance" not in facts and is_in_another_unit(values, centre, scale)
    if len(distinct) < FEWEST_ROWS:  # One heavy rainfall beside dry days is no other unit.
        unlike = unlike and not ((low <= distinct) & (distinct <= high)).any()
    if not (unlike or recoded) or (len(distinct) == 1 and len(values) >= FEWEST_ROWS):
        return terms, False
    if len(distinct) < FEWEST_ROWS:
        raise ValueError(
            f"{schema.names[j]!r} has the values {listed(f'{x:g}' for x in distinct)} here, but "
            f"lay between about {low:g} and {high:g} in the earlier fit. Convert it to that fit's "
            "unit or coding, or make it NaN."
        )
    typical = values.clip(*np.quantile(values, [0.02, 0.98], method="nearest"))
    scale = disclosure.rounded_distance((typical if np.ptp(typical) else values).std())
    centre = np.where(own, disclosure.rounded(typical.mean(), scale / 8), encoding.centre)
    encoding = replace(encoding, centre=centre, scale=np.where(own, scale, encoding.scale))
    far, stale = terms.far, terms.far.predictor == j
    low, high = np.where(stale, np.nan, [far.low, far.high])
    reach = np.where(np.arange(far.reach.shape[1]) == j, [[-np.inf], [np.inf]], far.reach)
    far = replace(far, low=low, high=high, rare=far.rare | stale, reach=reach)
    return replace(terms, encoding=encoding, far=far), True


def _far(terms: Terms, schema: Schema, j: int, values: np.ndarray) -> np.ndarray:
    """Which values lie beyond the earlier ones, and far from the site's others if it has any."""
    own = terms.kept[terms.encoding.source] == j
    ends = schema.details[j].get("range") or [-np.inf, np.inf]
    margin = (ends[1] - ends[0]) / 10  # The ends were rounded by up to so much.
    beyond = (values < ends[0] - margin) | (values > ends[1] + margin)
    middle = np.median(np.unique(values)) if np.ptp(values) else terms.encoding.centre[own][0]
    return beyond & (np.abs(values - middle) > _FAR * terms.encoding.scale[own][0])


def _with_range(schema: Schema, j: int, values: np.ndarray, converted: bool) -> Schema:
    """Widen a predictor's range to hold ``values``, or replace it if they are ``converted``."""
    ends = None if converted else schema.details[j].get("range")
    both = np.r_[values, ends or []]
    if len(values) < FEWEST_ROWS or (found := [float(both.min()), float(both.max())]) == ends:
        return schema
    schema = schema.with_details({schema.names[j]: {"range": found, "rounded": False}})
    return disclosure.with_rounded_ranges(schema, np.full(len(schema.names), len(values)))


def _with_added_levels(earlier: Fitted[object], frame: pd.DataFrame) -> Schema:
    """Add the levels that the earlier fit lacks. One that is too rare to share stays missing."""
    schema, details = earlier.schema, {}
    for j in earlier.design.terms.kept:
        name, facts = schema.names[j], schema.details[j]
        if not (levels := schema.levels[j]):
            continue
        column = columns.without(frame[name], facts.get("missing", ()))
        added = facts.get("added", [])
        places, unseen = columns.positions(column, levels + added)
        if unseen and np.isnan(places).all() and len(unseen) > 1:
            raise ValueError(
                f"{name!r} holds {unseen[:10]} here, and none of the earlier fit's levels "
                f"{levels[:20]}. Recode it to those, or make it NaN."
            )
        unseen = columns.distinct(unseen, f"The column {name!r}")
        places = columns.positions(column, unseen)[0]
        counts = np.bincount(places[~np.isnan(places)].astype(int), minlength=len(unseen))
        if common := [level for level, n in zip(unseen, counts, strict=True) if n >= FEWEST_ROWS]:
            details[name] = {"added": added + common}
            warn(
                f"{name!r} holds {common[:10]}, which the earlier fit lacks, so each gets a level "
                f"that is learnt from this site alone. If it is one of {levels[:20]}, recode it."
            )
    return schema.with_details(details)


def _with_groups(
    earlier: Fitted[object], new: NewRows, rows: Observations, group: ColumnLike
) -> Observations:
    """Number the individuals that have a target. If none is named, each row is one."""
    if group is None and not earlier.members[0].regression.groups:
        return rows
    left_out, codes = earlier.schema.left_out.items(), np.full(len(rows), -1)
    named = [new.frame[name] for name, fault in left_out if fault == INDIVIDUALS]
    if group is None and named and named[0].notna().any():
        group = named[0]
    if group is None:
        warn(
            "The earlier fit had `group` and these rows have none, so each is taken to be another "
            "individual. If some were measured repeatedly, pass `group`."
        )
    else:
        codes = columns.encode(new.column(group, "group"), "The group")[0]
    own, known = np.where(codes < 0, -1 - np.arange(len(rows)), codes), ~np.isnan(rows.target)
    rows.group[known] = np.unique(own[known], return_inverse=True)[1]
    if rows.group.max() >= MAX_GROUPS:
        raise ValueError(f"The limit is {MAX_GROUPS:,} individuals. Adapt to them in batches.")
    return rows


def _check_target(earlier: Fitted[object], rows: Observations) -> None:
    if not len(rows):
        raise ValueError("No row has a target, so there is nothing to adapt to. Check y.")
    family = earlier.family
    if not family.classes and not (inside := family.in_support(rows.target)).all():
        raise ValueError(
            f"The target is {rows.target[inside.argmin()]:g} in row {rows.label[inside.argmin()]}, "
            f"but the earlier fit's family, {family.name}, takes {family.support}. Correct it, or "
            "ask for a fit with family='normal'."
        )
    if family.trials:
        check_trials(rows.exposure, rows.label, rows.target)


def _joint(earlier: Fitted[object], terms: Terms, schema: Schema, rows: Observations) -> gaps.Joint:
    """The site's Gaussian for its terms, in the form that may be shared, and a new site's."""
    before, total = earlier.design.joint.moments, earlier.facts.counts.sum()
    seen = total * (earlier.adapted and total >= FEWEST_ROWS)
    values = disclosure.with_rare_values_rounded(rows.values[:, terms.kept])
    z = np.c_[np.ones(len(rows)), terms.encoding.terms(values)]
    own = gaps.updated(start := before[0 if earlier.adapted else -1], seen, z)
    # The Gaussian that this one started from takes the part of the other sites.
    many = np.full(len(terms.kept), max(total, 1000))
    counts = np.array([(~np.isnan(values)).sum(axis=0), many])
    sizes, unusual = [rows.individuals(1)[0], many[0]], [disclosure.unusual_rows(values), many]
    both = disclosure.SiteMoments.of(
        terms.encoding,
        schema.select(terms.kept),
        np.array([own, start]),
        np.array(sizes),
        counts,
        np.array(unusual),
    )
    moments = np.array([both.shareable(by_site=True)[0], before[-1]])
    return gaps.Joint(moments, np.zeros(moments.shape[:2]))


def _warn_of(schema: Schema, converted: np.ndarray, suspects: list[str]) -> None:
    if names := listed(np.array(schema.names, object)[converted]):
        warn(
            f"The values of {names} are of another size than in the earlier fit, so their slopes "
            "and the site's level are learnt from this site alone. If the unit differs, convert "
            "them and adapt again, which borrows more.",
            SuspectDataWarning,
        )
    if suspects:
        warn(
            "Some values lie far from this site's others and from the earlier fit's, and count as "
            f"missing: {'; '.join(suspects[:10])}. Check whether they are typing errors or codes.",
            SuspectDataWarning,
        )
