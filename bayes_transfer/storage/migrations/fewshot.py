"""Few-shot classifiers of formats 1 and 2, whose predictions stay exactly as they were."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import linalg, optimize, special

from bayes_transfer.storage.records import Saved, pack

type Arrays = dict[str, Any]

_SOURCES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
}


def add_temperature(saved: Saved) -> Saved:
    """Format 1 computed a MAP or Laplace fit's temperature anew whenever it was loaded."""
    old, method = _arrays(saved), saved.groups["idata/posterior"].attrs["inference"]
    if method == "nuts" or "task.data.scores" not in old:
        return saved
    labels, (mean, sd) = old["task.support.labels"], old["task.data.temperature_prior"]
    variance = np.mean(old["task.head.weight_sd"] ** 2) * np.square(old["task.support.rows"]).sum(1)
    scores = old["task.support.scores"] / np.sqrt(1 + 6 * variance / np.pi**2)[:, None]

    def loss(log: float) -> float:
        logits = special.log_softmax(np.exp(log) * scores + np.log(np.bincount(labels)), axis=1)
        return ((log - mean) / sd) ** 2 / 2 - logits[np.arange(len(labels)), labels].sum()

    mode = np.exp(optimize.minimize_scalar(loss, (mean - sd, mean + sd), tol=1e-10).x)
    return replace(saved, groups=saved.groups | {"arrays": pack(old | {"temperature": mode})})


def to_one_model(saved: Saved) -> Saved:
    """Format 2 had one model for the two built-in priors and another for the weight priors.

    It saw the centre crop of each picture, took weight priors literally and kept all its data.
    """
    old, settings = _arrays(saved), dict(saved.settings)
    groups = {name: group for name, group in saved.groups.items() if name != "idata/constant_data"}
    posterior = groups["idata/posterior"]
    if "task.head.basis" in old:
        new, posterior = _built_in(old, posterior, settings["seed"])
    else:
        new = _weight_prior(old, saved.groups["idata/constant_data"])
        posterior = posterior.rename(component="coordinate")
    same = ("features", "signature", "unlabelled", "thumbnails.", "shortcuts.", "novelty.")
    new |= {name: values for name, values in old.items() if name.startswith(same)}
    new |= _moved(old, "task.novelty.", "novelty.")
    if support := _moved(old, "task.support.", "support.") | _moved(old, "support.", "support."):
        held_out = support.pop("support.held_out")
        groups_of_one = {
            "weight": held_out * 0 + 1.0,
            "fold": held_out - 1,
            "first": held_out | True,
        }
        new |= support | _moved(groups_of_one, "", "support.groups.")

    parameters = settings["parameters"] | {"framing": "crop"}
    parameters["literal"] = parameters["prior"] != "hierarchical"
    classes, shares = settings["classes"], old["frequencies"]
    # Frequencies that were set after the fit had no effect, so the fitted ones are kept.
    if saved.kind == "OnlineClassifier":
        parameters["new_share"] = float(shares[:-1].sum()) if np.ptp(shares) > 1e-12 else None
    elif not np.allclose(_shares(parameters["class_frequencies"], classes, new["labels"]), shares):
        parameters["class_frequencies"] = list(zip(classes, shares.tolist(), strict=True))
    settings |= {
        "parameters": parameters,
        "data": True,
        "changes": {"priors": {}, "lost": []},
        "source": {"backbone": _tag(parameters["backbone"]), "framing": "crop"},
        "environments": settings.get("environments", []),
    }
    return Saved(saved.kind, settings, groups | {"arrays": pack(new), "idata/posterior": posterior})


def _built_in(old: Arrays, posterior: xr.Dataset, seed: int) -> tuple[Arrays, xr.Dataset]:
    data, head = _moved(old, "task.data.", ""), _moved(old, "task.head.", "")
    examples, width = old["features"].shape
    rows = {
        "design": data["design"],
        "unseen_design": np.zeros((examples, 1)),
        "offsets": np.tile(data["log_counts"], (examples, 1)),
        "labels": data["labels"],
    }
    new = {"labels": data["labels"], "task.loadings": data["loadings"]}
    inputs = {"basis": head["basis"], "sketch": np.zeros((width, 0)), "averaged": 0.0}
    inputs |= {
        k: v for k, v in _moved(old, "task.support.", "").items() if k.startswith(("emb", "dis"))
    }
    inputs |= _moved(old, "task.pool.", "pool.")
    runs = posterior.sizes["chain"], posterior.sizes["draw"]
    used = np.linspace(0, np.prod(runs) - 1, min(1000, int(np.prod(runs)))).astype(int)
    if "scores" in data:
        rows["scores"], (location, scale) = data["scores"], data["temperature_prior"]
        prior = {"location": location, "scale": scale, "null": 0.0, "null_location": 0.0}
        new |= _moved(prior, "", "task.temperature.")
        if "temperature" in old:  # Predictions used this median, and not that of the draws.
            median = np.median(posterior["temperature"].to_numpy().ravel()[used])
            posterior = posterior.assign(
                temperature=posterior["temperature"] * old["temperature"] / median
            )
        if posterior.attrs["inference"] == "map":
            inputs["averaged"] = np.mean(head["weight_sd"] ** 2)
    else:  # The isotropic prior saw the features as they were.
        plain = {"directional": False, "column_scale": np.ones(width), "origin": np.zeros(width)}
        inputs |= {k: plain[part] for k in inputs if (part := k.partition(".")[2]) in plain}
        inputs["discriminant.radius"] = 1.0
        inputs["embedding.nuisance"] = np.zeros((0, width))
    if "environments" in data:
        rows["membership"] = np.eye(len(data["class_mix"]))[data["environments"]]
        rows |= {"presence": data["presence"]} if "presence" in data else {}
        new |= {f"task.environments.{k}": data[k] for k in ("class_mix", "ties") if k in data}

    # What lies outside the basis was drawn from the seed at each loading, as a Latin hypercube.
    rng, (classes, contrasts) = np.random.default_rng(seed), data["loadings"].shape
    strata = special.ndtri((np.arange(len(used)) + 0.5) / len(used))
    noise = (
        rng.permuted(np.tile(strata, (classes, 1)), axis=1)[head["rank"]]
        * head["weight_sd"][:, None]
    )
    unseen = rng.normal(size=(int(np.prod(runs)), contrasts))
    unseen[used] = linalg.lstsq(data["loadings"], noise - noise.mean(axis=0))[0].T
    dims = ("chain", "draw", "direction", "contrast")
    posterior = posterior.assign(unseen=(dims, unseen.reshape(*runs, 1, contrasts)))
    return new | _moved(rows, "", "task.rows.") | _moved(inputs, "", "embedded."), posterior


def _weight_prior(old: Arrays, data: xr.Dataset) -> Arrays:
    labels, (_, classes, width) = data["labels"].to_numpy(), old["weights"].shape
    rows = {
        "design": old["features"],
        "offsets": np.zeros((len(labels), classes)),
        "labels": labels,
    }
    if data["rivals"].size:
        rows["rivals"] = data["rivals"].to_numpy()
    else:
        rows["offsets"] += np.log(np.bincount(labels))
    new = {"labels": old["labels"], "deviations": old["weights"]}
    new |= {"linear.shift": np.zeros((classes, width)), "linear.intercept": 0.0}
    return new | _moved(old, "old.", "linear.old.") | _moved(rows, "", "task.rows.")


def _shares(
    frequencies: str | list[tuple[object, float]], classes: list[object], labels: np.ndarray
) -> np.ndarray:
    if isinstance(frequencies, str):
        shares = np.bincount(labels) ** float(frequencies == "observed")
    else:
        given = {str(name): share for name, share in frequencies}
        shares = np.array([given.get(str(name), np.nan) for name in classes], float)
    return shares / shares.sum()


def _tag(backbone: str | None) -> str | None:
    if backbone is not None and backbone.lower().endswith(".nc"):
        return "<BaseNetwork>"
    return backbone and _SOURCES.get(backbone, backbone.removeprefix("timm/"))


def _arrays(saved: Saved) -> Arrays:
    return {str(name): values.to_numpy() for name, values in saved.groups["arrays"].items()}


def _moved(arrays: Mapping[str, Any], before: str, after: str) -> Arrays:
    """Those whose names start with ``before``, with ``after`` in its place."""
    return {after + k.removeprefix(before): v for k, v in arrays.items() if k.startswith(before)}
