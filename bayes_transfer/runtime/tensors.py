"""Which device Torch runs on, and its random state. Importing this loads Torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from bayes_transfer.runtime.notices import warn


def choose_device(
    device: str | None, trial: Callable[[torch.device], object] | None = None
) -> torch.device:
    """The device asked for; by default CUDA, else Apple's MPS, else the CPU.

    MPS lacks some operations. ``trial`` runs a small version of the job on a device, and if it
    fails on MPS, the CPU is returned with a warning.
    """
    if device is None:
        mps = "mps" if torch.backends.mps.is_available() else "cpu"
        chosen = torch.device("cuda" if torch.cuda.is_available() else mps)
    else:
        try:
            chosen = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"Torch cannot use device={device!r} on this machine. Leave it out, or pass 'cpu'."
            ) from error
    if chosen.type == "mps" and trial is not None:
        try:
            with seeded(0):
                trial(chosen)
        except NotImplementedError:
            warn(
                f"In Torch {torch.__version__}, MPS lacks an operation that this job needs, so it "
                "runs on the CPU. Upgrade Torch, or pass device='cpu' to silence this."
            )
            return torch.device("cpu")
    return chosen


@contextmanager
def seeded(seed: int | list[int], device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of ``device``, and afterwards put both back as they were.

    ``torch.manual_seed`` is avoided because it seeds every other device too. A list, such as a
    run's seed and its epoch, is hashed into one seed, so that each list has an independent stream.
    """
    if isinstance(seed, list):
        seed = int(np.random.default_rng(seed).integers(2**63))
    others = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            getattr(torch, other.type).set_rng_state(state, other)
        yield
