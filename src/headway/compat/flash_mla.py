"""FlashMLA's dense decoding interface."""

from typing import Any

import torch
from torch import Tensor

from headway.call.checks import check_types
from headway.decode.latent.api import mla_decode
from headway.decode.latent.problem import view_as_fp8

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """It holds nothing: the kernels split the work themselves, so one serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA's current releases, the arguments of its older ones are accepted and not needed."""
    return FlashMLASchedMeta(), None


def _check(q: Tensor, k_cache: Tensor, block_table: Tensor | None) -> None:
    check_types(q=q, k_cache=k_cache)
    if q.ndim != 4:
        raise ValueError(f"q must be [batch, queries, heads, width], got {tuple(q.shape)}")
    if k_cache.ndim != 4:
        raise ValueError(f"k_cache must be [pages, page_size, kv_heads, width], got {tuple(k_cache.shape)}")
    if k_cache.shape[2] == 0 or q.shape[2] % k_cache.shape[2]:
        raise ValueError(f"q's {q.shape[2]} heads must be a multiple of the {k_cache.shape[2]} heads of k_cache")
    if k_cache.itemsize == 1:
        view = view_as_fp8("k_cache[:, :, 0]") if k_cache.dtype == torch.uint8 else "pass k_cache[:, :, 0]"
        raise TypeError(
            f"k_cache is {k_cache.dtype}, but FlashMLA's dense decoding takes a cache of q's dtype, and no scale: "
            f"{view} to headway.mla_decode, with its cache_scale"
        )
    if block_table is None:
        raise ValueError("block_table is required")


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
    """The output `[B, Lq, H, head_dim_v]` and the natural LSE `[B, H, Lq]`, over `[pages, page_size, Hkv, D]`.

    Query head `h` uses KV head `h // (H // Hkv)`, and each KV head takes a call of `mla_decode`.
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
    _check(q, k_cache, block_table)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
    options: dict[str, Any] = {"block_table": block_table, "scale": scale, "v_dim": head_dim_v, "causal": causal}
    if k_cache.shape[2] == 1:
        out, lse = mla_decode(q, k_cache[:, :, 0], cache_seqlens, **options, return_lse=True)
    else:
        heads = zip(q.tensor_split(k_cache.shape[2], 2), k_cache.unbind(2), strict=True)
        results = [mla_decode(*head, cache_seqlens, **options, return_lse=True) for head in heads]
        out, lse = torch.cat([out for out, _ in results], 2), torch.cat([lse for _, lse in results], 1)
    return out, lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
