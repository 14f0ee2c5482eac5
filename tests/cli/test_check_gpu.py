"""``bayes-transfer check-gpu``: on the CPU with small jobs, and on a card if there is one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from bayes_transfer.cli import app
from bayes_transfer.cli.gpu_jobs import JOBS
from bayes_transfer.inference.compiling.devices import gpus

CARDS = {
    "JAX": bool(gpus()),
    "Torch": torch.cuda.is_available() or torch.backends.mps.is_available(),
}


def check(*options):
    return CliRunner().invoke(app, ["check-gpu", "--quick", *options])


def wrap_run(monkeypatch, name, wrapper):
    library, make = JOBS[name]

    def made(*arguments):
        job = make(*arguments)
        return replace(job, run=partial(wrapper, job.run))

    monkeypatch.setitem(JOBS, name, (library, made))


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_each_job_agrees_with_the_cpu(name, device, request):
    if device == "gpu" and not CARDS[library := JOBS[name][0]]:
        pytest.skip(f"{library} finds no GPU.")
    if name == "features":
        request.getfixturevalue("resnet18")
    result = check("--only", name, *["--device", "cpu"] * (device == "cpu"))
    assert result.exit_code == 0, result.output
    assert "agrees" in result.stdout and "timing the peer" not in result.stdout


@pytest.mark.skipif(any(CARDS.values()), reason="There is a GPU.")
@pytest.mark.parametrize("options", [[], ["--device", "cuda"]])
def test_without_a_card_it_says_how_to_get_one_working(options):
    result = check(*options)
    assert result.exit_code == 1 and not result.stdout
    assert "no GPU to check" in result.stderr and 'pip install ".[cuda]"' in result.stderr


@pytest.mark.parametrize(
    "fault",
    [lambda draws: draws + 0.1, lambda draws: 1.25 * draws - 0.25 * draws.mean(["chain", "draw"])],
    ids=["shifted", "wider"],
)
def test_a_wrong_posterior_fails_the_check(fault, monkeypatch):
    def faulty(run, device, seed):
        return (fault if seed else lambda draws: draws)(run(device, seed))

    wrap_run(monkeypatch, "nuts", faulty)
    result = check("--only", "nuts", "--device", "cpu")
    assert result.exit_code == 1 and "DIFFERS" in result.stdout


def test_a_crash_or_nan_fails_the_check_and_the_other_jobs_go_on(monkeypatch):
    def crash(run, device, seed):
        raise RuntimeError("out of memory")

    wrap_run(monkeypatch, "irm", crash)
    wrap_run(monkeypatch, "backbone", lambda *_: np.full((2, 2), np.nan))
    result = check("--only", "irm", "--only", "backbone", "--device", "cpu")
    assert result.exit_code == 1 and "failed for irm, backbone" in result.stderr
    assert "irm: RuntimeError: out of memory" in result.stdout and "DIFFERS" in result.stdout
