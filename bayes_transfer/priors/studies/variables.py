"""The layout of named, labelled variables in one unconstrained vector of elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.priors.studies.supports import Support, Values


@dataclass(frozen=True)
class Variable:
    """``coords`` holds the labels of each of its dimensions, in their order."""

    name: str
    coords: dict[str, list]
    support: Support

    @property
    def free_shape(self) -> tuple[int, ...]:
        """Its shape on the unconstrained scale."""
        shape = tuple(map(len, self.coords.values()))
        return (*shape[:-1], shape[-1] - 1) if self.support.drops_one else shape

    def labels(self, free: bool) -> list[str]:
        """Its elements' names, such as ``slope[age]``: all, or those that have a ``free`` value."""
        axes = list(self.coords.values())
        if free and self.support.drops_one:
            axes[-1] = axes[-1][:-1]
        places = (", ".join(map(str, place)) for place in product(*axes))
        return [f"{self.name}[{place}]" for place in places] if axes else [self.name]


def element_names(variables: Iterable[Variable], free: bool = True) -> list[str]:
    """The `Variable.labels` of all."""
    return [label for variable in variables for label in variable.labels(free)]


def split(variables: Sequence[Variable], elements: Values) -> list[Values]:
    """Each variable's unconstrained values, from the last axis of ``elements``."""
    ends = np.cumsum([0, *(math.prod(variable.free_shape) for variable in variables)]).tolist()
    leading = (-1,) * (elements.ndim - 1)
    return [
        elements[..., start:end].reshape((*leading, *variable.free_shape))
        for variable, start, end in zip(variables, ends, ends[1:], strict=False)
    ]


def natural(variables: Sequence[Variable], elements: np.ndarray) -> np.ndarray:
    """Draws (draw, element) on the variables' own scales, with all of their elements."""
    parts = zip(variables, split(variables, elements), strict=True)
    return np.hstack([v.support.constrain(part).reshape(len(elements), -1) for v, part in parts])


def label_difference(wanted: Iterable[object], given: Iterable[object]) -> str:
    """How ``given`` labels differ from ``wanted`` ones, if in more than their order."""
    first, second = list(map(str, wanted)), list(map(str, given))
    faults = {
        "lacks": [label for label in first if label not in second],
        "adds": [label for label in second if label not in first],
        "repeats": sorted({label for label in second if second.count(label) > 1}),
    }
    return ", and ".join(f"{verb} {listed(labels)}" for verb, labels in faults.items() if labels)
