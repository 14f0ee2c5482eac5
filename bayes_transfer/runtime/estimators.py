"""What our estimators add to scikit-learn's: constructors, metadata routing and a display."""

import inspect
from dataclasses import dataclass
from html import escape
from typing import dataclass_transform

import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "score")


@dataclass_transform(eq_default=False)
def with_constructor[T](estimator: type[T]) -> type[T]:
    """Write ``__init__`` from the class's annotated attributes and its bases', as for a dataclass.

    The estimator must not become a dataclass itself. Dask hashes and copies a dataclass by its
    fields alone, so it would confuse two fits that have the same parameters.
    """
    declared = inspect.get_annotations(estimator)
    namespace = {name: value for name, value in vars(estimator).items() if name in declared}
    namespace |= {"__annotations__": declared, "__module__": estimator.__module__}
    inherited = getattr(estimator, "_parameters", object)
    parameters: type = dataclass(type(estimator.__name__, (inherited,), namespace))
    estimator._parameters = parameters  # type: ignore[attr-defined]
    estimator.__init__ = vars(parameters)["__init__"]  # type: ignore[method-assign]
    return estimator


class Routed:
    """A mixin that requests each method's optional arguments, apart from ``y`` and the weights.

    With ``sklearn.set_config(enable_metadata_routing=True)``, cross-validation, searches and
    pipelines then pass them on without a call to ``set_fit_request`` or ``set_score_request``.
    It must come before ``BaseEstimator`` among the base classes.
    """

    def __init_subclass__(cls, **options: object) -> None:
        for method in _METHODS:
            if inspect.isfunction(function := getattr(cls, method, None)):
                taken = inspect.signature(function).parameters.values()
                optional = {p.name for p in taken if p.default is not p.empty}
                requests = dict.fromkeys(sorted(optional - {"y", "sample_weight"}), True)
                setattr(cls, f"__metadata_request__{method}", requests)
        super().__init_subclass__(**options)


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
