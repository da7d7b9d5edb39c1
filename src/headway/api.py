"""The signatures of dense and paged attention. Each keyword has a row in `headway.call.arguments`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from headway.call.arguments import Window
from headway.call.checks import check_strided
from headway.call.custom.calls import ScoreMod
from headway.call.masks import Mask
from headway.decode.paged import ops as paged
from headway.dense import api as dense
from headway.dense.tilings import Plan

P = ParamSpec("P")


def _runs(run: Callable[..., Any]) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Make `run` the body of a signature. It gets the caller's arguments, and must have the same defaults.

    So no keyword can be forgotten on the way, and a call spends no time on those that it leaves out.
    """

    def decorate(signature: Callable[P, Any]) -> Callable[P, Any]:
        def call(*arguments: P.args, **keywords: P.kwargs) -> Any:
            signature(*arguments, **keywords)  # which refuses what does not fit it
            try:
                return run(*arguments, **keywords)
            except RuntimeError:  # PyTorch's own, which name no argument. Looking only now costs a good call nothing.
                if not torch.compiler.is_compiling():
                    check_strided(inspect.signature(signature).bind(*arguments, **keywords).arguments)
                raise

        # Dynamo counts recompilations for each code object, and tracebacks show its name.
        call.__code__ = call.__code__.replace(co_name=signature.__name__)
        return functools.wraps(signature)(call)

    return decorate


@_runs(dense.attend)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    mask: Tensor | Mask | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    return_max_score: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
    plan: Plan | str | None = None,
) -> Any:
    """softmax(scale * q k^T) v, with gradients for q, k, v, `bias` and `sinks`.

    Args:
        q: `[B, Lq, H, D]`, with any strides.
        k: `[B, Lk, Hkv, D]`. Query head `h` uses KV head `h // (H // Hkv)`.
        v: `[B, Lk, Hkv, Dv]`.
        causal: a query sees only the keys up to its position.
        window: `(left, right)`, how many keys it sees on either side of its position. None is no limit.
        q_offset: query `i` stands at key position `i + q_offset`. An int, or an int tensor `[B]`. The default is
            `Lk - Lq`, and 0 is PyTorch's alignment. With lengths and `Lq != Lk` there is no default.
        q_lengths: an int tensor `[B]`. Later rows are hidden, whatever they hold.
        kv_lengths: the same for keys. Lengths never move the diagonal.
        mask: bools that broadcast to `[B, H, Lq, Lk]`, True where seen, or a `Mask`. A key must meet every condition.
        scale: by default `D ** -0.5`.
        bias: added to the scores, to which it broadcasts. A value at or below its dtype's minimum hides the key.
        softcap: turns a scaled score `s` into `softcap * tanh(s / softcap)`, before the bias.
        alibi_slopes: `[H]` or `[B, H]`. A score loses its slope times the key's distance from the query's position.
        score_mod: FlexAttention's `fn(score, b, h, q_idx, kv_idx)`, in ordinary PyTorch. It comes after all of those,
            and -inf hides a key. The tensors that it reads get gradients.
        sinks: `[H]`, one more logit in each row's denominator and LSE. It is neither scaled nor capped.
        dropout: the probability that a weight is dropped. It does not change the LSE.
        dropout_seed: an int64 tensor of one element, on q's device, to use in place of PyTorch's generator.
        q_descale: for fp8 inputs, a float32 factor of q that broadcasts to `[B, Hkv]`. They have no backward.
        k_descale: the same for k.
        v_descale: the same for v.
        out_dtype: by default q's, or bfloat16 for fp8.
        layout: "bshd", or "bhsd" to swap the middle axes of q, k, v and the output.
        return_lse: also return each row's log-sum-exp, float32 `[B, H, Lq]` and differentiable.
        return_max_score: also return, last, each row's largest seen score, shaped as the LSE. It has no gradient.
        deterministic: make gradients bitwise repeatable. By default as `torch.use_deterministic_algorithms` says.
        backend: "hopper", "triton" or "reference". By default the fastest that can serve the call.
        plan: kernels, tiles and splits to take in place of the planner's: a plan from `explain`, or one or more of
            its `candidates` joined by "+".

    Returns:
        The output `[B, Lq, H, Dv]`, or with `return_lse` the pair `(out, lse)`. A row that sees no key has output 0,
        LSE -inf (or its sink) and no gradient.
    """


@_runs(dense.attend_packed)
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    mask: Tensor | Mask | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_max_score: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
    plan: Plan | str | None = None,
) -> Any:
    """`attention` over sequences packed end to end.

    q is `[Tq, H, D]`, k and v are `[Tk, Hkv, D]`, and the LSE is `[H, Tq]`. Sequence `b` has the rows from
    `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and likewise for keys. Rows outside every sequence get output and
    gradients of 0. Positions and lengths count within a sequence, and `q_offset` defaults to its keys less its rows.
    `max_seqlen_q` and `max_seqlen_k` are hints to the plan: a wrong one cannot make a result wrong.
    `mask` and `bias` are indexed within each sequence too, and the rows and keys that they do not cover are hidden.
    """


@_runs(paged.attend)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attend from each sequence's newest positions to its cached keys and values. There is no gradient.

    Args:
        q: `[B, Lq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`. Query head `h` uses KV head `h // (H // Hkv)`.
        k_cache: `[pages, page_size, Hkv, D]`, of q's dtype or fp8. It is read in place, through any strides.
        v_cache: `[pages, page_size, Hkv, Dv]`, of the same dtype.
        kv_lengths: an int tensor `[B]`, which counts the queries' own keys too. It is read on the device.
        block_table: an int tensor `[B, max_pages]`. Key `j` of sequence `b` is in row `j % page_size` of page
            `block_table[b, j // page_size]`. Without one, page `b` is sequence `b`.
        cu_seqlens_q: an int tensor `[B + 1]`, read on the device. Sequence `b` then has q's rows from
            `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and their number is its `Lq`. Other rows see no key.
        max_seqlen_q: a hint of the largest such number, by which tiles are chosen. A wrong one costs only time.
        causal: a query sees only the keys up to its position.
        draft_mask: bools `[B, n, n]`, n up to 64, as for a tree of draft tokens. Whether query `i` sees the key at
            query `j`'s position, in place of what `causal` says of those two.
        window: `(left, right)`, how many keys it sees on either side of its position. None is no limit.
        q_offset: query `i` stands at key position `i + q_offset`. An int, or an int tensor `[B]`. The default is
            `kv_lengths - Lq`.
        q_lengths: an int tensor `[B]`. Later rows are hidden, whatever they hold. It does not move the diagonal,
            so with several queries and a causal mask, window or slopes, `q_offset` is required.
        scale: by default `D ** -0.5`.
        softcap: a score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]` or `[B, H]`. The score of key `j` then loses `slope * abs(position - j)`.
        score_mod: `fn(score, b, h, position, j)`, which comes last, as in `attention`.
        sinks: `[H]`, one more logit in each row's denominator.
        q_descale: float32 that broadcasts to `[B, Hkv]`. An fp8 q stands for its values times this.
        k_descale: the same for an fp8 `k_cache`.
        v_descale: the same for an fp8 `v_cache`.
        out_dtype: by default q's dtype, or bfloat16 for an fp8 q.
        layout: "bshd", or "bhsd" to swap the middle axes of both caches, and of a q and an output that have four.
        return_lse: also return each row's log-sum-exp, float32 `[B, H, Lq]`, or `[H, T]` with `cu_seqlens_q`.
        batch_invariant: give a token the same bits in any batch, and whether it is decoded or part of a prompt.
        out: where to write the output.
        backend: "hopper", "triton" or "reference". By default a kernel on a GPU, and the reference elsewhere.

    Returns:
        The output, shaped as q with heads of `Dv`, or with `return_lse` the pair `(out, lse)`. A row that sees no key
        has output 0, and LSE -inf or its sink. A length beyond the table or the page, a seen key whose page is outside
        the cache, or a bound that falls or leaves q, is an error on the CPU. On a GPU it gives that sequence NaN.
    """
