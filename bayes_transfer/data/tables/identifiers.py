"""Columns of text that name individuals. As factors, they would put each one into a saved fit."""

from __future__ import annotations

import re

import numpy as np

from bayes_transfer.data.columns import FEWEST_ROWS

INDIVIDUALS = "an identifier of individuals"
_PERSON = re.compile(
    r"(pat|patient|subject|participant|person|respondent)(id|no|nr|number|code|name)?"
    r"|(record|study|case)?id|mrn|(first|last|full|sur)?name"
)


def identifier(
    name: str, levels: list[str], codes: np.ndarray, site: np.ndarray, declared: bool
) -> str | None:
    """What a factor is, if its levels are individuals. ``codes`` are each row's level, or NaN.

    That takes two signs among the column's name, serial numbers, few rows for each level, and one
    site for each. If the user has ``declared`` the categories, the name must be one of the two.
    """
    known = ~np.isnan(codes)
    sizes = np.bincount(codes[known].astype(int), minlength=1)
    named = bool(_PERSON.fullmatch(re.sub(r"[\W_]", "", name.lower())))
    if len(levels) < FEWEST_ROWS * (1 if named or sizes.max() == 1 else 2):
        return None
    pairs = len(np.unique(codes[known] + 1j * site[known]))
    serial = all(re.search(r"\d" if named else r"[^\W\d].*\d{3}", level) for level in levels)
    rare = bool(sizes[sizes < FEWEST_ROWS].sum() > sizes.sum() / 2)
    nested = len(np.unique(site)) < pairs <= 1.1 * len(levels)
    if sum([named, serial, rare, nested]) < 2 or (declared and not named):
        return None
    return INDIVIDUALS if pairs < sizes.sum() - 1 else "an identifier"
