"""FlashMLA's dense decoding interface."""

from typing import Any

import torch
from torch import Tensor

import headway

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """It holds nothing: the kernels split the work themselves, so one serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA's current releases, the arguments of its older ones are accepted and not needed."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output `[B, Lq, H, head_dim_v]` and the natural LSE `[B, H, Lq]`, over a cache `[pages, page_size, 1, D]`.

    The LSE of a row that sees no key is +inf, as FlashMLA's is. The arguments of its sparse decoding are refused.
    """
    sparse = {
        "is_fp8_kvcache": is_fp8_kvcache or None,
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name, value in sparse.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} belongs to FlashMLA's sparse decoding, which headway does not have. "
                "For a quantised cache, see headway.mla_decode"
            )
    if k_cache.ndim != 4 or k_cache.shape[2] != 1:
        raise ValueError(f"k_cache must be [pages, page_size, 1, width], got {tuple(k_cache.shape)}")
    if block_table is None:
        raise ValueError("block_table is required")
    out, lse = headway.mla_decode(
        q,
        k_cache[:, :, 0],
        cache_seqlens,
        block_table=block_table,
        scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        v_dim=head_dim_v,
        causal=causal,
        return_lse=True,
    )
    return out, lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
