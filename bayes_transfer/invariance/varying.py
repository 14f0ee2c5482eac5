"""Fit the varying-coefficient model, and label its posterior as `models.varying_model` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.inference.options import Recipe
from bayes_transfer.inference.sampling import infer
from bayes_transfer.invariance import hierarchy
from bayes_transfer.invariance.hierarchy import COEFFICIENT_SCALE, Spectrum
from bayes_transfer.invariance.models import reduced_data, reduced_model
from bayes_transfer.invariance.weighting import Pilot

_DIMS = {
    "slope": ("term",),
    "environment_intercept": ("environment",),
    "environment_slope": ("environment", "term"),
    "environment_noise": ("environment",),
}


@dataclass(frozen=True)
class Varying:
    """The model of a standardised target, ready to sample.

    Attributes
    ----------
    unit : the typical noise, in which ``spectrum`` and ``noise`` (per environment) are measured
    spreads, fits : from `hierarchy.integrate`, with ``fits`` back on the target's scale
    """

    spectrum: Spectrum
    noise: np.ndarray
    unit: float
    binary: bool
    spreads: np.ndarray
    fits: np.ndarray

    @classmethod
    def of(cls, moments: Moments, pilot: Pilot, unit: float | None = None) -> Varying:
        """By default ``unit`` is the pilot's geometric mean noise."""
        unit = unit or float(np.exp(np.average(np.log(pilot.scales), weights=moments.count)))
        spectrum, noise = Spectrum.of(moments, unit, pilot.degrees), pilot.scales / unit
        logs, fits = hierarchy.integrate(spectrum, noise, COEFFICIENT_SCALE / unit)
        return cls(spectrum, noise, unit, pilot.binary, np.exp(logs), fits * unit)

    def sample(
        self,
        coords: dict[str, Any],
        centre: float,
        scale: float,
        rng: np.random.Generator,
        **options: Any,
    ) -> xr.DataTree:
        """``posterior`` and, for NUTS, ``sample_stats``, for the target ``centre + scale * y``."""
        count, terms = self.spectrum.slopes.shape
        padded = self.spectrum.padded(*_padded_shape(count, terms))
        guess = np.pad(self.noise, (0, len(padded.level) - count), constant_values=1)
        data, start, basis = reduced_data(
            padded, self.spreads, None if self.binary else guess, COEFFICIENT_SCALE / self.unit
        )
        idata = infer(Recipe(reduced_model, data), options["options"], rng)
        reduced = idata["posterior"]
        shape = (reduced.sizes["chain"], reduced.sizes["draw"])
        draws = {
            str(name): values.to_numpy().reshape(-1, *values.shape[2:]).astype(float)
            for name, values in reduced.data_vars.items()
            if not str(name).startswith("white")
        }
        common = start + draws.pop("step") @ basis.T
        noise = (
            np.ones((len(common), count)) if self.binary else draws["environment_noise"][:, :count]
        )
        draws |= {
            "intercept": common[:, 0],
            "slope": common[:, 1 : 1 + terms],
            "environment_noise": noise,
        }
        intercepts, slopes = hierarchy.draw_environments(self.spectrum, draws, rng)
        draws |= {"environment_intercept": intercepts, "environment_slope": slopes}

        variables = {}
        for name, values in sorted(draws.items()):
            if self.binary and "noise" in name:
                continue
            if name != "noise_spread":
                values = values * (self.unit * scale) + centre * name.endswith("intercept")
            dims = ("chain", "draw", *_DIMS.get(name, ()))
            variables[name] = (dims, values.reshape(*shape, *values.shape[1:]))
        labels = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), **coords}
        groups = {"posterior": xr.Dataset(variables, labels, reduced.attrs)}
        if "sample_stats" in idata.children:
            groups["sample_stats"] = idata["sample_stats"].to_dataset()
        return xr.DataTree.from_dict(groups)


def _padded_shape(groups: int, terms: int) -> tuple[int, int]:
    """Compiling takes longer than sampling, so tables of similar size are given one shape."""
    step = 8 if terms < 32 else 4
    return -(-groups // step) * step, terms | 15
