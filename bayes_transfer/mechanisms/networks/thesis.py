"""The networks of the thesis's Table A.1."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Training towards the identity ends at this squared error, or after this many steps.
_CLOSE_ENOUGH, _MOST_STEPS = 0.002, 500


class ThesisExperts(nn.Module):
    """Each expert is five 3 x 3 convolutions, with batch normalisation and ELU between them."""

    def __init__(self, n_experts: int, channels: int, width: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(_expert(channels, width) for _ in range(n_experts))

    def parameters_of(self, expert: int) -> list[Tensor]:
        return list(self.members[expert].parameters())

    @torch.enable_grad()
    def restart(self, expert: int, identity_on: Tensor | None) -> None:
        """Draw an expert afresh, and train it to copy the uint8 images ``identity_on``, if any."""
        network = self.members[expert].train()
        for layer in network:
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
        if identity_on is None:
            return
        optimiser = torch.optim.Adam(network.parameters())
        for rows in torch.randint(len(identity_on), (_MOST_STEPS, 32)):
            images = identity_on[rows].to(network[0].weight.device) / 255
            error = F.mse_loss(network(images), images)
            if error < _CLOSE_ENOUGH:
                break
            error.backward()
            optimiser.step()
            optimiser.zero_grad()

    def forward(self, images: Tensor, experts: Tensor) -> Tensor:
        """Each image through its own expert, which normalises over all that it is given."""
        outputs = torch.empty_like(images)
        for expert in experts.unique().tolist():
            outputs[experts == expert] = self.members[expert](images[experts == expert])
        return outputs

    def everyone(self, images: Tensor, experts: Tensor) -> Tensor:
        """Every image through each of ``experts``: (image, expert, ...)."""
        return torch.stack([self.members[expert](images) for expert in experts.tolist()], dim=1)


def discriminator(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The last sigmoid is left to the loss. Larger images are pooled down to the thesis's size."""
    layers: list[nn.Module] = []
    for widths in [(shape[0], 16, 16, 16), (16, 32, 32), (32, 64, 64)]:
        for before, after in pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ELU()]
        layers.append(nn.AvgPool2d(2))
    dense = [nn.Flatten(), nn.Linear(1024, 1024), nn.ELU(), nn.Linear(1024, outputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), *dense)


def _expert(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before in (channels, width, width, width):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv2d(width, channels, 3, padding=1), nn.Sigmoid())
