"""Gluon's instructions under one set of names, for Triton 3.6 to 3.9."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

__all__ = [
    "arrive_after_copies",
    "barrier",
    "commit_copies",
    "fence_async_shared",
    "mbarrier",
    "reinterpret",
    "start_copy",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "wait_for_copies",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# The newer name comes first, since later releases keep the older one only to raise an error.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
commit_copies, wait_for_copies = async_copy.commit_group, async_copy.wait_group


@gluon.jit
def arrive_after_copies(arrived):
    """Each thread arrives on the barrier, when all that it has begun by `start_copy` has landed."""
    async_copy.mbarrier_arrive(arrived, increment_count=False)
