"""scikit-learn's metadata routing for arguments such as ``environment``, ``task`` and ``group``."""

from __future__ import annotations

import inspect

_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "score")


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
