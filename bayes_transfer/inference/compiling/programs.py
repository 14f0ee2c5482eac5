"""Compiled JAX functions, and the store that spares a later fit or process from making them."""

import hashlib
import os
import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached

_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
# A store only saves time, and some programs or devices cannot be written or read.
_UNSTORABLE = (TypeError, ValueError, pickle.PickleError, RuntimeError)
_COMPILERS = ("jax", "jaxlib", "pymc", "pytensor")


class Store:
    """The programs of all models with one structure. With a ``name``, they are also kept on disk.

    Any change to this package or to its compilers gives the store new files.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name, self._executables = name, dict[str, Future[jax.stages.Compiled]]()

    @staticmethod
    @lru_cache(maxsize=32)
    def shared(name: str, private: bool) -> "Store":
        """The one store of that name. A ``private`` one is only in memory."""
        return Store(None if private else name)

    def read(self, entry: str) -> bytes | None:
        return read_cached(self._path(entry)) if self._name else None

    def write(self, entry: str, content: Callable[[], bytes]) -> None:
        if self._name:
            with suppress(*_UNSTORABLE):
                write_cached(self._path(entry), content())

    def program(
        self, function: Callable, name: str, arguments: tuple, device: jax.Device
    ) -> Callable[..., Any]:
        """``function``, compiled for arguments like these, in JAX's present precision.

        XLA works in the background, and the first call waits for it.
        """
        (leaves, tree), x64 = jax.tree.flatten(arguments), jax.config.jax_enable_x64
        entry = f"{name} {_machine(device)} {x64} {tree} {[*map(jax.typeof, leaves)]}"

        def finish(lowered: jax.stages.Lowered, options: dict[str, str]) -> jax.stages.Compiled:
            with jax.enable_x64(x64):
                made = lowered.compile(options)
                self.write(entry, lambda: pickle.dumps(serialize_executable.serialize(made)))
            return made

        if entry not in self._executables and (content := self.read(entry)):
            with suppress(*_UNSTORABLE):
                (loaded := Future[jax.stages.Compiled]()).set_result(_load(content, device))
                self._executables[entry] = loaded
        if entry not in self._executables:
            lowered = _lower(lambda *flat: function(*tree.unflatten(flat)), leaves, device)
            options = _cpu_options() if device.platform == "cpu" else {}
            worker = ThreadPoolExecutor(1)
            self._executables[entry] = worker.submit(finish, lowered, options)
            worker.shutdown(wait=False)
        executable = self._executables[entry]

        def run(*arguments: object) -> Any:
            with jax.enable_x64(x64):  # The caller may be another thread.
                return executable.result()(*jax.tree.leaves(arguments))

        return run

    def _path(self, entry: str) -> Path:
        digest = hashlib.sha256(f"{_code_digest()} {self._name} {entry}".encode()).hexdigest()
        return cache_directory() / "compiled" / digest[:32]


def _lower(function: Callable, leaves: list, device: jax.Device) -> jax.stages.Lowered:
    # A GPU would otherwise multiply float32 matrices with only ten bits of each number.
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        return jax.jit(function).lower(*jax.device_put(leaves, device))


def _load(content: bytes, device: jax.Device) -> jax.stages.Compiled:
    _link_lapack(device)
    parts = pickle.loads(content)
    return serialize_executable.deserialize_and_load(*parts, device.client, [device])


@cache
def _link_lapack(device: jax.Device) -> None:
    """JAX does so when it first lowers a call to LAPACK. A loaded program would crash without."""
    jax.jit(jax.lax.linalg.cholesky).lower(jax.device_put(np.eye(2), device))


@cache
def _machine(device: jax.Device) -> str:
    """What a program is compiled for. Machines of several kinds may share a home folder."""
    from llvmlite import binding

    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    kind = device.device_kind, device.client.platform_version, os.environ.get("XLA_FLAGS")
    return f"{device} {kind} {processor}"


@cache
def _cpu_options() -> dict[str, str]:
    """The options that keep libraries and threads out (see `sizes`), if XLA knows them.

    Large models get them too: the chains already fill the cores, and XLA's YNNPACK kernels hold
    on to gigabytes of memory within a long loop.
    """
    try:
        jax.jit(lambda x: x).lower(0.0).compile(_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return {}
    return _OPTIONS


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(" ".join(map(metadata.version, _COMPILERS)).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
