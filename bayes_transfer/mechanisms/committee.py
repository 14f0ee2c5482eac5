"""All that a fit learns: the experts, the discriminator that scores them, and the kinds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bayes_transfer.mechanisms import networks
from bayes_transfer.mechanisms.kinds import Kinds, Standardised, log_student

# Each architecture's experts, its discriminator, and its default width and number of iterations.
ARCHITECTURES: dict[str, tuple[Callable[..., nn.Module], Callable[..., nn.Module], int, int]] = {
    "light": (networks.LightExperts, networks.light_discriminator, 8, 800),
    "thesis": (networks.ThesisExperts, networks.thesis_discriminator, 32, 2000),
}
# Outside training, a batch holds about this many pixels, which bounds the memory.
_PIXELS_AT_ONCE = 2**17
# The chains of experts that a search keeps for each image.
BEAM = 6
# Each further expert must raise the log score by this much, so that a clean image is left alone.
_STEP_COST = 2.0


@dataclass(frozen=True)
class Layout:
    """The sizes that determine a committee's arrays. Saved files use these field names."""

    architecture: str
    channels: int
    rows: int
    columns: int
    width: int
    n_experts: int
    n_kinds: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.rows, self.columns


def try_backward(architecture: str, device: torch.device) -> None:
    """Run one small expert forwards and backwards, which fails if the device lacks an operation."""
    expert = ARCHITECTURES[architecture][0](1, 1, 2).to(device)
    images = torch.zeros(2, 1, 8, 8, device=device)
    expert(images, torch.zeros(2, dtype=torch.long, device=device)).sum().backward()


class Committee(nn.Module):
    """An image is assigned to a cluster, called its kind, and that kind's experts compete for it.

    ``entered`` (kind, expert) says which experts compete for each kind.

    The discriminator's first output tells clean images from all experts' outputs. Each further one
    tells them from the outputs for one kind, so that the faults of two kinds cannot cancel.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        experts, discriminator, *_ = ARCHITECTURES[layout.architecture]
        self.layout = layout
        self.experts = experts(layout.n_experts, layout.channels, layout.width)
        self.discriminator = discriminator(layout.shape, 1 + layout.n_kinds)
        self.measures = Standardised(layout.channels)
        self.kinds = Kinds(layout.n_kinds, self.measures.size)
        self.register_buffer("entered", torch.ones(layout.n_kinds, layout.n_experts, dtype=bool))
        # The discriminator sees (image - level) / contrast + noise. Outside training the noise is
        # one fixed pattern, so that an image always gets the same answer.
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("noise", torch.zeros(layout.shape))
        for network in (self.experts, self.discriminator):
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)

    @property
    def device(self) -> torch.device:
        return self.noise.device

    @property
    def at_once(self) -> int:
        return max(1, _PIXELS_AT_ONCE // (self.layout.rows * self.layout.columns))

    def judge(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """The discriminator's log odds that images are clean: (image, 1 + kind)."""
        noise = self.noise if noise is None else noise
        return self.discriminator((images - self.level) / self.contrast + noise)

    @torch.no_grad()
    def outputs(self, images: Tensor, experts: Tensor) -> Tensor:
        """Each image through its own expert, in bounded memory."""
        batches = zip(images.split(self.at_once), experts.split(self.at_once), strict=True)
        return torch.cat([self.experts(*batch) for batch in batches])

    @torch.no_grad()
    def scores(self, images: Tensor, wanted: Tensor) -> Tensor:
        """The discriminator's log odds for each (image, expert), or -inf where not ``wanted``."""
        scores = torch.full(wanted.shape, -math.inf, device=self.device)
        patterns, pattern_of = wanted.cpu().unique(dim=0, return_inverse=True)
        for index, pattern in enumerate(patterns):
            if len(experts := pattern.nonzero()[:, 0].to(self.device)):
                entrants = (pattern_of == index).nonzero()[:, 0].to(self.device)
                for rows in entrants.split(max(1, self.at_once // len(experts))):
                    outputs = self.experts.everyone(images[rows], experts).flatten(0, 1)
                    scores[rows[:, None], experts] = self.judge(outputs)[:, 0].view(len(rows), -1)
        return scores

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """(image, expert): each kind's probability, split among its experts by their odds."""
        kinds = self.kinds(self.measures(images))
        kinds *= kinds > 1e-6
        contested = kinds * (self.entered.sum(1) > 1)
        scores = self.scores(images, contested @ self.entered.float() > 0).clamp(min=-1e30)
        shares = scores[:, None].masked_fill(~self.entered, -math.inf).softmax(2)
        return torch.einsum("nk,nke->ne", kinds / kinds.sum(1, keepdim=True), shares)

    @torch.no_grad()
    def best_chain(self, images: Tensor, steps: int) -> Tensor:
        """The cleanest result of each image, by a beam search over up to ``steps`` experts in turn.

        The discriminator has seen only single mechanisms, so a result must also have the measures
        of a clean image.
        """
        experts = self.entered.any(0).nonzero()[:, 0]
        everyone = torch.arange(len(images), device=images.device)
        best, best_score, beam = images, self._cleanness(images), images[:, None]
        for step in range(1, steps + 1):
            outputs = self.experts.everyone(beam.flatten(0, 1), experts).flatten(0, 1).clamp(0, 1)
            scores = self._cleanness(outputs).view(len(images), -1) - step * _STEP_COST
            scores, kept = scores.topk(min(BEAM, scores.shape[1]))
            beam = outputs.unflatten(0, (len(images), -1))[everyone[:, None], kept]
            better = scores[:, 0] > best_score
            best = torch.where(better[:, None, None, None], beam[:, 0], best)
            best_score = best_score.maximum(scores[:, 0])
        return best

    def _cleanness(self, images: Tensor) -> Tensor:
        return self.judge(images)[:, 0] + log_student(self.measures(images))
