"""The calls that are timed. Each gives `[B, Lq, H, D]`."""

import importlib

import torch

import headway
from headway.bench.decode.workloads import HEAD_DIM, HEADS, KV_HEADS, Inputs, Workload
from headway.bench.latent.contenders import Decode


def ours(inputs: Inputs) -> Decode:
    w, q, (k, v), placement = inputs
    axes, window = (1, 1 if w.layout == "bshd" else 2), (w.window - 1, 0) if w.window else None
    q = q.transpose(*axes)
    return lambda: headway.paged_attention(
        q, k, v, placement.lengths, block_table=placement.table, window=window, layout=w.layout
    ).transpose(*axes)


def flashinfer_kernels(workload: Workload) -> tuple[str, ...]:
    """Its two back ends on the tensor cores, and for one query its kernel that does without them."""
    return ("fa2", "fa3", "cuda-cores")[: 3 if workload.queries == 1 else 2]


def flashinfer(inputs: Inputs, kernel: str) -> Decode:
    """Planned here, outside the timed call. For several queries it has another wrapper."""
    w, q, (k, v), placement = inputs
    package = importlib.import_module("flashinfer")
    setting = torch.zeros(256 << 20, dtype=torch.uint8, device=q.device), "NHD" if w.layout == "bshd" else "HND"
    starts = torch.nn.functional.pad(placement.page_counts.cumsum(0), (1, 0)).int()
    pages = starts, placement.pages, (placement.lengths - 1) % w.page_size + 1
    sizes = HEADS, KV_HEADS, HEAD_DIM, w.page_size
    options = {"window_left": (w.window or 0) - 1, "q_data_type": q.dtype, "kv_data_type": w.cache_dtype}
    if w.queries == 1:
        choice = {} if kernel == "cuda-cores" else {"use_tensor_cores": True, "backend": kernel}
        wrapper = package.BatchDecodeWithPagedKVCacheWrapper(*setting, **choice)
        wrapper.plan(*pages, *sizes, **options)
    else:
        wrapper = package.BatchPrefillWithPagedKVCacheWrapper(*setting, backend=kernel)
        first_rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * w.queries
        wrapper.plan(first_rows, *pages, *sizes, causal=True, **options)
    rows = q.flatten(0, 1)
    return lambda: wrapper.run(rows, (k, v)).view(q.shape)
