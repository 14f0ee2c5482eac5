"""A fit without its rows, as a report and a file that may be shared hold it."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.regression.design.disclosure import too_few
from bayes_transfer.regression.design.terms import FAR
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.results.effects import Drawn, Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted


def without_rows[Findings](fitted: Fitted[Findings]) -> Fitted[Findings]:
    """The subject's findings and the stored results are left to `blanked` and `unlinked`."""
    if (count := fitted.facts.counts[:, 0].sum()) < FEWEST_ROWS:
        raise ValueError(
            f"A fit to {count} rows gives them away, whatever is left out of its file or report. "
            f"Fit to at least {FEWEST_ROWS}. For your own use, there is save(path, data=True)."
        )
    facts, rows = fitted.facts, fitted.rows
    sizes = facts.counts[:, 0] if rows is None else rows.individuals(fitted.new_site)
    withheld = facts.withheld | too_few(sizes)
    lengths = {facts.counts[:, 0].sum(), len(rows or ()), fitted.members[0].regression.groups}
    measured = np.where(too_few(facts.counts.sum(axis=1))[:, None], np.nan, facts.measured)
    rare = fitted.design.terms.rare_levels
    return replace(
        fitted.for_new_rows,
        facts=replace(facts, measured=measured, withheld=withheld),
        members=[_member(member, lengths, rare) for member in fitted.members],
        rows=None,
        suspects=[],
    )


def blanked[T](record: T, sites: np.ndarray, names: tuple[str, ...] | None = None) -> T:
    """A record of arrays by site, with NaN at these ``sites``, in all or the named fields."""
    given: Any = record
    arrays = {x: getattr(given, x) for x in names or [field.name for field in fields(given)]}
    hidden = {k: np.where(sites, np.nan, x.T).T for k, x in arrays.items() if x is not None}
    return replace(given, **hidden)


def unlinked(drawn: Drawn | None) -> Drawn | None:
    """Sort each quantity's draws, which changes none of its summaries.

    In their own order they would say what each posterior draw makes of the rows that they average
    over, and a few such rows can be solved for.
    """

    def ordered[T: (Effects, Profiles)](record: T) -> T:
        return replace(record, **{k: np.sort(x) for k, x in vars(record).items() if x.ndim > 1})

    return drawn and (ordered(drawn[0]), ordered(drawn[1]))


def _member(member: Member, lengths: set[int], rare: np.ndarray) -> Member:
    """A variable of the user's that has no named dimensions is judged by its ``lengths``.

    The ``rare`` columns are the levels of single rows' far values, which no prediction uses.
    """
    groups, regression = {}, member.regression
    hidden = np.isin(regression.columns, rare)
    for name in member.idata.children.keys() & {"posterior", "sample_stats"}:
        group = member.idata[name].to_dataset()
        unnamed = [dim for dim, n in group.sizes.items() if "_dim_" in str(dim) and n in lengths]
        # Regressed on the draws, the log density gives each site's exact moments.
        if name == "sample_stats":
            group = group.drop_vars(["lp", "logp"], errors="ignore")
        if hidden.any() and "far_level" in group:
            shown = xr.DataArray(~hidden[regression.kinds == FAR], dims="far_value")
            group["far_level"] = group["far_level"].where(shown, 0)
        groups[name] = group.drop_dims(["group", "row", *unnamed], errors="ignore")
    # Coefficients with and without a site give a small site's rows back.
    held_out = np.zeros_like(member.held_out)
    regression, idata = replace(regression, earlier_rows=None), xr.DataTree.from_dict(groups)
    return replace(member, regression=regression, held_out=held_out, idata=idata)
