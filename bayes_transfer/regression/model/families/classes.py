"""Targets that are one of several classes: two, more, or ordered ones."""

from itertools import accumulate, pairwise

import numpy as np
from scipy import linalg

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Shape,
    Tensor,
    attenuated,
    namespace,
)

_LEAST = 1e-12


class Classes(Family):
    """The parameters are the classes' probabilities, and a target is a class's position."""

    link, ratio, noisy, discrete = "logit", "odds_ratio", False, True
    support = "classes"

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return np.zeros((len(y), len(self.outputs)))

    def mean(self, local: Local) -> Tensor:
        chances = self.parameters(local)
        return local.xp.stack(chances, axis=-1) if self.classes else chances[1]

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        xp = namespace(*parameters)
        return xp.log(sum(xp.eq(y, c) * chance for c, chance in enumerate(parameters)) + _LEAST)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        return {(c, c): 1 / (chance + _LEAST) for c, chance in enumerate(parameters)}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return sum((y >= c) * chance for c, chance in enumerate(parameters))

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        level = rng.random(parameters[0].shape)
        return np.sum([level > total for total in accumulate(parameters[:-1])], axis=0)

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Categorical.dist(pt.stack(parameters, axis=-1))


class Bernoulli(Classes):
    name, title, support = "bernoulli", "logistic, for two classes", "0 and 1, or two classes"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return np.isin(y, [0, 1])

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        odds = attenuated(local)
        return local.xp.sigmoid(-odds), local.xp.sigmoid(odds)

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Bernoulli.dist(parameters[1])


class Categorical(Classes):
    """The classes' scores sum to zero, and are given by Helmert contrasts, so none is special."""

    name, title = "categorical", "multinomial logistic, for several classes"

    @property
    def outputs(self) -> list[str]:
        return [f"contrast {i}" for i in range(1, self.classes)]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp, outputs = local.xp, range(self.classes - 1)
        shrunk = (1 + 0.346 * sum(local.variance) / len(outputs)) ** -0.5
        scores = [
            shrunk * sum(weights[j] * local.linear[j] for j in outputs if weights[j])
            for weights in linalg.helmert(self.classes).T / np.sqrt(2)
        ]
        *_, highest = accumulate(scores, xp.maximum)
        odds = [xp.exp(score - highest) for score in scores]
        total = sum(odds)
        return tuple(each / total for each in odds)


class Ordinal(Classes):
    """Proportional odds. The cutpoints are centred on zero, with a `Shape` for each gap."""

    name, title = "ordinal", "proportional odds, for ordered classes"

    @property
    def shapes(self) -> list[Shape]:
        usual = np.log(4 / self.classes)
        return [Shape(f"cutpoint_gap_{i}", "log", usual, 1.0) for i in range(1, self.classes - 1)]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp = local.xp
        cuts = list(accumulate(map(xp.exp, local.shapes), initial=0))
        linear = local.linear[0] + sum(cuts) / len(cuts)
        above = [xp.sigmoid(attenuated(local._replace(linear=[linear - cut]))) for cut in cuts]
        return tuple(high - low for high, low in pairwise([1, *above, 0]))
