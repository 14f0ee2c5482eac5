"""The experts' scores during training, and which images each wins at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from bayes_transfer.mechanisms.networks.committee import Committee
from bayes_transfer.mechanisms.training import review

# An expert holds a kind if it wins this share of it, and is idle if it holds none.
_HOLDS = 0.2


@dataclass
class Record:
    """The history of a fit, as plain lists for JSON. Saved files use these field names."""

    # The groups of images that are followed, and each expert's mean score on them over time.
    groups: list[str]
    iterations: list[int] = field(default_factory=list)
    scores: list[list[list[float]]] = field(default_factory=list)
    # Each review's iteration, expert and finding.
    findings: list[tuple[int, int, str]] = field(default_factory=list)
    # At the end: each kind's share of the images; by kind and expert, the share won; and by kind,
    # the discriminator's probability that an image is clean, before and after.
    outcome: dict[str, list] | None = None

    def follow(self, committee: Committee, probes: Sequence[Tensor], iteration: int) -> None:
        """Record each expert's mean score on each group of ``probes``."""
        active = committee.entered.any(0)
        images = torch.cat(list(probes)).to(committee.device) / 255
        scores = committee.scores(images, active.expand(len(images), -1)).sigmoid()
        means = [part.mean(0) for part in scores.split([len(probe) for probe in probes])]
        self.iterations.append(iteration)
        self.scores.append(torch.stack(means).masked_fill(~active, torch.nan).tolist())

    @torch.no_grad()
    def conclude(self, committee: Committee, panel: Sequence[Tensor], kinds: Tensor) -> None:
        """Record the `outcome`."""
        outputs = [committee.outputs(x, committee.probabilities(x).argmax(1)) for x in panel]
        self.outcome = {
            "sizes": (kinds.bincount(minlength=len(panel)) / len(kinds)).tolist(),
            "won": review.shares(committee, panel).tolist(),
            **{
                name: [committee.judge(x)[:, 0].sigmoid().mean().item() for x in images]
                for name, images in [("before", panel), ("after", outputs)]
            },
        }

    @property
    def n_experts(self) -> int:
        """Spare experts that never took part are not counted."""
        return int(np.flatnonzero(np.isfinite(self.scores).any((0, 1))).max()) + 1

    def history(self) -> xr.DataArray:
        coords = {
            "iteration": self.iterations,
            "mechanism": self.groups,
            "expert": range(self.n_experts),
        }
        return xr.DataArray(np.array(self.scores)[..., : self.n_experts], coords, name="score")

    def table(self) -> pd.DataFrame:
        if self.outcome is None:
            raise ValueError("This is the checkpoint of an unfinished fit. Resume that fit first.")
        won = np.array(self.outcome["won"])[:, : self.n_experts]
        shares = np.array(self.outcome["sizes"])[:, None] * won
        holds = (won >= _HOLDS) | (won == won.max(1, keepdims=True))
        held = [np.flatnonzero(column).tolist() for column in holds.T]
        states = ["idle", "specialised", "holds several kinds"]
        with np.errstate(invalid="ignore"):
            looks = {
                f"clean_{when}": self.outcome[when] @ shares / shares.sum(0)
                for when in ("before", "after")
            }
        return pd.DataFrame(
            {
                "status": [states[min(len(kinds), 2)] for kinds in held],
                "kinds": held,
                "share": shares.sum(0),
                **looks,
            }
        ).rename_axis("expert")
