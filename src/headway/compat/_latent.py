"""`qv`, whose product with the values joins the scores.

That is latent attention: v is the latent, and k its rotary part. Where it cannot run as dense attention over wider
heads, `mla_decode` serves it.
"""

from typing import Any

import torch
from torch import Tensor

from headway.call.problem import FP8, MAX_DIM
from headway.compat._places import Places, even_bounds, tokens_of
from headway.decode.latent.api import mla_decode
from headway.decode.latent.plan import HOPPER_WIDTHS
from headway.runtime.operator import refuse_gradients

_WHERE = f"qv over a cache, or with heads of over {MAX_DIM} in all"


def decodes(q: Tensor, qv: Tensor, at: Places) -> bool:
    return at.page_table is not None or q.shape[-1] + qv.shape[-1] > MAX_DIM


def check(q: Tensor, k: Tensor, qv: Tensor, at: Places, options: dict[str, Any], chunk: int) -> None:
    """Refuse what headway cannot combine with `qv`."""
    if q.dtype in FP8 or k.dtype in FP8:
        raise NotImplementedError(f"qv cannot be combined with fp8, got queries of {q.dtype} and keys of {k.dtype}")
    if not decodes(q, qv, at):
        return
    asked = {
        "window_size": options["window"],
        "softcap": options["softcap"],
        "attention_chunk": chunk or None,
    }
    for name, value in asked.items():
        if value is not None:
            raise NotImplementedError(f"{name} cannot be combined with {_WHERE}")
    if k.shape[-2] != 1:
        raise NotImplementedError(f"{_WHERE}, needs one KV head, got {k.shape[-2]}")


def _decode(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, lengths: Tensor, options: dict[str, Any], **where: Any) -> Any:
    return mla_decode(
        (qv, q),
        (v.squeeze(-2), k.squeeze(-2)),
        lengths,
        scale=(q.shape[-1] + qv.shape[-1]) ** -0.5 if options["scale"] is None else options["scale"],
        sinks=options.get("sinks"),
        v_dim=v.shape[-1],
        causal=options["causal"],
        batch_invariant=options.get("batch_invariant", False),
        return_lse=True,
        **where,
    )


def attend(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, at: Places, options: dict[str, Any]) -> Any:
    """The output and the LSE of a checked call.

    Each row becomes a sequence of its own under `seqused_q`, and in a packed call that the Hopper kernels could serve.
    """
    sinks = [("learnable_sink", x) for x in (options.get("sinks"),) if x is not None]
    refuse_gradients(f"{_WHERE},", (("q", q), ("k", k), ("v", v), ("qv", qv), *sinks))
    lengths, rows, bounds = at.keys(q, k), at.rows(q), at.cu_seqlens_q
    table = None if at.page_table is None else at.page_table.int()
    starts = None if at.cu_seqlens_k is None else at.cu_seqlens_k[:-1]
    if bounds is None and at.seqused_q is None:
        return _decode(q, k, v, qv, lengths, options, block_table=table, kv_starts=starts)
    if at.seqused_q is None and (sinks or (qv.shape[-1], q.shape[-1]) != HOPPER_WIDTHS):
        packing = {"cu_seqlens_q": bounds, "max_seqlen_q": at.max_seqlen_q}
        return _decode(q, k, v, qv, lengths, options, block_table=table, kv_starts=starts, **packing)
    shape, heads = q.shape[:-2], q.shape[-2]
    if at.batch(q) == 0:
        out, lse = torch.zeros_like(qv), q.new_full((*shape, heads), -torch.inf, dtype=torch.float32)
    else:
        b, row = tokens_of(q.flatten(0, -3), even_bounds(q) if bounds is None else bounds)
        lengths = lengths[b] - (rows[b] - 1 - row) * options["causal"]
        lengths = lengths.clamp(min=0).where((row >= 0) & (row < rows[b]), 0)
        if starts is None:
            where = {"block_table": b[:, None].int() if table is None else table[b]}
        else:
            where = {"kv_starts": starts[b]}
        out, lse = _decode(q.flatten(0, -3)[:, None], k, v, qv.flatten(0, -3)[:, None], lengths, options, **where)
    return out.view(qv.shape), lse.view(*shape, heads).mT.contiguous()
