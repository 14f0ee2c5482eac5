"""PyMC's own ``pm.sample``, which also takes discrete variables and what JAX cannot run."""

from __future__ import annotations

import numpy as np
import xarray as xr

from bayes_transfer.inference import convergence
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe


def sample(model: pm.Model | Recipe, options: Options, rng: np.random.Generator) -> xr.DataTree:
    """The chains run in turn, since a process that has used JAX hangs if it forks."""
    model = model.model() if isinstance(model, Recipe) else model
    kept = model.free_RVs + [v for v in model.deterministics if v.name not in options.omit]
    chosen = {"tune": options.tune, "target_accept": options.target_accept}
    idata = pm.sample(
        options.draws,
        model=model,
        chains=options.chains or 4,
        cores=1,
        var_names=[variable.name for variable in kept],
        random_seed=rng,
        progressbar=options.progressbar,
        compute_convergence_checks=False,
        **{name: value for name, value in chosen.items() if value is not None},
    )
    if any(variable.name not in options.omit for variable in model.observed_RVs):
        pm.compute_log_likelihood(idata, model=model, progressbar=False)
    idata["posterior"].attrs |= convergence.check(idata).as_attrs()
    return idata
