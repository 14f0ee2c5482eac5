"""Fits to tables, from each earlier format to the next.

The predictive distribution of a fit of format 2 is frozen as data. The model's constants, its
posterior, the sets, the checks and the training rows are kept.
"""

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from bayes_transfer.storage.records import Saved, pack

type Arrays = dict[str, np.ndarray]
type Record = dict[str, Any]

_LEVELS = np.linspace(0, 1, 101)
_MEMBERS = {"invariant": "the most stable sets", "varying": "varying coefficients"}


def invariant(saved: Saved) -> Saved:
    fit, old, idata = saved.settings["fit"], _arrays(saved), saved.below("idata")
    posterior, predictive = _draws(idata["posterior"]), _below(old, "predictive.")
    x, site, target = old["rows.values"], old["rows.group"], old["rows.target"]
    binary, degrees, sites = fit["classes"] is not None, old["degrees"], len(old["counts"])
    family = "bernoulli" if binary else "normal" if np.isinf(degrees) else "student"

    def rest(noise: np.ndarray) -> np.ndarray:
        parts = [np.log(noise + 1e-300), 0, np.log(degrees - 1)]
        count = {"bernoulli": 0, "normal": 2, "student": 3}[family]
        return np.stack(np.broadcast_arrays(*parts), axis=-1)[..., :count]

    intercepts = posterior["environment_intercept"]
    own = np.zeros((*intercepts.shape, x.shape[1]))
    own[..., 0] = intercepts
    own[..., 1 + np.flatnonzero(old["modelled"])] = posterior["environment_slope"]
    own = np.dstack([own, rest(posterior.get("environment_noise", intercepts**0))])
    training = {"x": x, "site": site, "target": target}
    frozen = {
        **{name: predictive[name][None] for name in ("mean", "anchor", "departures")},
        **{name: predictive[name] for name in ("reach", "normals")},
        "rest": rest(predictive["noise"])[None],
        "errors": predictive["noise"] * predictive["errors"],
        "constants": {k: old[k] for k in ("modelled", "centre", "scale", "unit", "degrees")},
        "weights": fit["weights"],
        **{name: old[name] for name in ("own", "own_error")},
        "training": training | {"coefficients": own.transpose(1, 2, 0)},
    }
    mean = np.r_[1, old["encoding.mean"]]
    moments = np.outer(mean, mean) + np.pad(np.linalg.inv(old["encoding.precision"]), (1, 0))
    joint = {
        "moments": np.tile(moments, (sites + 1, 1, 1)),
        "mean_variance": np.zeros((sites + 1, len(mean))),
    }
    findings = {"searched": old["kept"], "exact": fit["exact"], "verdict": fit["verdict"]}
    findings |= {"sets": _below(old, "sets."), "check": _below(old, "check.")}
    rate = _site_means(target, site, sites)
    facts = {
        "counts": np.c_[old["counts"], 0 * old["counts"]],
        "measured": np.ones((sites, len(old["varied"]))),
        "varied": old["varied"],
        "outcome": np.c_[1 - rate, rate] if binary else rate[:, None],
    }
    checks = [
        _left_out(frozen, x[site == e], target[site == e], b, binary)
        for e, b in enumerate(old["held_out"])
    ]
    names = ("bias", "bias_p", "error", "error_p", "stated", "observed")
    parts = [f"{_MEMBERS.get(name, name)} {weight:.0%}" for name, weight in fit["weights"].items()]
    settings = {
        "sites": fit["environments"],
        "role": "environment",
        "classes": fit["classes"],
        "named": {},
        "members": [[f"saved from {', '.join(parts)}", 1.0, family]],
        "seed": fit["seed"],
    }
    records = {
        "design": {"terms": _terms(old["kept"], _below(old, "encoding.")), "joint": joint},
        "findings": findings,
        "frozen": frozen,
        "stored/checks": dict(zip(names, map(np.array, zip(*checks, strict=True)), strict=True)),
    }
    header = {"schema": fit["schema"], "fit": settings}
    return _assembled(saved, header, records | {"facts": facts}, idata, float(old["scale"]))


def multitask(saved: Saved) -> Saved:
    from scipy import stats  # It is slow to import, and other files do not need it.

    fit, old, schema = saved.settings["fit"], _arrays(saved), saved.settings["schema"]
    idata = {name: group for name, group in saved.groups.items() if name != "arrays"}
    posterior, encoding = _draws(idata["posterior"]), _below(old, "design.encoding.")
    kept, seen, site, unit = old["design.kept"], old["seen"], old["task"], old["design.unit"]
    noise = posterior["task_noise"].T
    own, rest = posterior["coefficient"].swapaxes(0, 1), np.dstack([np.log(noise), 0 * noise])
    step = -(-own.shape[1] // 500)
    training = {"x": old["rows"][:, :-1], "site": site, "target": old["rows"][:, -1]}
    frozen = {
        "mean": old["mean"],
        "anchor": old["mean"],
        "reach": np.inf,
        "departures": own[:, ::step] - own[:, ::step].mean(axis=1, keepdims=True),
        "rest": rest[:, ::step],
        "errors": np.zeros(rest[:, ::step].shape[1]),
        "constants": _below(old, "priors.") | {"centre": old["design.centre"], "unit": unit},
        "training": training | {"coefficients": np.dstack([own, rest]).mT},
    }
    moments, variance = old["joint.moments"][:, :-1, :-1], old["joint.doubt"][:, :-1]
    joint = {"moments": np.r_[moments, moments[:1]], "mean_variance": np.r_[variance, variance[:1]]}

    left, tasks = _below(old, "left_out."), len(seen)
    inside = np.abs(2 * left["rank"] - 1) <= _LEVELS[:, None]
    ranks = [left["rank"][site == k] for k in range(tasks)]
    checks = {
        "error": unit * np.sqrt(_site_means(left["residual"] ** 2, site, tasks)),
        "own_error": unit * np.sqrt(_site_means(left["own_residual"] ** 2, site, tasks)),
        "log_score": _site_means(left["log_density"] - np.log(unit), site, tasks),
        "pvalue": [stats.kstest(x, "uniform").pvalue if len(x) else np.nan for x in ranks],
        "coverage": np.transpose([_site_means(level, site, tasks) for level in inside]),
    }
    measured = np.ones((tasks, len(schema["names"])))
    first_columns = 1 + np.unique(encoding["source"], return_index=True)[1]
    measured[:, kept] = seen[:, first_columns] / seen[:, :1]
    facts = {
        "counts": np.c_[seen[:, -1], seen[:, 0] - seen[:, -1]].astype(int),
        "measured": measured,
        "varied": np.isin(np.arange(len(schema["names"])), kept),
        "outcome": np.nan_to_num(_site_means(training["target"], site, tasks))[:, None],
    }
    details = [dict(facts) for facts in schema.get("details") or [{}] * len(schema["names"])]
    for j in np.flatnonzero(~facts["varied"] & ~np.isnan(old["design.constants"])):
        details[j]["range"] = [float(old["design.constants"][j])] * 2
    settings = {
        "sites": fit["tasks"],
        "role": "task",
        "classes": None,
        "named": {"site": fit["task_column"]} if fit["task_column"] else {},
        "members": [["saved from the shared sets", 1.0, "normal"]],
        "seed": fit["seed"],
    }
    records = {
        "design": {"terms": _terms(kept, encoding), "joint": joint},
        "findings": {"sets": _below(old, "sets.") | {"given": fit["given"]}, "checks": checks},
        "frozen": frozen,
    }
    header = {"schema": schema | {"details": details}, "fit": settings}
    return _assembled(saved, header, records | {"facts": facts}, idata, float(unit))


def with_exact_constants(saved: Saved) -> Saved:
    """Migrate format 3, which has each site's mean target and the rows' log likelihood."""
    groups, facts = dict(saved.groups), saved.groups["facts"]
    counts = facts["counts"].to_numpy()[:, 0]
    outcome = counts @ facts["outcome"].to_numpy() / counts.sum()
    added = pack({"outcome": outcome, "withheld": np.zeros(len(counts), bool)})
    groups["facts"] = facts.drop_vars("outcome").merge(added)
    if (stored := groups.pop("stored/log_likelihood", None)) is not None:
        values = stored["level"] * stored["step"].astype(float) + stored["low"]
        coords = {dim: np.arange(values.sizes[dim]) for dim in ("chain", "draw")}
        coords["row"] = stored["position"].to_numpy()
        groups["members/0/idata/log_likelihood"] = xr.Dataset({"y": values}, coords)
    settings = saved.settings | {"fit": saved.settings["fit"] | {"rounded": False}}
    return Saved(saved.kind, settings, groups)


def without_far_values(saved: Saved) -> Saved:
    """Migrate format 4, which has no far values, no sites' means and no shape of the noise.

    Its normal family is censored at the target's bounds, and is now called ``"tobit"``.
    """
    groups, fit, none = dict(saved.groups), dict(saved.settings["fit"]), np.zeros(0)

    def extend(name: str, added: Record) -> None:
        groups[name] = groups[name].merge(pack(added))

    far = {"predictor": none.astype(int), "low": none, "high": none, "reach": np.zeros((2, 0))}
    far |= {"rare": none.astype(bool), "level": none.astype(bool)}
    means = {"columns": none.astype(int), "error": none, "spread": none, "weights": none[None]}
    extend("design", {"terms": {"far": far, "means": means, "errors": np.zeros((0, 0))}})
    facts = groups["facts"]
    dropped = [name for name in facts if str(name).startswith(("wild", "scores."))]
    groups["facts"] = facts.drop_vars(dropped)
    extend("facts", {"far": facts["wild"].item(), "strange": 0})
    for i in range(len(fit["members"])):
        old = groups[name := f"members/{i}/structure"]
        straight = np.arange(old["regression.columns"].size) < old["regression.n_straight"].item()
        family = {"shape": none, "whole": False}
        extend(name, {"regression": {"kinds": -1 * straight, "weighted": True, "family": family}})
    if "stored/effects" in groups:
        extend("stored/effects", {"note": np.full(groups["stored/effects"]["term"].size, "")})
    fit["members"] = [[*m[:2], "tobit" if m[2] == "normal" else m[2]] for m in fit["members"]]
    fit["suspects"] = fit.pop("wild")
    return Saved(saved.kind, saved.settings | {"fit": fit}, groups)


def _assembled(
    saved: Saved, header: Record, records: Record, idata: dict[str, xr.Dataset], unit: float
) -> Saved:
    """Assemble a file with one member, which only says how the coefficients are laid out."""
    width, text, number = records["frozen"]["mean"].shape[1], np.zeros(0, str), np.zeros(0)
    hierarchy = dict.fromkeys(("name", "label", "component"), text)
    hierarchy |= dict.fromkeys(("median", "width", "origin", "mean", "deviation"), number)
    hierarchy |= dict.fromkeys(("shrunk_by", "loadings", "predictor", "scaled_by"), number)
    hierarchy["distant"] = number
    family = {"centre": 0.0, "scale": unit, "lower": -np.inf, "upper": np.inf, "censored": False}
    regression = {
        "family": family | {"ceiling": np.inf, "classes": len(header["fit"]["classes"] or ())},
        "columns": np.arange(width),
        "n_straight": 1 + len(records["design"]["terms"]["encoding"]["source"]),
        "hierarchy": hierarchy,
        "unit": unit,
        "noise_index": np.zeros(width),
        "groups": 0,
    }
    structure = {"regression": regression, "centring": {"share": number, "reference": number}}
    records["members/0/structure"] = structure | {"held_out": number}
    records["facts"]["wild"] = 0
    groups = {name: pack(record) for name, record in records.items()}
    groups |= {f"members/0/idata/{name}": group for name, group in idata.items()}
    header["fit"] |= {"exposed": False, "wild": []}
    settings = {"parameters": saved.settings["parameters"], "data": True}
    return Saved(saved.kind, settings | {"changes": {"priors": {}, "lost": []}} | header, groups)


def _left_out(frozen: Arrays, x: np.ndarray, y: np.ndarray, fit: np.ndarray, binary: bool) -> tuple:
    """The checks of one environment, against the coefficients ``fit`` to the others."""
    rng, centre = np.random.default_rng(0), x @ fit
    shifts = x @ frozen["departures"][0, :1000].T
    if binary:
        chances = special.expit(centre[:, None] + np.c_[shifts, -shifts])
        centre = chances.mean(axis=1)
        simulated = (rng.random(chances.shape) < chances) - centre[:, None]
        bins = np.array_split(np.argsort(centre), np.clip(len(y) // 40, 1, 8))
        curve = np.full((2, 8), np.nan)
        curve[:, : len(bins)] = [[values[b].mean() for b in bins] for values in (centre, y)]
    else:
        noise = np.exp(frozen["rest"][0, :, 0])
        simulated = shifts + noise[:1000] * rng.choice(frozen["errors"] / noise, shifts.shape)
        needed = (np.abs(simulated) < np.abs(y - centre)[:, None]).mean(axis=1)
        curve = np.array([_LEVELS, (needed < _LEVELS[:, None]).mean(axis=1)])
    bias, error = np.mean(y - centre), np.sqrt(np.mean((y - centre) ** 2))
    bias_p = np.mean(np.abs(simulated.mean(axis=0)) >= abs(bias))
    return bias, bias_p, error, np.mean(np.mean(simulated**2, axis=0) >= error**2), *curve


def _terms(kept: np.ndarray, encoding: Arrays) -> Record:
    """The record of terms that have no interactions."""
    empty = dict.fromkeys(("reach", "centre", "variance"), np.zeros(0))
    no_pairs = {"pairs": np.zeros((0, 3), int), "pair": np.zeros(0, int)}
    return {"kept": kept, "encoding": encoding} | no_pairs | empty


def _arrays(saved: Saved) -> Arrays:
    return {str(name): values.to_numpy() for name, values in saved.groups["arrays"].items()}


def _below(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _draws(posterior: xr.Dataset) -> Arrays:
    return {str(name): np.concatenate(values.to_numpy()) for name, values in posterior.items()}


def _site_means(values: np.ndarray, site: np.ndarray, sites: int) -> np.ndarray:
    counts = np.bincount(site, minlength=sites)
    return np.bincount(site, values, sites) / np.where(counts, counts, np.nan)
