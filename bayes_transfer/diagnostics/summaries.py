"""Summaries of a fit: intervals of its draws, and paragraphs above a table."""

import html
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.diagnostics.pages import figure
from bayes_transfer.runtime.estimators import without_formulas


class Explanation(str):
    """Paragraphs and a table: wrapped text when printed, and HTML in a notebook."""

    paragraphs: list[str]
    _page: str

    @classmethod
    def of(
        cls,
        paragraphs: list[str],
        table: pd.DataFrame,
        number: Callable[[float], str],
        more: Mapping[str, pd.DataFrame],
    ) -> Self:
        """``number`` formats the table's floats. ``more`` tables follow, each under its heading."""
        text = [textwrap.fill(paragraph, 88, break_on_hyphens=False) for paragraph in paragraphs]
        page = [f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs]
        text.append(table.to_string(float_format=number, na_rep="", index_names=False))
        page.append(table.to_html(float_format=number, na_rep=""))
        for heading, other in more.items():
            plain = other.to_string(float_format=figure, na_rep="", index_names=False)
            text.append(f"{heading}\n{plain}")
            page.append(f"<p>{html.escape(heading)}</p>")
            page.append(other.to_html(float_format=figure, na_rep=""))
        explanation = cls("\n\n".join(text))
        explanation.paragraphs, explanation._page = paragraphs, "".join(page)
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return without_formulas(self._page)


def interval(draws: np.ndarray, prob: float, axis: int = 0, whole: bool = False) -> np.ndarray:
    """The mean and the ends of the central interval, stacked along a new first axis.

    The ends for ``whole`` numbers, such as counts, are values that were drawn.
    """
    levels = [(1 - prob) / 2, (1 + prob) / 2]
    ends = np.quantile(draws, levels, axis=axis, method="inverted_cdf" if whole else "linear")
    return np.stack([draws.mean(axis=axis), *ends])


def listed(names: Iterable[object]) -> str:
    """``a, b and c``, cut short if it is long."""
    words = [str(name) for name in names]
    if len(words) > 12:
        words = [*words[:10], f"{len(words) - 10} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
