"""The prior of all sites' coefficients, which is Gaussian once its scales are given.

A site's coefficients are one vector: those of each linear predictor in turn, then the log noise and
its trend if the family has noise, then the family's shapes. For site k,

    coefficients[k] = origin + mapping[k] @ (common - origin) + (scale[k] * offset[k]) @ loadings[k]

with standard normal offsets. Each row of ``loadings`` is a *component*: one way in which sites
differ. Its scale is a product of up to two *hyperparameters*, which are positive, and in the
multi-task model also of the site's distance.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayes_transfer.regression.model.families.base import Namespace, Tensor

# Added to a task's departure, so that it can stray from the others but not cling to them.
LEAST_DISTANCE = 0.5
# What a component moves, if not the slopes of one predictor.
LEVEL, ALL_SLOPES = -1, -2
NONE = -1


@dataclass(frozen=True)
class Hierarchy:
    """The arrays of that prior.

    Attributes
    ----------
    name, label, median, width : of each hyperparameter, whose prior is log-normal. Those of one
        name are the elements of one variable.
    origin, mean, deviation : of the common coefficients
    shrunk_by : the hyperparameter that multiplies each ``deviation``, or `NONE`
    loadings : site (or 1) x component x coefficient
    component, predictor : each component's name, and the predictor whose slopes it moves
    scaled_by : each component's two hyperparameters, or `NONE`
    distant : which components the site's distance multiplies
    mapping : None for the identity
    root : the Cholesky factor of the common coefficients' correlations, if they have any. None of
        them is then shrunk.
    """

    name: np.ndarray
    label: np.ndarray
    median: np.ndarray
    width: np.ndarray
    origin: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    shrunk_by: np.ndarray
    loadings: np.ndarray
    component: np.ndarray
    predictor: np.ndarray
    scaled_by: np.ndarray
    distant: np.ndarray
    mapping: np.ndarray | None = None
    root: np.ndarray | None = None

    @classmethod
    def of(cls, mean: np.ndarray, deviation: np.ndarray) -> Self:
        """All sites alike, with no hyperparameter."""
        text, number, place = np.zeros(0, str), np.zeros(0), np.zeros(0, int)
        common = (mean, mean, deviation, np.full(len(mean), NONE), np.zeros((1, 0, len(mean))))
        components = (text, place, place.reshape(0, 2), place.astype(bool))
        return cls(text, text, number, number, *common, *components)

    @classmethod
    def correlated(cls, mean: np.ndarray, covariance: np.ndarray, ridge: float = 1e-9) -> Self:
        """All sites alike, with a ``ridge`` added to the coefficients' correlation matrix."""
        deviation = np.sqrt(covariance.diagonal())
        correlation = covariance / np.outer(deviation, deviation) + ridge * np.eye(len(mean))
        return replace(cls.of(mean, deviation), root=np.linalg.cholesky(correlation))

    def with_variable(
        self, name: str, prior: Sequence[float | np.ndarray], labels: Sequence[str] = ("",)
    ) -> Self:
        """Add log-normal hyperparameters, given their median and their logarithm's width."""
        count = len(labels)
        return replace(
            self,
            name=np.append(self.name, np.full(count, name)),
            label=np.append(self.label, np.array(labels, str)),
            median=np.r_[self.median, np.full(count, prior[0])],
            width=np.r_[self.width, np.full(count, prior[1])],
        )

    def with_components(
        self,
        names: Sequence[str],
        loadings: np.ndarray,
        predictor: int,
        spread: str | None = None,
        relative: int = NONE,
        distant: bool = True,
    ) -> Self:
        """Add components, scaled by the variable ``spread`` and the hyperparameter ``relative``."""
        count, sites = len(names), max(len(self.loadings), len(loadings))
        stacks = [np.broadcast_to(x, (sites, *x.shape[1:])) for x in (self.loadings, loadings)]
        scaled_by = np.tile([self.places(spread)[0] if spread else NONE, relative], (count, 1))
        return replace(
            self,
            loadings=np.concatenate(stacks, axis=1),
            component=np.append(self.component, np.array(names, str)),
            predictor=np.r_[self.predictor, np.broadcast_to(predictor, count)].astype(int),
            scaled_by=np.r_[self.scaled_by, scaled_by].astype(int),
            distant=np.r_[self.distant, np.full(count, distant)],
        )

    @cached_property
    def whitener(self) -> np.ndarray:
        """Takes correlated common coefficients, less their mean, to standard normal ones."""
        assert self.root is not None
        return np.linalg.inv(self.root) / self.deviation

    def places(self, name: str) -> np.ndarray:
        """The positions of a variable's elements among the hyperparameters."""
        return np.flatnonzero(self.name == name)

    @cached_property
    def variables(self) -> dict[str, np.ndarray]:
        return {str(name): self.places(name) for name in dict.fromkeys(self.name)}

    def logs(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log hyperparameters and their derivatives at a position, whose prior is N(0, 1)."""
        return np.log(self.median) + self.width * position, self.width

    def drawn_logs(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """The log hyperparameters (draw x hyperparameter), from draws of the model's variables."""
        logs = np.empty((len(draws["intercept"]), len(self.name)))
        for name, places in self.variables.items():
            logs[:, places] = np.log(draws[name]).reshape(len(logs), -1)
        return logs

    @cached_property
    def incidence(self) -> tuple[np.ndarray, np.ndarray]:
        """Matrices that take the log hyperparameters to the log scales of both levels."""
        table = np.eye(len(self.name) + 1, len(self.name))
        return table[self.shrunk_by], table[self.scaled_by].sum(axis=1)

    def scales(self, logs: Tensor, xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """The deviations (..., coefficient), and the scales (..., site or 1, component)."""
        common, components = self.incidence
        scale = xp.exp(logs @ components.T)[..., None, :]
        if (places := self.variables.get("departure")) is not None:
            scale = scale * (LEAST_DISTANCE + xp.exp(logs[..., places, None])) ** self.distant
        return self.deviation * xp.exp(logs @ common.T), scale

    def by_site(
        self, common: Tensor, departures: Tensor, sites: list[int] | slice = slice(None)
    ) -> Tensor:
        """Coefficients (site x draw x coefficient), in NumPy or PyTensor.

        ``common`` is draw x coefficient. ``departures`` are the scaled offsets of ``sites``, as
        site x draw x component.
        """
        if self.mapping is not None:
            common = self.origin + (common - self.origin)[None] @ self.mapping[sites].mT
        return common + departures @ self.loadings[sites if len(self.loadings) > 1 else slice(None)]
