"""Compiled JAX functions, and what is kept on disk so that a later process need not make them.

Two steps are costly: tracing a model to StableHLO, which needs PyMC, and compiling that with XLA.
A `TraceCache` keeps the result of the first, and JAX's own cache that of the second.
"""

import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached

_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
_COMPILING = threading.Lock()
_TRACERS = ("blackjax", "jax", "jaxlib", "pymc", "pytensor")


class TraceCache:
    """The files of one model. Any change to this package or to its tracers gives it new ones."""

    def __init__(self, model: str) -> None:
        self._prefix = f"{_code_digest()} {model}"

    def get(self, name: str) -> bytes | None:
        return read_cached(self._path(name))

    def put(self, name: str, content: bytes) -> None:
        write_cached(self._path(name), content)

    def _path(self, name: str) -> Path:
        digest = hashlib.sha256(f"{self._prefix} {name}".encode()).hexdigest()
        return cache_directory() / "traced" / digest[:32]


class Program:
    """``function``, compiled for arguments like these on ``device``, in JAX's present precision."""

    def __init__(
        self,
        function: Callable,
        name: str,
        arguments: tuple,
        device: jax.Device,
        traces: TraceCache | None,
    ) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        traced = jax.jit(lambda *flat: function(*jax.tree.unflatten(tree, flat)))
        on_cpu, self._x64 = device.platform == "cpu", jax.config.jax_enable_x64
        # A GPU would otherwise multiply float32 matrices with only ten bits of each number.
        with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            if traces is not None:
                kinds = [(x.shape, x.dtype.str) for x in shapes]
                key = f"{name} {device.platform} {self._x64} {tree} {kinds}"
                if (content := traces.get(key)) is None:
                    export = jax.export.export(traced, platforms=["cpu"] if on_cpu else None)
                    traces.put(key, content := bytes(export(*shapes).serialize()))
                traced = jax.jit(jax.export.deserialize(bytearray(content)).call)
            lowered = traced.lower(*jax.device_put(leaves, device))
        self._executable = _compile(lowered, _cpu_options() if on_cpu else {})

    def __call__(self, *arguments: object) -> Any:
        with jax.enable_x64(self._x64):  # The caller may be another thread.
            return self._executable(*jax.tree.leaves(arguments))


def _compile(lowered: jax.stages.Lowered, options: dict[str, str]) -> jax.stages.Compiled:
    """JAX never replaces a cache entry that a kill cut short, so ours are then cleared."""
    with _COMPILING, _compilation_cache() as folder:
        if folder is not None:
            with suppress(UserWarning), warnings.catch_warnings():
                warnings.filterwarnings("error", "Error reading persistent compilation cache")
                warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
                return lowered.compile(options)
            for entry in folder.glob("*-cache"):
                with suppress(OSError):
                    entry.unlink()
        return lowered.compile(options)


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


@contextmanager
def _compilation_cache() -> Iterator[Path | None]:
    """Within the block, keep XLA's output in our folder, unless the user has chosen another."""
    folder = cache_directory() / "compiled"
    with suppress(OSError):  # Compiling again is slower, but no less correct.
        folder.mkdir(parents=True, exist_ok=True)
    if jax.config.jax_compilation_cache_dir is not None or not folder.is_dir():
        yield None
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    earlier = {name: getattr(jax.config, name) for name in settings}
    try:
        _configure(settings)
        yield folder
    finally:
        _configure(earlier)


def _configure(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(" ".join(map(metadata.version, _TRACERS)).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
