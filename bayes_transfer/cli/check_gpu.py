"""``bayes-transfer check-gpu``."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from bayes_transfer.cli.gpu_jobs import Job

_REMEDIES = {
    "JAX": "For an NVIDIA card on Linux, check that `nvidia-smi` shows it, and run "
    '`pip install ".[cuda]"` in the clone. JAX does not run on Apple\'s GPUs.',
    "Torch": "For an NVIDIA card, check that `nvidia-smi` shows it, and install a CUDA build of "
    "Torch: see https://pytorch.org/get-started.",
}


def check_gpu(
    device: Annotated[
        str | None,
        typer.Option(help="cuda, cuda:1 or mps; cpu tries the check itself.", show_default="a GPU"),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="nuts, hmc, few-shot, table, features, irm, experts or backbone."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run small jobs.")] = False,
) -> None:
    """Run each job on the GPU and on the CPU, compare the results and time both."""
    import pandas as pd

    from bayes_transfer.cli.gpu_jobs import JOBS
    from bayes_transfer.data.validation import one_of

    chosen = {one_of("--only", name, JOBS) for name in only or JOBS}
    names = [name for name in JOBS if name in chosen]
    devices = _devices(device)
    needed = dict.fromkeys(JOBS[name][0] for name in names)
    absent = [library for library in needed if library not in devices]
    advice = [f"{name} finds no {device or 'GPU'}. {_REMEDIES[name]}" for name in absent]
    if len(absent) == len(needed):
        raise ValueError("\n".join(["There is no GPU to check, so nothing was run.", *advice]))

    rows: dict[str, dict[str, str]] = {}
    notes: list[str] = []
    with TemporaryDirectory() as folder:
        for name in names:
            rows[name] = {"Result": "not run"}
            library, make = JOBS[name]
            if (target := devices.get(library)) is None:
                continue
            typer.echo(f"Running {name} on the CPU and on {target}.", err=True)
            try:
                job = make(quick, Path(folder))
                rows[name], result, seconds = _compare(job, target)
                if job.beside_peer:
                    notes.append(f"{name}: {job.beside_peer(target, result, seconds)}")
            except Exception as error:  # One job's failure must not hide the others' results.
                compared = rows[name]["Result"] != "not run"
                rows[name] = rows[name] if compared else {"Result": "FAILED"}
                whose = f"{name}, timing the peer" if compared else name
                notes.append(f"{whose}: {type(error).__name__}: {error}")
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(rows).fillna("")
    typer.echo("\n\n".join([table.to_string(), *notes, *advice]))
    if wrong := [name for name in rows if rows[name]["Result"] in ("DIFFERS", "FAILED")]:
        raise ValueError(f"The check failed for {', '.join(wrong)}. Use device='cpu' there.")


def _devices(name: str | None) -> dict[str, str]:
    """The device to check, for each library that can use it.

    An estimator falls back to the CPU if JAX lacks its device, so the check must ask JAX itself.
    """
    from bayes_transfer.inference.compiling import devices
    from bayes_transfer.runtime import tensors

    found = {}
    with suppress(ValueError):
        devices.choose_device(name or "cuda", large=True)
        found["JAX"] = name or "cuda"
    with suppress(ValueError):
        if (chosen := tensors.choose_device(name)).type != "cpu" or name:
            found["Torch"] = str(chosen)
    return found


def _compare[Result](job: Job[Result], device: str) -> tuple[dict[str, str], Result, float]:
    """The job's row of the table, and its result and its seconds on ``device``."""
    for where in dict.fromkeys(["cpu", device]):
        job.run(where, 0)  # Compiling and starting a device are not timed.
    results, seconds = [], []
    for seed, where in enumerate(["cpu", device]):
        start = time.perf_counter()
        results.append(job.run(where, seed))
        seconds.append(time.perf_counter() - start)
    gap = job.gap(*results)
    row = {
        "Result": "agrees" if gap <= job.limit else "DIFFERS",
        "Device": device,
        "CPU, s": f"{seconds[0]:.2f}",
        "Device, s": f"{seconds[1]:.2f}",
        "Speed-up": f"{seconds[0] / seconds[1]:.1f}",
        "Gap": f"{gap:.2g}",
        "Limit": f"{job.limit:g} {job.unit}",
    }
    return row, results[1], seconds[1]
