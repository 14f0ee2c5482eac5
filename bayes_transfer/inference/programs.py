"""Compiled JAX functions, and what is kept on disk so that a later process need not make them.

Two steps are costly: tracing a model to StableHLO, which needs PyMC, and compiling that with XLA.
A `Shelf` keeps the result of the first, and JAX's own cache that of the second.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached

_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
_TRACERS = ("blackjax", "jax", "jaxlib", "pymc", "pytensor")


class Shelf:
    """The files of one model. Any change to this package or to its tracers gives it new ones."""

    def __init__(self, model: str) -> None:
        self._prefix = f"{_code_digest()} {jax.default_backend()} {model}"

    def get(self, name: str) -> bytes | None:
        return read_cached(self._path(name))

    def put(self, name: str, content: bytes) -> None:
        write_cached(self._path(name), content)

    def _path(self, name: str) -> Path:
        digest = hashlib.sha256(f"{self._prefix} {name}".encode()).hexdigest()
        return cache_directory() / "traced" / digest[:32]


class Program:
    """``function``, compiled for arguments like these. ``out_info`` has its results' shapes."""

    def __init__(
        self, function: Callable[..., Any], name: str, arguments: Any, shelf: Shelf | None
    ) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        traced = jax.jit(lambda *flat: function(*jax.tree.unflatten(tree, flat)))
        if shelf is not None:
            key = f"{name} {tree} {[(x.shape, x.dtype.str) for x in shapes]}"
            if (content := shelf.get(key)) is None:
                content = bytes(jax.export.export(traced)(*shapes).serialize())
                shelf.put(key, content)
            traced = jax.jit(jax.export.deserialize(bytearray(content)).call)
        self._executable = _compile(traced.lower(*shapes))
        self.out_info = self._executable.out_info

    def __call__(self, *arguments: Any) -> Any:
        return self._executable(*jax.tree.leaves(arguments))


def _compile(lowered: Any) -> Any:
    """JAX never replaces a cache entry that a kill cut short, so ours are then cleared."""
    if (folder := _compiled_folder()) is not None:
        with suppress(UserWarning), warnings.catch_warnings():
            warnings.filterwarnings("error", "Error reading persistent compilation cache")
            warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
            return lowered.compile(_compiler_options())
        for entry in folder.glob("*-cache"):
            with suppress(OSError):
                entry.unlink()
    return lowered.compile(_compiler_options())


@cache
def _compiler_options() -> dict[str, str]:
    """The options that keep libraries and threads out (see `small_models`), if XLA knows them.

    Large models get them too: the chains already fill the cores, and XLA's YNNPACK kernels hold
    on to gigabytes of memory within a long loop.
    """
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda x: x).lower(0.0).compile(_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return {}
    return _OPTIONS


@cache
def _compiled_folder() -> Path | None:
    """Keep XLA's output between processes, unless the user has chosen a place for it."""
    if jax.config.jax_compilation_cache_dir is not None:
        return None
    folder = cache_directory() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # Compiling again is slower, but no less correct.
        return None
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    return folder


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(" ".join(map(metadata.version, _TRACERS)).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
