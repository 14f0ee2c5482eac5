"""Torch jobs leave every random state alone, and fall back from MPS to the CPU."""

import numpy as np
import pytest
import torch

import bayes_transfer as bt
from bayes_transfer.mechanisms.committee import ARCHITECTURES, try_backward
from bayes_transfer.runtime.tensors import choose_device, seeded

IMAGES = np.random.default_rng(0).integers(256, size=(2, 16, 8, 8, 3), dtype=np.uint8)
LABELS, SITES = np.arange(16) % 2, np.arange(16) // 8
QUIET = {"device": "cpu", "progressbar": False, "random_state": 0}
JOBS = {
    "backbone": lambda: bt.fewshot.train_backbone(IMAGES[0], LABELS, size=32, epochs=1, **QUIET),
    "experts": lambda: bt.mechanisms.CompetingExperts(n_iterations=2, **QUIET).fit(*IMAGES),
    "irm": lambda: bt.irm.IRMClassifier(hidden=(4,), epochs=1, strength=0, **QUIET).fit(
        IMAGES[0], LABELS, SITES
    ),
}


@pytest.mark.filterwarnings("ignore:.*no better than a constant")
@pytest.mark.parametrize("job", JOBS)
def test_a_job_and_its_file_leave_the_random_states_alone(job, tmp_path, monkeypatch):
    reseeded, state = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)
    monkeypatch.setattr(torch.mps, "manual_seed", reseeded.append)
    JOBS[job]().save(tmp_path / "fit.nc")
    bt.load(tmp_path / "fit.nc")
    assert torch.equal(torch.get_rng_state(), state)
    assert not reseeded


@pytest.mark.parametrize("name", ["cpu", "cuda", "mps"])
def test_a_seeded_block_repeats_and_leaves_no_trace(name):
    if not getattr(torch, name).is_available():
        pytest.skip(f"Torch finds no {name} device.")
    device, draws = torch.device(name), []
    state = torch.get_rng_state if name == "cpu" else getattr(torch, name).get_rng_state
    before = state()
    for stream in ([7, 0], [7, 0], [7, 1]):
        with seeded(stream, device):
            draws.append(torch.rand(4, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(state(), before)


def test_a_job_that_mps_cannot_do_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    def lacking(device):
        raise NotImplementedError("aten::grid_sampler_2d_backward")

    assert choose_device(None, lambda device: None).type == "mps"
    with pytest.warns(UserWarning, match="MPS lacks an operation"):
        assert choose_device(None, lacking).type == "cpu"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_experts_trial_meets_the_operations_that_they_need(architecture):
    with torch.profiler.profile() as profile:
        try_backward(architecture, torch.device("cpu"))
    used = {event.name for event in profile.events()}
    assert "aten::convolution_backward" in used
    assert ("aten::grid_sampler_2d_backward" in used) == (architecture == "light")
