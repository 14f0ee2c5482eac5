"""Saved fits. A checkpoint is one that also holds the optimisers and what identifies its run."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_transfer import storage
from bayes_transfer.mechanisms.committee import Committee, Layout
from bayes_transfer.mechanisms.record import Record
from bayes_transfer.mechanisms.training import Run
from bayes_transfer.runtime.tensors import to_arrays, to_tensors

KIND = "CompetingExperts"


def pack(
    parameters: dict[str, Any],
    committee: Committee,
    record: Record,
    run: Run | None = None,
    identity: dict[str, Any] | None = None,
) -> storage.Saved:
    settings = {
        "parameters": parameters,
        "layout": asdict(committee.layout),
        "record": asdict(record),
        "run": identity,
    }
    arrays = {"committee": to_arrays(committee.state_dict()), **(run.state() if run else {})}
    return storage.Saved(KIND, settings, {name: storage.pack(a) for name, a in arrays.items()})


def unpack(saved: storage.Saved) -> tuple[Committee, Record]:
    with torch.random.fork_rng(devices=[]):
        committee = Committee(Layout(**saved.settings["layout"]))
    committee.load_state_dict(to_tensors(_arrays(saved, "committee")))
    return committee.eval(), Record(**saved.settings["record"])


def read_checkpoint(path: Path, identity: dict[str, Any]) -> storage.Saved:
    """The checkpoint of the run that ``identity`` describes. A seed of None matches any."""
    saved = storage.read(path, kinds=[KIND])
    storage.check_same_run(path, saved.settings["run"], identity)
    return saved


def resume(run: Run, saved: storage.Saved) -> Record:
    run.committee.load_state_dict(to_tensors(_arrays(saved, "committee")))
    record = Record(**saved.settings["record"])
    run.resume({name: _arrays(saved, name) for name in run.state()})
    run.iteration, run.findings = record.iterations[-1], record.findings
    return record


def _arrays(saved: storage.Saved, group: str) -> dict[str, np.ndarray]:
    return storage.unpack(dict[str, np.ndarray], saved.groups[group])
