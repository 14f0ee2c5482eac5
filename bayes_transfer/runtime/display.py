"""How a fitted estimator shows itself in a notebook cell."""

from __future__ import annotations

from html import escape

import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted


class Displayed:
    """A mixin that shows a fitted estimator's overview, and an unfitted one as scikit-learn does.

    It must come before ``BaseEstimator`` among the base classes.
    """

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        """A sentence or two on the fit, and perhaps a table. Every display calls it: be quick."""
        raise NotImplementedError

    def _tables(self) -> list[pd.DataFrame]:
        """Any further tables to show."""
        return []

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        try:
            check_is_fitted(self)
        except NotFittedError:
            return super()._repr_mimebundle_(**options)  # type: ignore[misc]
        text, table = self._overview()
        plain, page = [repr(self), text], f"<pre>{escape(repr(self))}</pre><p>{escape(text)}</p>"
        for each in ([] if table is None else [table]) + self._tables():
            plain.append(each.to_string(float_format="{:.3g}".format, max_rows=20))
            page += each.to_html(float_format="{:.3g}".format, max_rows=20, border=0)
        return {"text/plain": "\n".join(plain), "text/html": without_formulas(page)}


def without_formulas(page: str) -> str:
    """HTML in which Jupyter will not read a name between dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'
