"""What to fit, and how: the two arguments of every inference method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayes_transfer.data.validation import positive_integer, probability
from bayes_transfer.inference.deferred import pm

if TYPE_CHECKING:
    import jax


type Guide = Mapping[str, np.ndarray] | Transport


class Transport(NamedTuple):
    """A one-to-one map from nearly white noise to a model's free variables, written in JAX.

    ``function(white, arrays)`` gives their unconstrained values by name, and the log Jacobian.
    """

    function: Callable[
        [jax.Array, Mapping[str, jax.Array]], tuple[Mapping[str, jax.Array], jax.Array]
    ]
    arrays: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Options:
    """See `bayes_transfer.sample`. None leaves the choice to the method.

    ``omit`` names Deterministics that are too large to keep, such as each row's expected value.
    PyMC computes them again in ``pm.sample_posterior_predictive``. An observed variable that it
    names gets no log likelihood. ``guide`` holds rough draws of some free variables, from which
    chains take their starts and scales, or a `Transport` for them to move in. Chains that are not
    ``patient`` may raise `Stalled`.
    """

    inference: str = "auto"
    draws: int = 1000
    tune: int | None = None
    chains: int | None = None
    target_accept: float | None = None
    device: str | None = None
    progressbar: bool = True
    omit: tuple[str, ...] = ()
    guide: Guide | None = None
    patient: bool = True

    def __post_init__(self) -> None:
        positive_integer("draws", self.draws, least=10)
        if self.tune is not None:
            positive_integer("tune", self.tune, least=10)
        if self.chains is not None:
            positive_integer("chains", self.chains)
        if self.target_accept is not None:
            probability("target_accept", self.target_accept)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A model as its builder and the builder's arguments, so that it is compiled once per shape.

    A later process finds the compiled form on disk, and need not import PyMC. The free variables
    start from zero on their unconstrained scales, unless they have an ``initval``, which must not
    depend on the data.

    Attributes
    ----------
    build : ``build(**data, **settings)`` gives the model, with each of ``data`` in a `pm.Data` of
        the same name
    settings : arguments that change the model's structure, such as a family's name. Their
        ``repr`` must tell them apart.
    standardised : whether the free variables have priors of about unit scale and the posterior is
        not far from them. Sampling then needs neither float64 nor a search for the mode.
    jump : for a posterior with separate modes, a random move between them that leaves it unchanged:
        ``(key, position, data, log_density) -> position``. The chains make one before every draw.
    starts : positions from which to look for the mode, if one start is not enough
    mode : its position, if it has been found by other means
    """

    build: Callable[..., pm.Model]
    data: Mapping[str, np.ndarray]
    settings: Mapping[str, object] = field(default_factory=dict)
    standardised: bool = False
    jump: Callable[..., jax.Array] | None = None
    starts: tuple[np.ndarray, ...] = ()
    mode: np.ndarray | None = None

    def model(self) -> pm.Model:
        """The model, in float64 whatever PyTensor's ``floatX``."""
        import pytensor

        with pytensor.config.change_flags(floatX="float64"):
            return self.build(**self.data, **self.settings)
