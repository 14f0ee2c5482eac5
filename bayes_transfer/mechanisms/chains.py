"""Undo several mechanisms at once, by searching for the experts to apply in turn."""

from __future__ import annotations

import torch
from torch import Tensor

from bayes_transfer.mechanisms.networks.committee import Committee
from bayes_transfer.mechanisms.networks.kinds import log_student

_BEAM = 6
# Each further expert must raise the log score by this much, so that a clean image is left alone.
_STEP_COST = 2.0


@torch.no_grad()
def search(committee: Committee, images: Tensor, steps: int) -> Tensor:
    """A beam search over chains of up to ``steps`` experts, for the cleanest result of each image.

    The discriminator has seen only single mechanisms, so a result must also have the measures of
    a clean image.
    """
    experts = committee.entered.any(0).nonzero()[:, 0]
    everyone = torch.arange(len(images), device=images.device)
    best, best_score, beam = images, _cleanness(committee, images), images[:, None]
    for step in range(1, steps + 1):
        outputs = committee.experts.everyone(beam.flatten(0, 1), experts).flatten(0, 1).clamp(0, 1)
        scores = _cleanness(committee, outputs).view(len(images), -1) - step * _STEP_COST
        scores, kept = scores.topk(min(_BEAM, scores.shape[1]))
        beam = outputs.unflatten(0, (len(images), -1))[everyone[:, None], kept]
        better = scores[:, 0] > best_score
        best = torch.where(better[:, None, None, None], beam[:, 0], best)
        best_score = best_score.maximum(scores[:, 0])
    return best


def images_at_once(committee: Committee) -> int:
    return max(1, committee.at_once // (_BEAM * int(committee.entered.any(0).sum())))


def _cleanness(committee: Committee, images: Tensor) -> Tensor:
    return committee.judge(images)[:, 0] + log_student(committee.measures(images))
