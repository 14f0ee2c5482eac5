"""A training run: its start, its iterations and reviews, and the state that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bayes_transfer.mechanisms.networks.committee import Committee, Layout
from bayes_transfer.mechanisms.networks.kinds import find_kinds
from bayes_transfer.mechanisms.networks.measures import Standardised
from bayes_transfer.mechanisms.training import review
from bayes_transfer.mechanisms.training.competition import Competition
from bayes_transfer.runtime.tensors import seeded
from bayes_transfer.storage.checkpoints import Stateful

# How many images of each set are used for clustering, and how many of each kind in a review.
_MEASURED, _PANEL = 4000, 64
# As shares of the run: when experts stop competing for all kinds, and when later reviews happen.
_OPEN, _REVIEWS = 0.06, (0.2, 0.32, 0.45, 0.6, 0.8)
# The experts that are kept in reserve, for reviews to bring in.
_SPARE = 8


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters, checked and with their defaults filled in."""

    n_experts: int | None
    architecture: str
    width: int
    n_iterations: int
    batch_size: int
    learning_rate: float
    identity_start: bool
    recover: bool


class Run:
    """``clean`` and ``distorted`` are uint8 (image, channel, row, column), in random order."""

    def __init__(
        self, clean: Tensor, distorted: Tensor, settings: Settings, seed: int, device: torch.device
    ) -> None:
        self.clean, self.distorted, self.settings, self.seed = clean, distorted, settings, seed
        self.light = settings.architecture == "light"
        self.iteration, self.findings = 0, list[tuple[int, int, str]]()

        measures = Standardised(clean.shape[1])
        measures.fit(clean[:_MEASURED])
        points = torch.cat([measures(batch / 255) for batch in distorted.split(256)])
        sample = points[:_MEASURED].double().numpy()
        found = find_kinds(sample, seed % 2**32)
        n_kinds = int(found.max()) + 1
        self.n_starting = settings.n_experts or n_kinds
        spare = _SPARE if settings.n_experts is None and settings.recover and self.light else 0
        sizes = (*clean.shape[1:], settings.width, self.n_starting + spare, n_kinds)
        # The discriminator overfits few clean images sooner, so its inputs get more noise.
        self.noise = float(np.clip(0.2 * (2000 / len(clean)) ** 0.3, 0.2, 0.6))

        with seeded([seed, 0]):
            self.committee = committee = Committee(Layout(settings.architecture, *sizes))
            committee.measures = measures
            committee.kinds.fit(sample, found)
            committee.entered[:, self.n_starting :] = False
            self.kinds = committee.kinds(points).argmax(1)
            if self.light:
                self._take_levels(clean[:1000] / 255)
        committee.to(device)
        self.competition = Competition(committee, settings.learning_rate)
        self.panel = [distorted[: len(found)][found == kind][:_PANEL] for kind in range(n_kinds)]
        # A moving average of each kind's loss. Kinds with a higher one are sampled more often.
        self.losses = torch.full((n_kinds,), 0.7)

    def start(self) -> Iterator[int]:
        """Lines 1 and 2 of Algorithm 3. Yields each expert when it is ready."""
        with seeded([self.seed, 1], self.committee.device):
            for expert in range(self.n_starting):
                self._restart(expert)
                yield expert

    def step(self) -> None:
        committee, settings = self.committee, self.settings
        with seeded([self.seed, self.iteration + 2], committee.device):
            if settings.recover:
                self._review()
            committee.train()
            guided = settings.recover and self.iteration >= self._at(_OPEN)
            need = self.losses.clamp(0.5, 1.5)[self.kinds] ** (3 if guided else 0)
            rows = need.multinomial(settings.batch_size, replacement=True)
            clean = self.clean[torch.randint(len(self.clean), (settings.batch_size,))]
            clean, distorted = (x.to(committee.device) / 255 for x in (clean, self.distorted[rows]))
            kinds = self.kinds[rows].to(committee.device)
            entered = committee.entered[kinds]
            if self.light:
                left = 1 - self.iteration / settings.n_iterations
                warm = min(1, (self.iteration + 1) / 20)
                self.competition.scale_learning_rates(warm * (left + 0.01), min(1, 3 * left + 0.05))
                noise = max(self.noise, 0.4 * left)
                own = kinds if settings.recover else None
                losses = self.competition.light_step(clean, distorted, entered, own, noise)
            else:
                losses = self.competition.thesis_step(clean, distorted, entered)
            committee.eval()
        excess = losses.cpu() - self.losses[self.kinds[rows]]
        self.losses.index_add_(0, self.kinds[rows], excess, alpha=0.6 / settings.batch_size)
        self.iteration += 1

    def panel_images(self) -> list[Tensor]:
        return [images.to(self.committee.device) / 255 for images in self.panel]

    def parts(self) -> dict[str, Stateful]:
        """What a checkpoint holds, by group."""
        sampling = {"losses": self.losses}
        return {"committee": self.committee, **self.competition.optimisers, "sampling": sampling}

    def _take_levels(self, clean: Tensor) -> None:
        """Set the discriminator's input scaling and the warps' background from clean images."""
        committee = self.committee
        committee.level.copy_(clean.mean())
        committee.contrast.copy_(2 * clean.std().clamp(min=0.02))
        committee.noise.normal_(0, self.noise)
        edge = torch.cat([clean[:, :, [0, -1]].flatten(2), clean[..., [0, -1]].flatten(2)], dim=2)
        committee.experts.background.copy_(edge.mean((0, 2))[:, None, None])

    def _review(self) -> None:
        committee, findings = self.committee.eval(), []
        if self.iteration == self._at(_OPEN):
            findings = review.assign_kinds(committee, self.panel_images())
            for expert, _ in findings:
                self._restart(expert)
            shifted = review.shifted(committee, self.panel_images()) if self.light else ()
            for expert, warp in shifted:
                self._restart(expert)
                committee.experts.poses[expert] = warp
                findings.append((expert, "has images that lie off centre; starts from that shift"))
        elif self.light and self.iteration in map(self._at, _REVIEWS):
            panel = self.panel_images()
            pace = self.settings.batch_size / len(self.clean)
            findings = list(review.retire(committee, panel, pace * self._at(_REVIEWS[0])))
            if self.iteration < self._at(_REVIEWS[-1]):
                passes = pace * self.iteration
                findings += review.challenge(committee, panel, self.clean[:_MEASURED], passes)
        for expert, finding in findings:
            self.competition.forget(expert)
            self.findings.append((self.iteration, expert, finding))

    def _restart(self, expert: int) -> None:
        identity_on = self.distorted if self.settings.identity_start else None
        self.committee.experts.restart(expert, identity_on)

    def _at(self, share: float) -> int:
        return int(share * self.settings.n_iterations)
