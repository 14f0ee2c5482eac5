"""scikit-learn's metadata routing for what says where each row comes from."""

from __future__ import annotations

import inspect
from typing import Any

_PER_ROW = ("environment", "task", "group", "exposure", "trials")
_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "score")


class Routed:
    """Goes before ``BaseEstimator``. Each method requests the sites and tasks that it takes.

    With ``sklearn.set_config(enable_metadata_routing=True)``, cross-validation, searches and
    pipelines then pass them on without a call to ``set_fit_request`` or ``set_score_request``.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        for method in _METHODS:
            if inspect.isfunction(function := getattr(cls, method, None)):
                taken = inspect.signature(function).parameters
                requests = {name: True for name in _PER_ROW if name in taken}
                setattr(cls, f"__metadata_request__{method}", requests)
        super().__init_subclass__(**options)
