"""The table of inference methods, and the calls that fit a PyMC model by any of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayes_transfer.data.validation import one_of, random_generator
from bayes_transfer.inference import convergence, mode
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.mcmc import chains
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.transforms import note_transforms
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import Seed


@dataclass(frozen=True)
class Method:
    """A way to infer a posterior, and what it provides.

    Attributes
    ----------
    run : from a model, the options and a generator to the labelled result, if it takes any model
    title : its name in a sentence
    chains : whether it runs Markov chains, whose convergence check is then among its attributes
    spread : whether its draws show the posterior's uncertainty
    """

    run: Callable[[pm.Model | Recipe, Options, np.random.Generator], xr.DataTree] | None
    title: str
    chains: bool = False
    spread: bool = True


def _by_pymc(model: pm.Model | Recipe, options: Options, rng: np.random.Generator) -> xr.DataTree:
    """PyMC's own sampler, which also takes discrete variables and what JAX cannot run.

    The chains run in turn, since a process that has used JAX hangs if it forks.
    """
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


METHODS = {
    "nuts": Method(chains.sample, "NUTS", chains=True),
    "hmc": Method(chains.sample, "Hamiltonian Monte Carlo", chains=True),
    "pymc": Method(_by_pymc, "pm.sample", chains=True),
    "laplace": Method(mode.laplace, "a Laplace approximation"),
    "map": Method(mode.point, "a MAP estimate", spread=False),
}
# The table estimators' own method. It runs chains unless the spreads are as good as Gaussian.
VARIATIONAL = Method(None, "the variational approximation")


def sample(
    model: pm.Model | None = None,
    *,
    inference: str = "auto",
    draws: int = 1000,
    tune: int | None = None,
    chains: int | None = None,
    target_accept: float | None = None,
    device: str | None = None,
    progressbar: bool = True,
    random_state: Seed = None,
) -> xr.DataTree:
    """Infer the posterior of any PyMC model whose free variables are continuous, and check it.

    Parameters
    ----------
    model
        By default, that of the enclosing ``with pm.Model()`` block.
    inference
        ``"nuts"``; ``"hmc"``, which is quicker on a nearly Gaussian posterior; ``"pymc"`` for
        ``pm.sample``, which also takes discrete variables; ``"laplace"`` for a Gaussian
        approximation; or ``"map"`` for the mode on the unconstrained scale. ``"auto"`` is NUTS,
        except that the default few-shot model gets ``"hmc"``, and a model that JAX cannot
        differentiate gets ``"pymc"``. The posterior's attribute ``inference`` says which ran.
    draws, chains
        The draws in each chain. There are four chains by default, but on a GPU ``"hmc"`` shares
        their draws among 32. ``"laplace"`` has ``draws`` in all.
    tune, target_accept
        The length of warm-up, and the acceptance rate that it aims for. By default warm-up is as
        short as the posterior allows, the rate is 0.8, and a run that misses the convergence
        check is repeated once with smaller steps.
    device
        ``"cpu"``, ``"cuda"`` or such as ``"cuda:1"``. By default a large model goes to a GPU if
        JAX has one, and a small one stays on the CPU, where it is faster.
    progressbar
        Show progress if sampling takes more than a moment.
    random_state
        An int makes the result repeatable on one CPU. On a GPU it may differ within Monte Carlo
        error.

    Returns
    -------
    xarray.DataTree
        ``posterior``, ``log_likelihood``, ``observed_data``, ``constant_data`` and, from chains,
        ``sample_stats``.

    Warns
    -----
    ConvergenceWarning
        Unless R-hat is at most 1.01, bulk and tail ESS are at least 400, no draw diverged and
        BFMI is at least 0.3.

    Examples
    --------
    >>> with pm.Model() as model:  # doctest: +SKIP
    ...     pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=[1, 0, 3])
    >>> idata = bt.sample(model, random_state=0)  # doctest: +SKIP
    """
    options = Options(inference, draws, tune, chains, target_accept, device, progressbar)
    if not isinstance(model := pm.modelcontext(model), pm.Model):
        raise TypeError(f"model must be a pymc.Model; got {type(model).__name__}.")
    idata = infer(model, options, random_generator(random_state))
    note_transforms(model, idata)
    return idata


def infer(
    model: pm.Model | Recipe,
    options: Options,
    rng: np.random.Generator,
    coords: Mapping[str, Sequence | np.ndarray] | None = None,
) -> xr.DataTree:
    """`sample`, for the estimators. ``coords`` label dimensions that the model only numbers.

    A dimension that is longer than its labels was padded to reuse a compiled model, and is cut.
    """
    if not isinstance(model, Recipe) and not model.free_RVs:
        raise ValueError("The model has no free variable, so there is nothing to infer. Add one.")
    if (name := options.inference) == "auto":
        name = "hmc" if isinstance(model, Recipe) and model.standardised else "nuts"
    run = method_named(name).run
    assert run is not None
    try:
        idata = run(model, replace(options, inference=name), rng)
    except (NotImplementedError, TypeError, ValueError) as error:
        from bayes_transfer.inference.compiling.translation import obstacle

        plain = name != "pymc" and not isinstance(model, Recipe) and not model.discrete_value_vars
        if not (reason := plain and obstacle(model)):
            raise
        problem = f"JAX cannot differentiate this model ({reason})"
        if options.inference != "auto":
            raise ValueError(f"{problem}. Pass inference='pymc'.") from error
        warn(f"{problem}, so it goes to PyMC's own sampler. inference='pymc' does so at once.")
        idata, name = _by_pymc(model, options, rng), "pymc"
    idata["posterior"].attrs |= {"inference_library": "bayes-transfer", "inference": name}
    if (check := check_of(idata)) and not check.passed:
        convergence.warn(check.advice())
    if not coords:
        return idata

    def label(group: xr.Dataset) -> xr.Dataset:
        own = {dim: labels for dim, labels in coords.items() if dim in group.dims}
        cut = group.isel({dim: slice(len(labels)) for dim, labels in own.items()})
        return cut.assign_coords(own)

    groups = {name: label(node.to_dataset()) for name, node in idata.children.items()}
    return xr.DataTree.from_dict(groups)


def method_named(name: str) -> Method:
    """What the method that ``inference`` names provides."""
    return METHODS.get(one_of("inference", name, ["auto", *METHODS]), METHODS["nuts"])


def method_of(idata: xr.DataTree) -> Method:
    """The method that made a result."""
    return (METHODS | {"variational": VARIATIONAL})[idata["posterior"].attrs["inference"]]


def check_of(idata: xr.DataTree) -> convergence.Convergence | None:
    """The convergence check of a result, if it came from Markov chains."""
    attrs = idata["posterior"].attrs
    return convergence.Convergence.from_attrs(attrs) if "check_r_hat" in attrs else None
