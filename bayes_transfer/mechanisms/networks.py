"""The networks of the thesis's Table A.1, and light ones at a few per cent of their cost."""

import math
from itertools import pairwise, product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The points of a tone curve.
_KNOTS = 5
# Three 3 x 3 convolutions, one of them dilated by two, reach this many pixels each way.
_RECEPTIVE_RADIUS = 4
# Training towards the identity ends at this squared error, or after this many steps.
_CLOSE_ENOUGH, _MOST_STEPS = 0.002, 500


def pose(
    degrees: float = 0, mirror: int = 1, zoom: float = 1, x: float = 0, y: float = 0
) -> Tensor:
    """The 3 x 3 matrix of a mirroring, a rotation, a zoom and a shift."""
    cos, sin = (zoom * f(math.radians(degrees)) for f in (math.cos, math.sin))
    return torch.tensor([[mirror * cos, -sin, x], [mirror * sin, cos, y], [0, 0, 1]])


# The identity, then the mirrors and quarter turns.
SQUARES = torch.stack([pose(*square) for square in product((0, 90, 180, 270), (1, -1))])
_SHIFTS = [pose(x=x, y=y) for x, y in product((-0.2, 0, 0.2), repeat=2) if x or y]
# The warps that a review tries, because gradient descent would not find them.
POSES = torch.stack([*SQUARES[1:], pose(-35), pose(35), pose(zoom=0.7), pose(zoom=1.4), *_SHIFTS])


class LightExperts(nn.Module):
    """Each expert is a tone curve, a colour mixture, a small residual network and an affine warp.

    An expert is one vector, in which zeros give the identity. A batch runs as one grouped
    convolution, with a group for each image, so its cost does not depend on the number of experts.
    """

    def __init__(self, n_experts: int, channels: int, width: int) -> None:
        super().__init__()
        # Each part's shape and scale. Adam's steps ignore scale, so this acts as a learning rate.
        self.parts = {
            "linear": ((2, 2), 1.5),
            "shift": ((2, 1), 5.0),
            "tone": ((channels, _KNOTS), 10.0),
            "mixture": ((channels, channels), 5.0),
            "weight1": ((width, channels, 3, 3), 20 / math.sqrt(channels)),
            "bias1": ((width,), 10.0),
            "weight2": ((width, width, 3, 3), 20 / math.sqrt(width)),
            "bias2": ((width,), 10.0),
            "weight3": ((channels, width, 3, 3), 12 / width),
        }
        self.sizes = [math.prod(shape) for shape, _ in self.parts.values()]
        self.members = nn.ParameterList(torch.zeros(sum(self.sizes)) for _ in range(n_experts))
        # Each expert's base warp, which a review sets. Training learns a penalised change to it.
        self.register_buffer("poses", torch.eye(3).repeat(n_experts, 1, 1))
        # The colour that a warp brings in at the edge.
        self.register_buffer("background", torch.zeros(channels, 1, 1))

    def parameters_of(self, expert: int) -> list[Tensor]:
        return [self.members[expert]]

    @torch.no_grad()
    def restart(self, expert: int, identity_on: Tensor | None) -> None:
        """Draw an expert afresh: close to the identity if images are given, or else far from it."""
        pieces = []
        for name, (shape, unit) in self.parts.items():
            spread = 1 / math.sqrt(math.prod(shape[1:])) if name.startswith("weight") else 0.3
            if identity_on is not None and name not in ("weight1", "weight2", "bias1"):
                spread *= 0.03
            pieces.append(torch.randn(math.prod(shape)) * spread / unit)
        self.members[expert].copy_(torch.cat(pieces))
        self.poses[expert] = torch.eye(3)

    @torch.no_grad()
    def warp_of(self, expert: int) -> Tensor:
        who = torch.tensor([expert])
        return self._warps(self._unpack(who), who)[0]

    @torch.no_grad()
    def copy(self, source: int, target: int, warp: Tensor) -> None:
        """Make ``target`` like ``source``, but with this ``warp``."""
        self.members[target].copy_(self.members[source])
        self.members[target][: sum(self.sizes[:2])] = 0
        self.poses[target] = warp

    def forward(self, images: Tensor, experts: Tensor) -> Tensor:
        """Each image through its own expert."""
        p = self._unpack(experts)
        return self.warp(_recolour(images, p, _detail(images, p)), self._warps(p, experts))

    def everyone(self, images: Tensor, experts: Tensor) -> Tensor:
        """Every image through each of ``experts``, with a group for each: (image, expert, ...)."""
        p, copies = self._unpack(experts), images[:, None].expand(-1, len(experts), -1, -1, -1)
        unwarped = _recolour(copies, p, _detail(copies, p))
        warps = self._warps(p, experts)
        return self.warp(unwarped.transpose(0, 1), warps).transpose(0, 1)

    def unwarped(self, images: Tensor, experts: Tensor) -> Tensor:
        p = self._unpack(experts)
        return _recolour(images, p, _detail(images, p))

    def with_cost(self, images: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and a penalty for changing each image more than necessary.

        Many maps give outputs that look clean. The penalty favours the one nearest the identity,
        which keeps the content, and fixes the parameters that the discriminator leaves free.
        """
        p = self._unpack(experts)
        detail = _detail(images, p)
        unwarped = _recolour(images, p, detail)
        before, after = (z.flatten(1) - z.mean((1, 2, 3))[:, None] for z in (images, unwarped))
        cost = (
            2 * (1 - F.cosine_similarity(before, after, eps=1e-2).square())
            + 0.5 * detail.abs().mean((1, 2, 3))
            + 0.3 * p["linear"].abs().sum((1, 2))
            + 0.1 * p["shift"].abs().sum((1, 2))
        )
        return self.warp(unwarped, self._warps(p, experts)), cost

    def warp(self, images: Tensor, warps: Tensor) -> Tensor:
        """Apply a 3 x 3 warp to each entry of the first axis. It maps output to input positions."""
        planes = (images - self.background).flatten(1, -3)
        grid = F.affine_grid(warps[:, :2], list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, align_corners=False).view(images.shape) + self.background

    def _unpack(self, experts: Tensor) -> dict[str, Tensor]:
        # Experts that are not named stay out of the graph, so the optimiser passes over them.
        named, rows = experts.unique(return_inverse=True)
        vectors = torch.stack([self.members[k] for k in named.tolist()])[rows]
        pieces = zip(self.parts.items(), vectors.split(self.sizes, dim=1), strict=True)
        return {name: unit * piece.reshape(-1, *shape) for (name, (shape, unit)), piece in pieces}

    def _warps(self, p: dict[str, Tensor], experts: Tensor) -> Tensor:
        change = F.pad(torch.cat([p["linear"], p["shift"]], dim=2), (0, 0, 0, 1))
        return self.poses[experts] @ (torch.eye(3, device=change.device) + change)


def light_discriminator(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Strided convolutions, until at most 6 pixels are left on the longer side."""
    before, *sides = shape
    layers: list[nn.Module] = []
    while max(sides) > 6 or len(layers) < 4:
        after = min(16 * 2 ** (len(layers) // 2), 64)
        halved = [side > 2 for side in sides]
        kernel, stride = ([a if yes else b for yes in halved] for a, b in [(4, 3), (2, 1)])
        layers += [nn.Conv2d(before, after, kernel, stride, 1), nn.LeakyReLU(0.2, inplace=True)]
        nn.init.kaiming_normal_(layers[-2].weight, 0.2)
        before, sides = after, [side // step for side, step in zip(sides, stride, strict=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(before * math.prod(sides), outputs))


def _detail(x: Tensor, p: dict[str, Tensor]) -> Tensor:
    """The residual network's output, which is added to the image."""
    weights = [p[f"weight{layer}"].flatten(0, 1) for layer in (1, 2, 3)]
    groups, channels, *sides = x.shape[-4:]
    z = F.pad(
        x.reshape(-1, groups * channels, *sides) - 0.5, [_RECEPTIVE_RADIUS] * 4, mode="replicate"
    )
    z = z.contiguous(memory_format=torch.channels_last)
    z = F.conv2d(z, weights[0], p["bias1"].flatten(), groups=groups).relu_()
    z = F.conv2d(z, weights[1], p["bias2"].flatten(), groups=groups, dilation=2).relu_()
    return F.conv2d(z, weights[2], groups=groups).reshape(x.shape)


def _recolour(x: Tensor, p: dict[str, Tensor], detail: Tensor) -> Tensor:
    """Apply the piecewise linear tone curve and the colour mixture, and add ``detail``."""
    level = x * (_KNOTS - 1)
    below = level.floor().clamp(0, _KNOTS - 2)
    knots, index = p["tone"].expand(*x.shape[:-2], -1), below.long().flatten(-2)
    low, high = (knots.gather(-1, index + step).view(x.shape) for step in (0, 1))
    y = x + low.lerp(high, level - below) + detail
    if x.shape[-3] > 1:
        colour = (x - x.mean(-3, keepdim=True)).flatten(-2)
        y = y + (p["mixture"] @ colour).view(x.shape)
    return _Clip.apply(y)


class _Clip(torch.autograd.Function):
    """Clips to [0, 1], but passes back every gradient that would bring a value back inside."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, values: Tensor) -> Tensor:
        clipped = values.clamp(0, 1)
        context.save_for_backward(values - clipped)
        return clipped

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, gradient: Tensor) -> Tensor:
        return gradient * (context.saved_tensors[0] * gradient >= 0)


class ThesisExperts(nn.Module):
    """Each expert is five 3 x 3 convolutions, with batch normalisation and ELU between them."""

    def __init__(self, n_experts: int, channels: int, width: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(_thesis_expert(channels, width) for _ in range(n_experts))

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


def thesis_discriminator(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The last sigmoid is left to the loss. Larger images are pooled down to the thesis's size."""
    layers: list[nn.Module] = []
    for widths in [(shape[0], 16, 16, 16), (16, 32, 32), (32, 64, 64)]:
        for before, after in pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ELU()]
        layers.append(nn.AvgPool2d(2))
    dense = [nn.Flatten(), nn.Linear(1024, 1024), nn.ELU(), nn.Linear(1024, outputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), *dense)


def _thesis_expert(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before in (channels, width, width, width):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv2d(width, channels, 3, padding=1), nn.Sigmoid())
