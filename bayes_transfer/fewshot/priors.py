"""What is carried over from the base task: the fitted priors, and the file that holds them."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cache

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.runtime.files import MODELS, PathLike

_KIND = "FewShotPriors"


@dataclass(frozen=True)
class IsotropicPrior:
    """The thesis's prior: every class's weights are Normal(mean, sd^2 I)."""

    mean: np.ndarray
    sd: float

    @classmethod
    def fit(cls, weights: np.ndarray) -> IsotropicPrior:
        """Maximum likelihood, equation (4.10), on softmax weights (base class x feature)."""
        mean = weights.mean(axis=0)
        return cls(mean, float(np.sqrt(np.square(weights - mean).mean())))


@dataclass(frozen=True)
class Hyperprior:
    """The top level of the hierarchical prior, fitted on episodes of other classes.

    The temperature that suits the posterior mean is log-normal, with a median whose log is
    ``geometry @ coefficients``. The last two fields describe the strangeness of one-shot classes'
    own images.
    """

    coefficients: list[float]
    temperature_sd: float
    strangeness_mean: float
    strangeness_sd: float

    def median_temperature(self, geometry: np.ndarray) -> np.ndarray:
        return np.clip(np.exp(geometry @ self.coefficients), 1.0, 300.0)


@dataclass(frozen=True)
class Priors:
    """All that is known of a backbone before a task. Without a card, there are only hyperpriors."""

    embeddings: Hyperprior
    tables: Hyperprior | None = None
    nuisance: np.ndarray | None = None
    isotropic: IsotropicPrior | None = None

    def hyperprior(self, directional: bool) -> Hyperprior:
        """The one for embeddings, or the one for tables of measurements."""
        return self.embeddings if directional or self.tables is None else self.tables

    def save(self, path: PathLike) -> None:
        settings = {
            "embeddings": asdict(self.embeddings),
            "tables": self.tables and asdict(self.tables),
        }
        groups = {}
        if self.nuisance is not None:
            groups["nuisance"] = xr.Dataset(
                {"rows": (("direction", "feature"), self.nuisance.astype("f4"))}
            )
        if self.isotropic is not None:
            groups["isotropic"] = xr.Dataset(
                {"mean": ("feature", self.isotropic.mean), "sd": self.isotropic.sd}
            )
        storage.write(path, storage.Saved(_KIND, settings, groups))

    @classmethod
    def read(cls, path: PathLike) -> Priors:
        saved = storage.read(path, kinds=[_KIND])
        tables = saved.settings["tables"]
        nuisance, isotropic = saved.groups.get("nuisance"), saved.groups.get("isotropic")
        return cls(
            Hyperprior(**saved.settings["embeddings"]),
            Hyperprior(**tables) if tables else None,
            nuisance["rows"].to_numpy().astype(float) if nuisance else None,
            IsotropicPrior(isotropic["mean"].to_numpy(), float(isotropic["sd"]))
            if isotropic
            else None,
        )


@cache
def shipped_priors(card: str | None) -> Priors:
    """The priors of a backbone in the zoo, or with ``None`` those for any other features."""
    return Priors.read(MODELS / (card or "generic") / "prior.nc")
