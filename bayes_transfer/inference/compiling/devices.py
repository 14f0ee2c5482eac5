"""Which of JAX's devices samples a model."""

import os
from functools import cache

import jax

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@cache
def gpus() -> tuple[jax.Device, ...]:
    """The GPUs that JAX can use. Unless the user has said otherwise, JAX starts such that it takes
    memory as it needs it; by itself it would take three quarters of the card from Torch."""
    unset = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        return _devices("gpu")
    finally:
        if unset:
            del os.environ[_PREALLOCATE]


def _devices(platform: str) -> tuple[jax.Device, ...]:
    """JAX has none of a platform that is absent, or that ``JAX_PLATFORMS`` leaves out."""
    try:
        return tuple(jax.devices(platform))
    except RuntimeError:
        return ()


def choose_device(name: str | None, large: bool) -> jax.Device:
    """The device with this name, in Torch's style. By default a GPU serves only large models."""
    cards, processors = gpus(), _devices("cpu")
    if name is None:
        return (cards + processors if large else processors + cards)[0]
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        if not processors:
            raise ValueError("JAX cannot use device='cpu'. Add cpu to JAX_PLATFORMS, or unset it.")
        return processors[0]
    if kind not in ("cuda", "gpu") or not (index or "0").isdigit():
        raise ValueError(f"device must be None, 'cpu', 'cuda' or such as 'cuda:1'; got {name!r}.")
    if int(index or 0) >= len(cards):
        raise ValueError(
            f"JAX cannot use device={name!r}: it finds {len(cards)} GPU(s). Install the package's "
            "`cuda` extra, or leave `device` out."
        )
    return cards[int(index or 0)]


def for_sampling(name: str | None) -> str | None:
    """An estimator's ``device`` may be one that only Torch has. Sampling then stays on the CPU."""
    kind = str(name).partition(":")[0]
    return "cpu" if kind in ("mps", "xpu") or (kind == "cuda" and not gpus()) else name
