"""The constructor of a scikit-learn estimator, which only stores its parameters."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import dataclass_transform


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
