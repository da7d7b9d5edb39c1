"""The two functions of FlashAttention 4's `flash_attn.cute`.

Tensors are `[B, L, H, D]`, or `[T, H, D]` when packed. A causal mask aligns bottom-right, None or a negative side is no
limit in `window_size`, and the LSE of a row that sees no key is -inf, or its sink. `num_splits`, `pack_gqa`, `config`,
`min_seqlen_k`, and the arguments that begin with `gather_bwd` or end in `scheduler_metadata`, only tune
FlashAttention's kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor

from headway.call.checks import check_types
from headway.call.problem import DESCALES, DTYPES
from headway.compat import _routes
from headway.compat._arguments import WindowSize, check_tuning, count, longest, scoring, training
from headway.compat._places import Places, expect
from headway.runtime.operator import refuse_gradients

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]

# FlashAttention takes a call whose k is its v, of this size, for latent attention with no rotary part.
_LATENT = 512


class TensorwiseScales(NamedTuple):
    """The descales of fp8 inputs, each float32 `[B, Hkv]`, or None for 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def _refuse(advice: str, **arguments: Any) -> None:
    for name, x in arguments.items():
        if x is not None and not (isinstance(x, list | tuple) and len(x) == 0):
            raise NotImplementedError(f"headway cannot honour {name}: {advice}")


def _descales(scales: Any) -> dict[str, Any]:
    """FlashAttention's own class of the same fields serves too."""
    if scales is None:
        return {}
    if getattr(scales, "_fields", None) != TensorwiseScales._fields:
        raise NotImplementedError(f"scales must be TensorwiseScales or None, got {type(scales).__name__}")
    return dict(zip(DESCALES, scales, strict=True))


def _attend(q: Any, k: Any, v: Any, qv: Any, sinks: Any, at: Places, options: dict[str, Any]) -> tuple[Tensor, Any]:
    check_types(v=v)
    shared = k is v and v.shape[-1:] == (_LATENT,)
    if shared and q is not None and qv is not None:
        raise ValueError(f"q must be None beside qv when k is v, of head size {_LATENT}: FlashAttention would drop it")
    heads_last = shared or qv is not None
    if q is None and qv is not None and (k is None or shared):
        q, k, qv = qv, v, None
        if options.get("k_descale") is None:
            options["k_descale"] = options.get("v_descale")
    check_types(q=q, k=k)
    if sinks is not None:
        expect("learnable_sink", sinks, q, DTYPES, *q.shape[-2:-1])
        options["sinks"] = sinks if sinks.dtype == q.dtype else sinks.float()
    given = {
        name: x
        for name, x in {"q": q, "k": k, "v": v, "qv": qv, "learnable_sink": sinks}.items()
        if isinstance(x, Tensor)
    }
    if at.page_table is not None:
        refuse_gradients("a call with a page_table", given.items())
    asked = options["return_lse"]
    options["return_lse"] = asked or any(x.requires_grad for x in given.values())
    out, lse = _routes.attend(q, k, v, qv, at, options)
    if not options["return_lse"]:
        return out, None
    lse = lse.mT.contiguous() if heads_last else lse
    return out, lse if asked else lse.detach()


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Any]:
    """The output `[B, Lq, H, Dv]` and the LSE `[B, H, Lq]`, always as a pair.

    The LSE is None unless `return_lse` is set, which gives it a gradient, or an input requires a gradient.
    The product of `qv` `[B, Lq, H, Dv]` with v is added to the scores. q and k may then both be None, and the heads are
    the LSE's last axis.
    """
    _refuse("use headway.attention with a Mask", block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    scores = softmax_scale, causal, window_size, learnable_sink, softcap, num_splits, pack_gqa, deterministic
    mods = score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, aux_tensors, aux_scalars
    places = None, None, None, None, None, None, None, gather_kv_indices, None
    return flash_attn_varlen_func(q, k, v, qv, *places, *scores, *mods, return_lse, scales=scales)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Any]:
    """`flash_attn_func`, in which a side that has bounds is packed. For packed queries the LSE is `[H, Tq]`.

    `seqused_q` and `seqused_k` end each sequence early, and its last used row then meets its last used key.
    With a `page_table`, k and v are `[pages, page_size, Hkv, D]`, and there is no gradient. `seqlen_k_per_split` then
    asks for bits that do not depend on the batch.
    """
    mods = {"score_mod": score_mod, "score_mod_bwd": score_mod_bwd, "mask_mod": mask_mod}
    _refuse(
        "it cannot run CuTe functions, so use headway.attention",
        **mods,
        aux_tensors=aux_tensors,
        aux_scalars=aux_scalars,
    )
    _refuse(
        "use headway.attention with a Mask",
        block_sparse_tensors=block_sparse_tensors,
        gather_kv_indices=gather_kv_indices,
    )
    check_tuning(num_splits, pack_gqa)
    options = scoring(softmax_scale, causal, window_size, softcap) | training(deterministic, return_lse)
    options |= _descales(scales)
    if page_table is None:
        _refuse("only a call with a page_table can be batch-invariant", seqlen_k_per_split=seqlen_k_per_split)
    elif seqlen_k_per_split is not None:
        count("seqlen_k_per_split", seqlen_k_per_split, least=1)
        options["batch_invariant"] = True
    hints = longest(max_seqlen_q), longest(max_seqlen_k)
    at = Places(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table, *hints)
    return _attend(q, k, v, qv, learnable_sink, at, options)
