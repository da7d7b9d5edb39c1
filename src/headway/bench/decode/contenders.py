"""The calls that are timed. Each gives an output of q's shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import headway
from headway.bench import flash3, packages
from headway.bench.decode.workloads import DTYPE, Inputs, Workload
from headway.bench.run import OURS
from headway.bench.serving import Decode

WORKSPACE_BYTES = 256 << 20


def ours(inputs: Inputs) -> Decode:
    w, q, (k, v), placement, bounds = inputs
    axes, window = (1, 1 if w.layout == "bshd" or w.new else 2), (w.window - 1, 0) if w.window else None
    options: dict[str, Any] = {"block_table": placement.table, "window": window, "layout": w.layout}
    if w.new:
        options |= {"cu_seqlens_q": bounds, "max_seqlen_q": max(w.new), "batch_invariant": w.invariant}
    q = q.transpose(*axes)
    return lambda: headway.paged_attention(q, k, v, placement.lengths, **options).transpose(*axes)


def _flashinfer_setting(inputs: Inputs) -> tuple[Tensor, str]:
    """A workspace, which XQA needs zeroed, and its name for the layout."""
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=inputs.q.device)
    return workspace, "NHD" if inputs.workload.layout == "bshd" else "HND"


def flashinfer(inputs: Inputs, kernel: str) -> Decode:
    """Planned here, outside the timed call. For several queries it has another wrapper."""
    w, q, (k, v), placement, bounds = inputs
    package, setting = packages.load("flashinfer"), _flashinfer_setting(inputs)
    starts = torch.nn.functional.pad(placement.page_counts.cumsum(0), (1, 0)).int()
    pages = starts, placement.pages, (placement.lengths - 1) % w.page_size + 1
    sizes = w.heads, w.kv_heads, w.dim, w.page_size
    options = {"window_left": (w.window or 0) - 1, "q_data_type": q.dtype, "kv_data_type": w.cache_dtype}
    if max(w.counts) == 1:
        choice = {} if kernel == "cuda-cores" else {"use_tensor_cores": True, "backend": kernel}
        wrapper = package.BatchDecodeWithPagedKVCacheWrapper(*setting, **choice)
        wrapper.plan(*pages, *sizes, **options)
    else:
        wrapper = package.BatchPrefillWithPagedKVCacheWrapper(*setting, backend=kernel)
        wrapper.plan(bounds, *pages, *sizes, causal=True, **options)
    rows = q.flatten(0, -3)
    return lambda: wrapper.run(rows, (k, v)).view(q.shape)


def xqa(inputs: Inputs) -> Decode:
    """FlashInfer's way to TensorRT-LLM's kernels, which on Hopper are XQA. It has no plan."""
    w, q, (k, v), placement, _ = inputs
    decode = packages.load("flashinfer.decode").trtllm_batch_decode_with_kv_cache
    workspace, layout = _flashinfer_setting(inputs)
    options: dict[str, Any] = {"bmm1_scale": w.dim**-0.5, "window_left": (w.window or 0) - 1, "kv_layout": layout}
    queries = w.counts[0]
    if queries > 1:  # each query has a bit for each of the queries' own keys, in 32-bit words that it reads by halves
        causal = torch.tensor([[(2 << i) - 1] for i in range(queries)], dtype=torch.int32, device=q.device)
        options |= {"q_len_per_req": queries, "mask": causal.repeat(len(w.lengths), 1, 1).view(torch.uint16)}
    arguments = q.flatten(0, -3), (k, v), workspace, placement.table, placement.lengths, max(w.lengths)
    return lambda: decode(*arguments, **options).view(q.shape)


def flash_attention3(inputs: Inputs) -> Decode:
    w, q, (k, v), placement, bounds = inputs
    options: dict[str, Any] = {"cu_seqlens_q": bounds, "max_seqlen_q": max(w.new)} if w.new else {}
    options |= {"num_splits": 1} if w.invariant else {}
    return flash3.paged(q, k, v, placement.lengths, placement.table, (w.window - 1, 0) if w.window else None, **options)


def vllms_flash_attention3(inputs: Inputs) -> Decode:
    """The one build that has fp8."""
    w, q, (k, v), placement, bounds = inputs
    package, batch, longest = packages.load("vllm.vllm_flash_attn"), len(w.lengths), (max(w.new), max(w.lengths))
    sizes = batch, *longest, w.heads, w.kv_heads, w.dim, placement.lengths, q.dtype
    metadata = package.get_scheduler_metadata(*sizes, cu_seqlens_q=bounds, page_size=w.page_size, causal=True)
    options = {"seqused_k": placement.lengths, "block_table": placement.table, "scheduler_metadata": metadata}
    return lambda: package.flash_attn_varlen_func(
        q, k, v, longest[0], bounds, longest[1], causal=True, fa_version=3, **options
    )


def flash_attention4(inputs: Inputs) -> Decode:
    w, q, (k, v), placement, bounds = inputs
    attend = packages.load(packages.FLASH4).flash_attn_varlen_func
    options = {"seqused_k": placement.lengths, "page_table": placement.table, "max_seqlen_q": max(w.counts)}
    options |= {"cu_seqlens_q": bounds} if w.new else {}
    window = (w.window - 1, 0) if w.window else (None, None)
    return lambda: attend(q, k, v, causal=True, window_size=window, **options)[0]


PEERS: dict[str, Callable[[Inputs], Decode]] = {
    **{f"flashinfer-{kernel}": functools.partial(flashinfer, kernel=kernel) for kernel in ("fa2", "fa3", "cuda-cores")},
    "flashinfer-xqa": xqa,
    "flash3": flash_attention3,
    "flash3-vllm": vllms_flash_attention3,
    "flash4": flash_attention4,
}


def peers_of(workload: Workload) -> list[str]:
    """The kernel for the CUDA cores takes one query, and FlashAttention no mixed dtypes. XQA takes equally many queries
    from every sequence, fewer than 32, and no page under 16. FlashAttention-3 is invariant where it makes no splits.
    """
    if workload.invariant:
        return ["flash3"]
    if workload.dtype != DTYPE:
        return ["flash3-vllm"]
    most = max(workload.counts)
    unfit = ["flash3-vllm"] + ["flashinfer-cuda-cores"] * (most > 1)
    unfit += ["flashinfer-xqa"] * (workload.page_size < 16 or most >= 32 or min(workload.counts) < most)
    unfit += ["flash3", "flash4"] * (workload.cache_dtype != DTYPE)
    return [name for name in PEERS if name not in unfit]


def prepare(impl: str, inputs: Inputs) -> Decode:
    return ours(inputs) if impl == OURS else PEERS[impl](inputs)
