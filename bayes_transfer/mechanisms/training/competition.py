"""One iteration of Algorithm 3: the experts compete, and only the winners learn."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from bayes_transfer.mechanisms.networks.committee import Committee
from bayes_transfer.mechanisms.training import poses


class Competition:
    """A committee's optimisers, and the training step of each architecture."""

    def __init__(self, committee: Committee, learning_rate: float) -> None:
        self.committee, self.learning_rate = committee, learning_rate
        betas = (0.9, 0.999) if committee.layout.architecture == "thesis" else (0.5, 0.99)
        self.optimisers = {
            name: torch.optim.Adam(getattr(committee, name).parameters(), learning_rate, betas)
            for name in ("experts", "discriminator")
        }

    def forget(self, expert: int) -> None:
        """Clear the optimiser's moments for an expert that starts again."""
        for parameter in self.committee.experts.parameters_of(expert):
            self.optimisers["experts"].state.pop(parameter, None)

    def scale_learning_rates(self, experts: float, discriminator: float) -> None:
        """Set each learning rate, as a share of the full one."""
        self.optimisers["experts"].param_groups[0]["lr"] = experts * self.learning_rate
        self.optimisers["discriminator"].param_groups[0]["lr"] = discriminator * self.learning_rate

    def thesis_step(self, clean: Tensor, distorted: Tensor, entered: Tensor) -> Tensor:
        """Lines 6 to 9 of Algorithm 3. ``entered`` is (image, expert). Gives the winners' losses.

        Every output is a negative example for the discriminator, and batch normalisation ties the
        outputs of an expert together, so all of them need a backward pass.
        """
        committee = self.committee
        rows, experts = entered.nonzero().T
        outputs = committee.experts(distorted[rows], experts)
        real, fake = committee.judge(clean)[:, 0], committee.judge(outputs.detach())[:, 0]
        chosen = _best(fake.detach(), rows, experts, entered.shape)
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
                posed = poses.at_random(committee.experts, clean[: n // 2 + 1])
                losers = torch.cat([losers, posed])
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


def _best(scores: Tensor, rows: Tensor, experts: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Whether each (row, expert) pair has the highest score of its row."""
    table = scores.new_full(shape, -math.inf).index_put((rows, experts), scores)
    return table.argmax(1)[rows] == experts
