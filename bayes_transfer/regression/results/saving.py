"""A fit as the settings and groups of a file, and back."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer import storage
from bayes_transfer.data.columns import Schema
from bayes_transfer.estimator.base import Contents
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.model.builder import Centring
from bayes_transfer.regression.model.families import registered
from bayes_transfer.regression.model.specification import Labels, Regression
from bayes_transfer.regression.preparation import Facts
from bayes_transfer.regression.results.fitted import Fitted


@dataclass(frozen=True)
class _Structure:
    regression: Regression
    centring: Centring
    held_out: np.ndarray


def contents(fitted: Fitted[object], results: dict[str, object]) -> Contents:
    """All that ``fitted`` holds, and the ``results`` that need the rows."""
    labels, rows = fitted.labels, fitted.rows
    keys = {kind: key for key, kind in registered().items()}
    fit = {
        "sites": list(labels.sites),
        "role": labels.role,
        "classes": fitted.classes,
        "named": fitted.named,
        "exposed": fitted.exposed,
        "members": [[m.name, m.weight, keys[type(m.regression.family)]] for m in fitted.members],
        "seed": fitted.seed,
        "suspects": fitted.suspects,
    }
    records = {name: getattr(fitted, name) for name in ("design", "facts", "findings")}
    records |= {f"stored/{name}": result for name, result in results.items()}
    if rows is not None:
        label = rows.label if rows.label.dtype.kind in "iuf" else np.array([*map(str, rows.label)])
        records["rows"] = replace(rows, label=label)
    groups = {name: storage.pack(record) for name, record in records.items() if record is not None}
    for i, member in enumerate(fitted.members):
        structure = _Structure(member.regression, member.centring, member.held_out)
        groups[f"members/{i}/structure"] = storage.pack(structure)
        groups |= storage.Saved.folder_of(member.idata, f"members/{i}/idata")
    own_settings, own_groups = fitted.own_contents()
    return {"fit": fit | own_settings, "schema": vars(labels.schema)}, groups | own_groups


def fitted_from[Findings](saved: storage.Saved, findings: type[Findings]) -> Fitted[Findings]:
    fit, groups, members = saved.settings["fit"], saved.groups, []
    for i, (name, weight, kind) in enumerate(fit["members"]):
        structure = storage.unpack(_Structure, groups[f"members/{i}/structure"])
        family = registered()[kind](**vars(structure.regression.family))
        parts = (
            replace(structure.regression, family=family),
            structure.centring,
            structure.held_out,
        )
        members.append(Member(name, weight, *parts, saved.tree(f"members/{i}/idata")))
    rows = {str(name): values.to_numpy() for name, values in groups.get("rows", {}).items()}
    return Fitted(
        Labels(Schema(**saved.settings["schema"]), fit["sites"], fit["role"]),
        fit["classes"],
        fit["named"],
        fit["exposed"],
        storage.unpack(Design, groups["design"]),
        storage.unpack(Facts, groups["facts"]),
        members,
        storage.unpack(findings, groups["findings"]),
        fit["seed"],
        Observations.of(**rows) if rows else None,
        fit["suspects"],
        saved.below("stored"),
    )
