"""What it takes for XLA to compile a small model's whole sampling loop into one CPU kernel.

XLA otherwise dispatches each of the hundreds of tiny operations in a NUTS step by itself, which
takes several times as long as their arithmetic. It merges a loop into one kernel only if nothing
in it calls a matrix library or is split between threads. None of this changes a result beyond
rounding, and on an XLA that works differently it costs only the speed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import jax
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.math import Dot
from threadpoolctl import ThreadpoolController

# Up to here, on two cores, one kernel beats a matrix library.
_MAX_PARAMETERS = 256
_MAX_ARRAY_SIZE = 4096
_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}


def is_small(parameters: int, data: Mapping[str, np.ndarray]) -> bool:
    """Whether a model of this size runs faster as one kernel."""
    largest = max((value.size for value in data.values()), default=0)
    small = parameters <= _MAX_PARAMETERS and largest <= _MAX_ARRAY_SIZE
    return small and jax.default_backend() == "cpu"


@cache
def compiler_options() -> dict[str, str]:
    """The options that keep libraries and threads out, if this XLA knows them.

    Large models get them too: the chains already fill the cores, and XLA's YNNPACK kernels hold
    on to gigabytes of memory within a long loop.
    """
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda x: x, compiler_options=_OPTIONS).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _OPTIONS


def blas_threads_for(size: int) -> AbstractContextManager[Any]:
    """Keep BLAS to one thread around arrays this small: idle ones spin on the chains' cores."""
    return _thread_pools().limit(limits=1, user_api="blas") if size <= 2**18 else nullcontext()


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def expand_products(graph: FunctionGraph) -> None:
    """Write the graph's small matrix products as sums of elementwise products."""
    in2out(_expand_product).rewrite(graph)


@node_rewriter([Dot])
def _expand_product(graph: FunctionGraph, node: Apply) -> list[Any] | None:
    left, right = node.inputs
    sizes = (*left.type.shape, *right.type.shape[1:])
    if len(sizes) != 3 or math.prod(size or 1 for size in sizes) > 16 * _MAX_ARRAY_SIZE:
        return None
    return [(left[:, :, None] * right[None]).sum(axis=1)]
