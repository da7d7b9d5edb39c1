"""The public call of paged attention."""

from typing import Any

import torch
from torch import Tensor

from headway.dense.options import check_flag, settings
from headway.dense.paged import ops
from headway.dense.paged.problem import Inputs, Options, check_types


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attend from each sequence's newest positions to its cached keys and values. There is no gradient.

    Args:
        q: `[B, Lq, H, D]`. Query head `h` uses KV head `h // (H // Hkv)`.
        k_cache: `[pages, page_size, Hkv, D]`, of q's dtype or fp8. It is read in place, through any strides.
        v_cache: `[pages, page_size, Hkv, Dv]`, of the same dtype.
        kv_lengths: an int tensor `[B]`, which counts the queries' own keys too. It is read on the device, and clamped
            to what the table or the page can hold.
        block_table: an int tensor `[B, max_pages]`. Key `j` of sequence `b` is in row `j % page_size` of page
            `block_table[b, j // page_size]`. Without one, page `b` is sequence `b`.
        causal: a query sees only the keys up to its position.
        window: `(left, right)`, how many keys it sees on either side of its position. None is no limit.
        q_offset: query `i` stands at key position `i + q_offset`. An int, or an int tensor `[B]`. The default is
            `kv_lengths - Lq`.
        q_lengths: an int tensor `[B]`. Later rows are hidden, whatever they hold. It does not move the diagonal.
        scale: by default `D ** -0.5`.
        softcap: a score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]` or `[B, H]`. The score of key `j` then loses `slope * abs(position - j)`.
        sinks: `[H]`, one more logit in each row's denominator.
        q_descale: float32 that broadcasts to `[B, Hkv]`. An fp8 q stands for its values times this.
        k_descale: the same for an fp8 `k_cache`.
        v_descale: the same for an fp8 `v_cache`.
        out_dtype: by default q's dtype, or bfloat16 for an fp8 q.
        layout: "bshd", or "bhsd" to swap the middle axes of q, both caches and the output.
        return_lse: also return each row's log-sum-exp, float32 `[B, H, Lq]`.
        backend: "triton" or "reference". By default the kernel on a GPU, and the reference elsewhere.

    Returns:
        The output `[B, Lq, H, Dv]`, or with `return_lse` the pair `(out, lse)`. A row that sees no key has output 0,
        and LSE -inf or its sink.
    """
    check_flag("return_lse", return_lse)
    terms: dict[str, Any] = {"scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes, "out_dtype": out_dtype}
    extras, checked = settings(k_cache, layout, causal, window, q_offset, **terms, backend=backend)
    options = Options(
        layout, checked.left, checked.right, checked.offset, checked.scale, checked.softcap, out_dtype, backend
    )
    indices, descales = (kv_lengths, block_table, extras.q_offset, q_lengths), (q_descale, k_descale, v_descale)
    tensors = Inputs(q, k_cache, v_cache, *indices, alibi_slopes, sinks, *descales)
    check_types(tensors)
    results = ops.attend(tensors, options)
    return results if return_lse else results[0]
