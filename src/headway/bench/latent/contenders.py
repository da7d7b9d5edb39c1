"""The calls that are timed: ours, FlashInfer's, and one that only reads the cache."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

import headway
from headway.bench.latent.kernels.read import read_once
from headway.bench.latent.workloads import SCALE, V_DIM, WIDTH, Cache, Placement
from headway.device.arguments import Long, Pointer
from headway.device.launch import Launch

Decode = Callable[[], Tensor]
FLASHINFER_BACKENDS = ("fa3", "fa2")


def ours(q: Tensor, cache: Cache, placement: Placement) -> Decode:
    data, options = placement.view(cache.data), placement.arguments()
    return lambda: headway.mla_decode(q, data, placement.lengths, scale=SCALE, cache_scale=cache.scale, **options)


def flashinfer(q: Tensor, cache: Cache, placement: Placement, backend: str) -> Decode:
    """Planned here, outside the timed call."""
    if not q.is_cuda:
        raise RuntimeError("it needs a GPU")
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=q.device)
    wrapper = importlib.import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    batch, queries, heads, _ = q.shape
    wrapper.plan(
        qo_indptr=torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries,
        kv_indptr=torch.nn.functional.pad(placement.page_counts.cumsum(0), (1, 0)).int(),
        kv_indices=placement.pages,
        kv_len_arr=placement.lengths,
        num_heads=heads,
        head_dim_ckv=V_DIM,
        head_dim_kpe=WIDTH - V_DIM,
        page_size=placement.page_size,
        causal=queries > 1,
        sm_scale=SCALE,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
    )
    parts = [part for x in (q.flatten(0, 1), placement.view(cache.data)) for part in x.split(V_DIM, -1)]
    return lambda: wrapper.run(*parts).view(batch, queries, heads, V_DIM)


def floor(latents: Tensor, size: int) -> Callable[[], object]:
    """Read the first `size` bytes of `latents`, and do no more."""
    words = latents.view(torch.int32).flatten()[: size // 4]
    if not words.is_cuda:
        return words.max
    block = 4096
    sums = words.new_empty(-(-len(words) // block))
    args = (Pointer("words", torch.int32), Pointer("sums", torch.int32), Long(len(words) // 4 * 4, 4), block)
    launch = Launch(read_once, words.device, (len(sums),), args)
    return lambda: launch({"words": words, "sums": sums})
