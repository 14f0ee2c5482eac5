"""Without labels: find the experts that are idle or hold several mechanisms, and put that right.

Every function takes a ``panel``: for each kind, some of its images, on the scale 0 to 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from bayes_transfer.mechanisms import poses
from bayes_transfer.mechanisms.committee import Committee

# What an expert must add to the mean log odds of a kind's outputs, to join others and to stay.
_TO_JOIN, _TO_STAY = 0.15, 0.08


def shares(committee: Committee, panel: Sequence[Tensor]) -> np.ndarray:
    """(kind, expert): the share of each kind's images that each expert wins."""
    winners = [committee.probabilities(images).argmax(1).numpy(force=True) for images in panel]
    n_experts = committee.layout.n_experts
    return np.array([np.bincount(won, minlength=n_experts) / len(won) for won in winners])


def share_out(committee: Committee, panel: Sequence[Tensor]) -> list[tuple[int, str]]:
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


def retire(committee: Committee, panel: Sequence[Tensor]) -> Iterator[tuple[int, str]]:
    """Withdraw, from each kind, the rivals that add too little to the others."""
    for kind, images in enumerate(panel):
        entered = committee.entered[kind]
        if entered.sum() < 2:
            continue
        scores = committee.scores(images, entered.expand(len(images), -1))
        while entered.sum() > 1:
            # Log odds above zero say that an output is typical, not that it is cleaner than clean.
            best, second = scores.topk(2).values.clamp(max=0).T
            worth = scores.new_zeros(len(entered)).index_add(0, scores.argmax(1), best - second)
            least, expert = worth.masked_fill(~entered, torch.inf).min(0)
            if least / len(images) >= _TO_STAY:
                break
            entered[expert], scores[:, expert] = False, -torch.inf
            yield int(expert), f"added little to its rivals for kind {kind}; is now idle"


@torch.no_grad()
def challenge(committee: Committee, panel: Sequence[Tensor]) -> Iterator[tuple[int, str]]:
    """Enter idle experts where another pose would serve part of a kind much better.

    This finds mechanisms that the measures cannot tell apart, such as a mirror image.
    """
    experts, table = committee.experts, poses.table().to(committee.device)
    idle = (~committee.entered.any(0)).nonzero()[:, 0].tolist()
    for kind, images in enumerate(panel):
        scores = committee.scores(images, committee.entered[kind].expand(len(images), -1))
        best, winners = scores.max(1)
        leader = int(winners.cpu().mode().values)
        plain = experts.unwarped(images, torch.full_like(winners, leader))
        warps = torch.cat([experts.warp_of(leader) @ table, poses.squares().to(table)])
        tried = torch.stack(
            [committee.judge(experts.warp(plain[None], w[None])[0])[:, 0] for w in warps]
        )
        while idle:
            gain, pose = (tried.clamp(max=0) - best.clamp(max=0)).relu().mean(1).max(0)
            if gain < _TO_JOIN:
                break
            expert, best = idle.pop(0), best.maximum(tried[pose])
            experts.copy(leader, expert, warps[pose])
            committee.entered[kind, expert] = True
            yield expert, f"was idle; now competes with expert {leader} for kind {kind}"
