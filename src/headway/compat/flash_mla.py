"""FlashMLA's interfaces for dense decoding, sparse decoding and sparse prefill."""

from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.call.checks import check_meta, check_types, fill, meta
from headway.compat._arguments import constant
from headway.decode.latent.api import attend_to_lists, mla_decode
from headway.decode.latent.storage import view_as_fp8
from headway.decode.latent.token_formats import format_of

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """It holds nothing: the kernels split the work themselves, so one serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA's current releases, the arguments of its older ones are accepted and not needed."""
    return FlashMLASchedMeta(), None


def _check(q: Tensor, k_cache: Tensor, is_fp8_kvcache: bool) -> None:
    check_types(q=q, k_cache=k_cache)
    if q.ndim != 4:
        raise ValueError(f"q must be [batch, queries, heads, width], got {tuple(q.shape)}")
    if k_cache.ndim != 4:
        raise ValueError(f"k_cache must be [pages, page_size, kv_heads, width], got {tuple(k_cache.shape)}")
    if k_cache.shape[2] == 0 or q.shape[2] % k_cache.shape[2]:
        raise ValueError(f"q's {q.shape[2]} heads must be a multiple of the {k_cache.shape[2]} heads of k_cache")
    if k_cache.itemsize == 1 and format_of(torch.uint8, k_cache.shape[-1]) is None:
        view = view_as_fp8("k_cache[:, :, 0]") if k_cache.dtype == torch.uint8 else "pass k_cache[:, :, 0]"
        raise TypeError(
            f"k_cache is {k_cache.dtype}, but its {k_cache.shape[-1]} bytes to a token hold no scales, as 656, 584 "
            "and 528 do, and FlashMLA has no argument for one: "
            f"{view} to headway.mla_decode, with its cache_scale"
        )
    if bool(is_fp8_kvcache) != (k_cache.itemsize == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache is {k_cache.dtype}")


def _as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache


def _source(q: Tensor, **given: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """A cache, its indices and each sequence's count of them, by the caller's names, as `sparse_mla` takes them."""
    (cache_name, cache), (indices_name, indices), (counts_name, counts) = given.items()
    check_types(**{cache_name: cache})
    if cache.ndim != 4 or cache.shape[2] != 1:
        raise ValueError(f"{cache_name} must be [pages, page_size, 1, width] with indices, got {tuple(cache.shape)}")
    check_meta(indices_name, meta(indices_name, indices), (*q.shape[:2], "topk"), (torch.int32,), q.device, "q")
    if counts is not None:
        check_meta(counts_name, meta(counts_name, counts), q.shape[:1], INTS, q.device, "q")
        counts = counts[:, None].expand(q.shape[:2])
    return _as_bytes(cache)[:, :, 0], indices, counts


def _check_sinks(attn_sink: Tensor | None, q: Tensor) -> None:
    if attn_sink is not None:
        check_meta("attn_sink", meta("attn_sink", attn_sink), q.shape[-2:-1], (torch.float32,), q.device, "q")


def _refuse(reason: str, **arguments: Any) -> None:
    for name, x in arguments.items():
        if x is not None:
            raise ValueError(f"{name} {reason}")


def _marked(lse: Tensor) -> Tensor:
    """FlashMLA gives a row that sees no key an LSE of +inf."""
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _dense(q: Tensor, cache: Tensor, lengths: Any, out: Tensor | None, **options: Any) -> Any:
    if options["block_table"] is None or lengths is None:
        raise ValueError("block_table and cache_seqlens are required, unless there are indices")
    if cache.shape[2] == 1:
        return mla_decode(q, cache[:, :, 0], lengths, **options, return_lse=True, out=out)
    heads = zip(q.tensor_split(cache.shape[2], 2), cache.unbind(2), strict=True)
    results = [mla_decode(*head, lengths, **options, return_lse=True) for head in heads]
    joined, lse = torch.cat([x for x, _ in results], 2), torch.cat([x for _, x in results], 1)
    return joined if out is None else fill("out", out, joined), lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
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
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output `[B, Lq, H, head_dim_v]` and the natural LSE `[B, H, Lq]`, over `[pages, page_size, Hkv, D]`.

    Query head `h` uses KV head `h // (H // Hkv)`, and each KV head takes a call of `mla_decode`. With `indices`, which
    take the place of `block_table` and `cache_seqlens`, it is a call of `sparse_mla`. As in FlashMLA, the LSE leaves
    out `attn_sink`, and is +inf in a row that sees no key.
    """
    _check(q, k_cache, is_fp8_kvcache)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else constant("softmax_scale", softmax_scale)
    second: dict[str, Any] = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    if indices is None:
        _refuse("belongs to sparse decoding, and needs indices", attn_sink=attn_sink, topk_length=topk_length, **second)
        options = {"scale": scale, "v_dim": head_dim_v, "causal": causal, "batch_invariant": enable_batch_invariant}
        result, lse = _dense(q, _as_bytes(k_cache), cache_seqlens, out, block_table=block_table, **options)
        return result, _marked(lse)
    if causal:
        raise ValueError("causal must be False with indices, which hold the mask")
    if extra_k_cache is None:
        _refuse("needs extra_k_cache", **second)
    _check_sinks(attn_sink, q)
    first = _source(q, k_cache=k_cache, indices=indices, topk_length=topk_length)
    extra = None if extra_k_cache is None else _source(q, **second)
    result, statistics = attend_to_lists(
        q, first, extra, attn_sink, scale, head_dim_v, out, batch_invariant=enable_batch_invariant, keys_only=True
    )
    return result, _marked(statistics[0])


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output `[T, H, d_v]`, and each row's largest score and natural LSE, `[T, H]`, over kv `[slots, 1, D]`.

    `indices` is `[T, 1, topk]`. As in FlashMLA, one beyond kv is a gap too, the last two results leave out `attn_sink`,
    and the LSE is +inf in a row that sees no key.
    """
    check_types(q=q)
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, width], got {tuple(q.shape)}")
    check_meta("kv", meta("kv", kv), ("slots", 1, q.shape[2]), (q.dtype,), q.device, "q")
    check_meta("indices", meta("indices", indices), (q.shape[0], 1, "topk"), (torch.int32,), q.device, "q")
    if topk_length is not None:
        check_meta("topk_length", meta("topk_length", topk_length), q.shape[:1], INTS, q.device, "q")
    _check_sinks(attn_sink, q)
    source = kv[:, 0], indices.where(indices < kv.shape[0], -1)[:, 0], topk_length
    result, statistics = attend_to_lists(q, source, None, attn_sink, sm_scale, d_v, out, keys_only=True)
    statistics = statistics.mT.contiguous()
    return result, statistics[1], _marked(statistics[0])
