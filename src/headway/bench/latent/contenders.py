"""The calls that are timed: ours, the peers', and one that only reads the cache."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway
from headway.bench import flash3, packages
from headway.bench.latent.kernels.read import read_once
from headway.bench.latent.workloads import SCALE, V_DIM, WIDTH, Cache, Placement
from headway.bench.serving import Decode
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch


def ours(q: Tensor, cache: Cache, placement: Placement) -> Decode:
    data, options = placement.view(cache.data), placement.arguments()
    return lambda: headway.mla_decode(q, data, placement.lengths, scale=SCALE, cache_scale=cache.scale, **options)


def flashinfer(q: Tensor, cache: Cache, placement: Placement, backend: str) -> Decode:
    """Planned here, outside the timed call."""
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=q.device)
    wrapper = packages.load("flashinfer.mla").BatchMLAPagedAttentionWrapper(workspace, backend=backend)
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
        kv_data_type=cache.data.dtype,
    )
    parts = [part for x in (q.flatten(0, 1), placement.view(cache.data)) for part in x.split(V_DIM, -1)]
    scales = {} if cache.scale is None else dict.fromkeys(("ckv_scale", "kpe_scale"), float(cache.scale))
    return lambda: wrapper.run(*parts, **scales).view(batch, queries, heads, V_DIM)


def flash_attention3(q: Tensor, cache: Cache, placement: Placement) -> Decode:
    """It takes the rotary columns as q and k, and the latent ones as v and a second query against v."""
    (q_v, q), (v, k) = q.split(V_DIM, -1), placement.view(cache.data)[:, :, None].split(V_DIM, -1)
    return flash3.paged(q, k, v, placement.lengths, placement.table, q_v=q_v, softmax_scale=SCALE)


def legacy_options(flash_mla: ModuleType) -> dict[str, Any]:
    """Releases that keep the Hopper kernels beside newer ones call them legacy."""
    return {"use_legacy": True} if hasattr(flash_mla, "has_legacy") else {}


def flashmla(q: Tensor, cache: Cache, placement: Placement) -> Decode:
    """Its first call fills in the schedule, and later ones reuse it. Over an fp8 cache q is fp8 too."""
    package = packages.load("flash_mla")
    options = legacy_options(package)
    schedule, _ = package.get_mla_metadata()
    if cache.scale is not None:
        if not hasattr(package, "get_mla_decoding_metadata"):
            raise packages.Unavailable("this build of FlashMLA has no dense fp8 decoding")
        options["is_fp8_kvcache"] = True
        planned = package.get_mla_decoding_metadata(placement.lengths, q.shape[1] * q.shape[2], 1, **options)
        schedule.tile_scheduler_metadata, schedule.num_splits = planned
        options |= {"descale_q": torch.ones_like(cache.scale), "descale_k": cache.scale}
        q = q.to(cache.data.dtype)
    arguments = q, placement.view(cache.data)[:, :, None], placement.table, placement.lengths, V_DIM, schedule
    return lambda: package.flash_mla_with_kvcache(*arguments, softmax_scale=SCALE, causal=True, **options)[0]


class Peer(NamedTuple):
    """One that is `all_fp8` rounds q and the weights to the cache's format, and is held to a standard that does too."""

    prepare: Callable[[Tensor, Cache, Placement], Decode]
    format: str = "bf16"
    layouts: tuple[str, ...] = ("page 1", "page 64")
    all_fp8: bool = False


PEERS = {
    **{
        f"flashinfer-{backend}{suffix}": Peer(functools.partial(flashinfer, backend=backend), format)
        for format, suffix in (("bf16", ""), ("fp8", "-fp8"))
        for backend in ("fa3", "fa2")
    },
    "flash3": Peer(flash_attention3),
    "flashmla": Peer(flashmla, layouts=("page 64",)),
    "flashmla-fp8": Peer(flashmla, "fp8", ("page 64",), all_fp8=True),
}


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
