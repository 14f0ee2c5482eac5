"""Reviews during training, which reassign experts that are idle or hold several mechanisms.

They use no labels. Every function takes a ``panel``: for each kind, a sample of its images, on the
scale 0 to 1.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from bayes_transfer.mechanisms import networks
from bayes_transfer.mechanisms.committee import Committee
from bayes_transfer.mechanisms.kinds import Appearance

# The gain in a kind's mean log odds that an expert needs to join its rivals, and to stay with them.
_TO_JOIN, _TO_STAY = 0.15, 0.08
# To join, it must also close this share of the gap to clean images, as poor outputs gain by chance.
_OF_SHORTFALL = 0.3
_STANDARD_ERRORS = 2.5
# After this many passes the discriminator has overfitted the clean images, and every pose wins some
# images by chance. A rival must then be better on its whole kind, and not only on a part.
_PASSES_TO_OVERFIT = 3


def shares(committee: Committee, panel: Sequence[Tensor]) -> np.ndarray:
    """(kind, expert): the share of each kind's images that each expert wins."""
    winners = [committee.probabilities(images).argmax(1).numpy(force=True) for images in panel]
    n_experts = committee.layout.n_experts
    return np.array([np.bincount(won, minlength=n_experts) / len(won) for won in winners])


def assign_kinds(committee: Committee, panel: Sequence[Tensor]) -> list[tuple[int, str]]:
    """End the open competition: give each kind its own expert, as far as there are enough.

    An expert that alone won a kind keeps it. Returns those that must start again, and why.
    """
    won = shares(committee, panel)
    leaders = won.argmax(1)
    kinds, experts = linear_sum_assignment(won, maximize=True)
    owners = leaders.copy()
    owners[kinds] = experts
    committee.entered.copy_(torch.eye(won.shape[1], dtype=bool)[owners])
    findings = []
    for kind, expert in zip(kinds.tolist(), experts.tolist(), strict=True):
        held = np.flatnonzero(leaders == expert).tolist()
        if held != [kind]:
            state = f"held kinds {', '.join(map(str, held))}" if held else "led in no kind"
            findings.append((expert, f"{state}; starts again on kind {kind}"))
    return findings


def shifted(committee: Committee, panel: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Each expert whose only kind is a shift of the clean images, and the warp that undoes it.

    Without this start, the expert's convolutions may imitate the shift before its warp learns it.
    """
    for images, entered in zip(panel, committee.entered, strict=True):
        expert, (ink, clean_ink) = int(entered.int().argmax()), committee.measures.ink(images)
        shift, growth = (ink - clean_ink).split(2)
        if committee.entered[:, expert].sum() == 1 and shift.norm() > 0.1 and growth.norm() < 0.25:
            yield expert, networks.pose(x=shift[0].item(), y=shift[1].item())


def retire(
    committee: Committee, panel: Sequence[Tensor], passes: float
) -> Iterator[tuple[int, str]]:
    """Withdraw, from each kind, the rivals that add too little to the others.

    ``passes`` is that of the first `challenge`. If the discriminator had overfitted by then, the
    rivals' gains are not trusted, and only the best expert stays.
    """
    for kind, images in enumerate(panel):
        entered = committee.entered[kind]
        if entered.sum() < 2:
            continue
        scores = committee.scores(images, entered.expand(len(images), -1))
        while entered.sum() > 1:
            # Log odds are capped at zero, since an output cannot be better than a clean image.
            best, second = scores.topk(2).values.clamp(max=0).T
            worth = scores.new_zeros(len(entered)).index_add(0, scores.argmax(1), best - second)
            least, expert = worth.masked_fill(~entered, torch.inf).min(0)
            if passes <= _PASSES_TO_OVERFIT and least / len(images) >= _TO_STAY:
                break
            entered[expert], scores[:, expert] = False, -torch.inf
            yield int(expert), f"added little to its rivals for kind {kind}; is now idle"


@torch.no_grad()
def challenge(
    committee: Committee, panel: Sequence[Tensor], clean: Tensor, passes: float
) -> Iterator[tuple[int, str]]:
    """Enter an idle expert for a kind if the leader, in another pose, would do much better on it.

    This finds mechanisms that gradients never reach or the measures cannot tell apart, such as a
    mirror image. But any pose helps some images by chance, as a turn helps slanted digits. So it
    must improve the outputs' `Appearance` clearly more than it does held-out ``clean`` images'.
    ``passes`` is how many times the discriminator has seen each clean image.
    """
    experts, appearance = committee.experts, Appearance(clean[::2])
    sample = clean[1::2][:256].to(committee.device) / 255
    controls, _ = _candidates(torch.eye(3).to(sample), *torch.zeros(2, 2).to(sample))
    by_chance = torch.stack([appearance(experts.warp(sample[None], w[None])[0]) for w in controls])
    by_chance = (by_chance - appearance(sample)).relu().mean(1)
    floor = 0 if passes <= _PASSES_TO_OVERFIT else -torch.inf
    idle = (~committee.entered.any(0)).nonzero()[:, 0].tolist()
    for kind, images in enumerate(panel):
        scores = committee.scores(images, committee.entered[kind].expand(len(images), -1))
        best, winners = scores.max(1).values.clamp(max=0), scores.argmax(1)
        leader = int(winners.cpu().mode().values)
        plain = experts.unwarped(images, torch.full_like(winners, leader))
        ink, clean_ink = committee.measures.ink(plain)
        warps, handicaps = _candidates(experts.warp_of(leader), ink[:2], clean_ink[:2])
        posed = (experts.warp(plain[None], warp[None])[0] for warp in warps)
        judged = [(committee.judge(x)[:, 0].clamp(max=0), appearance(x)) for x in posed]
        tried, looks = map(torch.stack, zip(*judged, strict=True))
        present = appearance(committee.outputs(images, winners))
        while idle:
            better = (looks - present).relu()
            margin = _STANDARD_ERRORS * better.std(1) / len(images) ** 0.5
            agreed = better.mean(1) > by_chance + margin
            gain = (tried - best).clamp(min=floor).mean(1) * agreed
            pose = (gain * handicaps).argmax()
            if gain[pose] < max(_TO_JOIN, -_OF_SHORTFALL * best.mean()):
                break
            expert, present = idle.pop(0), looks[pose].where(tried[pose] > best, present)
            best = best.maximum(tried[pose])
            experts.copy(leader, expert, warps[pose])
            committee.entered[kind, expert] = True
            yield expert, f"was idle; now competes with expert {leader} for kind {kind}"


def _candidates(warp: Tensor, ink: Tensor, clean_ink: Tensor) -> tuple[Tensor, Tensor]:
    """Warps to try in place of ``warp``, and a weight for the gain of each.

    They are ``warp`` with each of the `POSES`, and each of the `SQUARES` with the shift that
    brings the centre of the ``ink`` to its place in clean images. Symmetric content can make a
    mirror or a quarter turn look nearly right, so these must gain more than the others.
    """
    centred = networks.SQUARES.to(warp.device, copy=True)
    centred[:, :2, 2] = ink - centred[:, :2, :2] @ clean_ink
    warps = torch.cat([warp @ networks.POSES.to(warp.device), centred])
    upright = (warps[:, 0, 0] > 0.4) & (warps[:, 1, 1] > 0.4)
    return warps, torch.where(upright, 1.0, 0.7)
