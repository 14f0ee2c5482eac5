"""The parts of the algorithm, each against a plain reference or a planted fault."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import bayes_transfer as bt
from bayes_transfer.mechanisms import review
from bayes_transfer.mechanisms.committee import Committee, Layout
from bayes_transfer.mechanisms.networks import SQUARES, LightExperts
from bayes_transfer.mechanisms.training import Competition, Run, Settings
from tests.mechanisms.material import digits


def tensor(images):
    return torch.tensor(images)[:, None]


def start(clean, distorted, **changes):
    usual = {"n_experts": None, "architecture": "light", "width": 8, "n_iterations": 100}
    usual |= {"batch_size": 16, "learning_rate": 1e-3, "identity_start": True, "recover": True}
    run = Run(tensor(clean), tensor(distorted), Settings(**usual | changes), 0, torch.device("cpu"))
    run.start()
    return run


def test_the_ten_mechanisms():
    image = np.zeros((1, 12, 12), np.uint8)
    image[0, 5, 6] = 200
    for name, place in {"up": (1, 6), "down left": (9, 2), "right": (5, 10)}.items():
        moved = bt.mechanisms.distort(image, name).images[0]
        assert moved[place] == moved.sum() == 200
    assert (bt.mechanisms.distort(image, "inversion").images == 255 - image).all()
    noisy = bt.mechanisms.distort(np.zeros((50, 20, 20, 3), np.uint8), "noise", random_state=0)
    assert (noisy.images == 255).mean() == pytest.approx(0.023, abs=0.003)  # Two deviations.
    names = bt.mechanisms.distort(image.repeat(30, 0), random_state=0).mechanism
    assert np.unique(names, return_counts=True)[1].tolist() == [3] * 10
    with pytest.raises(ValueError, match="'up right'"):
        bt.mechanisms.distort(image, "sideways")
    with pytest.raises(ValueError, match="'crop' must return"):
        bt.mechanisms.distort(image, {"crop": lambda x, rng: x[:, 1:]})


def test_the_thesis_networks_have_the_sizes_of_table_a1():
    committee = Committee(Layout("thesis", 1, 32, 32, 32, 1, 0))
    convolutions = [(1, 16), (16, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64)]
    sizes = {
        committee.experts: (9 + 1) * 32 + 3 * (9 * 32 + 1) * 32 + 4 * 2 * 32 + 9 * 32 + 1,
        committee.discriminator: sum((9 * a + 1) * b for a, b in convolutions) + 1025 * 1025,
    }
    for network, size in sizes.items():
        assert sum(p.numel() for p in network.parameters()) == size


def test_a_thesis_step_follows_algorithm_3():
    """With plain gradient steps, so that each change shows its gradient."""
    torch.manual_seed(0)
    committee = Committee(Layout("thesis", 1, 8, 8, 4, 4, 1)).double()
    clean, distorted = torch.rand(2, 3, 1, 8, 8, dtype=float)
    reference = copy.deepcopy(committee)
    competition = Competition(committee, 1.0)
    for name in competition.optimisers:
        competition.optimisers[name] = torch.optim.SGD(getattr(committee, name).parameters(), 1.0)
    competition.thesis_step(clean, distorted, torch.ones(3, 4, dtype=bool))

    def score(images):
        return reference.discriminator(images)[:, 0].sigmoid()

    c = torch.stack([score(expert(distorted)) for expert in reference.experts.members])
    objectives = {
        "discriminator": score(clean).log().mean() + (1 - c).log().mean(),
        "experts": c.max(0).values.log().mean(),
    }
    for name, objective in objectives.items():
        before, after = (list(getattr(side, name).parameters()) for side in (reference, committee))
        gradients = torch.autograd.grad(objective, before, retain_graph=True)
        for old, new, gradient in zip(before, after, gradients, strict=True):
            torch.testing.assert_close(new - old, gradient, atol=1e-12, rtol=1e-7)


def test_only_winners_change_whatever_their_momentum(heap):
    run = start(heap[0], heap[2].images, n_experts=6, recover=False, batch_size=2)
    members, changed = run.committee.experts.members, set()
    for _ in range(8):
        before = [member.clone() for member in members]
        run.step()
        moved = {k for k in range(6) if not torch.equal(members[k], before[k])}
        assert 1 <= len(moved) <= 2
        changed |= moved
    assert len(changed) > 2


@pytest.mark.parametrize("channels", [1, 3])
def test_grouped_experts_equal_one_at_a_time(channels):
    torch.manual_seed(0)
    experts, images = LightExperts(3, channels, 4), torch.rand(4, channels, 9, 14)
    for expert in range(3):
        experts.restart(expert, None)
    alone = torch.stack(
        [torch.cat([experts(x[None], torch.tensor([k])) for k in range(3)]) for x in images]
    )
    assert (alone[:, 0] - alone[:, 1]).abs().mean() > 0.05
    torch.testing.assert_close(experts.everyone(images, torch.arange(3)), alone)
    who = torch.tensor([2, 0, 2, 1])
    torch.testing.assert_close(experts(images, who), alone[range(4), who])


@pytest.mark.parametrize(("architecture", "width"), [("light", 8), ("thesis", 8)])
def test_experts_start_near_the_identity(architecture, width):
    images = digits()[0][:64, 6:14, 6:14]
    errors = []
    for identity in (True, False):
        options = {"architecture": architecture, "width": width, "identity_start": identity}
        committee = start(images, images, n_experts=1, **options).committee.eval()
        outputs = committee.outputs(tensor(images) / 255, torch.zeros(64, dtype=int))
        errors.append((outputs - tensor(images) / 255).square().mean())
    assert errors[0] < 0.02 < 0.05 < errors[1]


def test_kinds_are_the_mechanisms_and_content_makes_none():
    clean, other = digits()
    distorted = bt.mechanisms.distort(other, random_state=0)
    assert adjusted_rand_score(start(clean, distorted.images).kinds, distorted.mechanism) > 0.97
    assert start(clean, other).committee.layout.n_kinds == 1


def test_a_review_finds_a_planted_hog_and_the_idle(experts, heap):
    committee, images = copy.deepcopy(experts._committee), tensor(heap[2].images) / 255
    kinds = committee.kinds(committee.measures(images)).argmax(1)
    panel = [images[kinds == kind][:40] for kind in kinds.unique()]
    review.assign_kinds(committee, panel)
    assert review.assign_kinds(committee, panel) == []

    hog = int(committee.entered[0].int().argmax())
    committee.entered[1] = committee.entered[0]
    findings = dict(review.assign_kinds(committee, panel))
    assert findings.pop(hog).startswith("held kinds 0, 1")
    assert [finding[:14] for finding in findings.values()] == ["led in no kind"]
    assert committee.entered.sum(1).max() == committee.entered.sum(0).max() == 1


def test_a_review_retires_a_twin_and_replaces_a_wrong_pose(experts, heap):
    committee = copy.deepcopy(experts._committee)
    images = tensor(heap[2].images[heap[2].mechanism == "left"][:60]) / 255
    kind = int(committee.kinds(committee.measures(images))[0].argmax())
    owner, twin = int(committee.entered[kind].int().argmax()), committee.layout.n_experts - 1
    committee.entered = torch.eye(twin + 1, dtype=bool)[[owner]]
    right = committee.outputs(images, torch.full((60,), owner))
    warp = committee.experts.warp_of(owner)

    committee.experts.copy(owner, twin, warp)
    committee.entered[0, twin] = True
    assert len(list(review.retire(committee, [images], 1))) == 1

    (left,) = committee.entered[0].nonzero()[:, 0].tolist()
    committee.experts.poses[left] = warp @ SQUARES[2]
    # Were the clean images on their side too, the discriminator's word would not be enough.
    turned = tensor(heap[0]).rot90(1, (2, 3))
    assert not list(review.challenge(committee, [images], turned, 10))
    (challenger, _), *_ = review.challenge(committee, [images], tensor(heap[0]), 10)
    outputs = committee.outputs(images, torch.full((60,), challenger))
    assert (outputs - right).square().mean() < 0.005


def test_a_rival_shares_a_kind_only_while_the_clean_images_are_fresh(experts, heap):
    committee = copy.deepcopy(experts._committee)
    images = tensor(heap[2].images[heap[2].mechanism == "inversion"][:200]) / 255
    kind = int(committee.kinds(committee.measures(images))[0].argmax())
    committee.entered = committee.entered[[kind]]
    images[::3] = images[::3].rot90(1, (2, 3))
    assert not list(review.challenge(committee, [images], tensor(heap[0]), passes=10))
    assert list(review.challenge(committee, [images], tensor(heap[0]), passes=1))
    for passes, staying in [(1, 2), (10, 1)]:
        list(review.retire(committee, [images], passes))
        assert committee.entered.sum() == staying
