"""Algorithm 3: its steps, a run of them with its reviews, and the record of that run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from torch.nn import functional as F

from bayes_transfer.mechanisms import review
from bayes_transfer.mechanisms.committee import Committee, Layout
from bayes_transfer.mechanisms.kinds import Standardised, find_kinds
from bayes_transfer.mechanisms.networks import POSES
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import seeded

# How many images of each set are used for clustering, and how many of each kind in a review.
_MEASURED, _PANEL = 4000, 64
# As shares of the run: when experts stop competing for all kinds, and when later reviews happen.
_OPEN, _REVIEWS = 0.06, (0.2, 0.32, 0.45, 0.6, 0.8)
# The experts that are kept in reserve, for reviews to bring in.
_SPARE = 8
# An expert holds a kind if it wins this share of it, and is idle if it holds none.
_HOLDS = 0.2


class Competition:
    """A committee's optimisers, and each architecture's step, in which only the winners learn."""

    def __init__(self, committee: Committee, learning_rate: float) -> None:
        self.committee, self.learning_rate = committee, learning_rate
        betas = (0.9, 0.999) if committee.layout.architecture == "thesis" else (0.5, 0.99)
        self.optimisers = {
            name: torch.optim.Adam(getattr(committee, name).parameters(), learning_rate, betas)
            for name in ("experts", "discriminator")
        }

    def thesis_step(self, clean: Tensor, distorted: Tensor, entered: Tensor) -> Tensor:
        """Lines 6 to 9 of Algorithm 3. ``entered`` is (image, expert). Gives the winners' losses.

        Every output is a negative example for the discriminator, and batch normalisation ties the
        outputs of an expert together, so all of them need a backward pass.
        """
        committee = self.committee
        rows, experts = entered.nonzero().T
        outputs = committee.experts(distorted[rows], experts)
        real, fake = committee.judge(clean)[:, 0], committee.judge(outputs.detach())[:, 0]
        scores = fake.new_full(entered.shape, -math.inf).index_put((rows, experts), fake.detach())
        chosen = scores.argmax(1)[rows] == experts
        losses = F.softplus(-committee.judge(outputs[chosen])[:, 0])
        self._update(losses, experts[chosen], F.softplus(-real).mean() + F.softplus(fake).mean())
        return losses.detach()

    def light_step(
        self, clean: Tensor, distorted: Tensor, entered: Tensor, kinds: Tensor | None, noise: float
    ) -> Tensor:
        """A cheaper `thesis_step`, in which only the winners and a few losers are used to learn.

        With ``kinds``, each output must also satisfy the discriminator of its own kind, and the
        discriminator learns to reject clean images in the poses that a review tries.
        """
        committee, n = self.committee, len(distorted)
        contested = entered & (entered.sum(1, keepdim=True) > 1)
        scores = committee.scores(distorted, contested).clamp(min=-1e30)
        winners = scores.masked_fill(~entered, -math.inf).argmax(1)
        outputs, costs = committee.experts.with_cost(distorted, winners)

        with torch.no_grad():
            others = committee.entered.any(0).float().multinomial(n, replacement=True)
            if kinds is None:
                losers = committee.experts(distorted[: n // 2 + 1], others[: n // 2 + 1])
            else:
                losers = committee.experts(distorted[: n // 8 + 1], others[: n // 8 + 1])
                poses = POSES[torch.randint(len(POSES), (n // 2 + 1,))].to(clean.device)
                losers = torch.cat([losers, committee.experts.warp(clean[: n // 2 + 1], poses)])
        won, rest = (
            committee.judge(images, noise * torch.randn_like(images))
            for images in (outputs, torch.cat([clean, losers]))
        )
        real, lost = rest.split([len(clean), len(losers)])

        losses = F.softplus(-won[:, 0])
        fakes = torch.cat([won[:, 0], lost[:, 0]])
        discriminator_loss = F.softplus(-real[:, 0]).mean() + F.softplus(fakes).mean()
        if kinds is not None:
            own = won.gather(1, 1 + kinds[:, None])[:, 0]
            losses = (losses + F.softplus(-own)) / 2
            discriminator_loss += F.softplus(-real[:, 1 + kinds]).mean() + F.softplus(own).mean()
        self._update(losses + costs, winners, discriminator_loss)
        return losses.detach()

    def _update(self, losses: Tensor, winners: Tensor, discriminator_loss: Tensor) -> None:
        if not (losses.max() + discriminator_loss).item() < 1e4:
            raise ValueError(
                f"The loss diverged at learning_rate={self.learning_rate:g}. "
                "Fit again with a lower one."
            )
        committee = self.committee
        learners = [committee.experts.parameters_of(k) for k in winners.unique().tolist()]
        discriminator_loss.backward(
            inputs=list(committee.discriminator.parameters()), retain_graph=True
        )
        losses.mean().backward(inputs=[parameter for group in learners for parameter in group])
        for optimiser in self.optimisers.values():
            optimiser.step()
            optimiser.zero_grad()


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
        # What a checkpoint holds, by group.
        sampling = {"losses": self.losses}
        self.parts = {"committee": committee, **self.competition.optimisers, "sampling": sampling}

    def start(self, progressbar: bool = False) -> None:
        """Lines 1 and 2 of Algorithm 3."""
        with seeded([self.seed, 1], self.committee.device):
            for expert in progress(range(self.n_starting), "Starting", "expert", progressbar):
                self._restart(expert)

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
                shares = {"experts": warm * (left + 0.01), "discriminator": min(1, 3 * left + 0.05)}
                for name, optimiser in self.competition.optimisers.items():
                    optimiser.param_groups[0]["lr"] = shares[name] * settings.learning_rate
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
            # An expert that starts again must lose the optimiser's moments.
            for parameter in committee.experts.parameters_of(expert):
                self.competition.optimisers["experts"].state.pop(parameter, None)
            self.findings.append((self.iteration, expert, finding))

    def _restart(self, expert: int) -> None:
        identity_on = self.distorted if self.settings.identity_start else None
        self.committee.experts.restart(expert, identity_on)

    def _at(self, share: float) -> int:
        return int(share * self.settings.n_iterations)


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
