"""The peers that go through `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    flex_attention,
)

from headway.bench.dense import inductor
from headway.bench.dense.calls import Setup
from headway.bench.dense.inputs import Inputs, Operands
from headway.bench.dense.terms import CHOSEN_BLOCK, Terms
from headway.bench.packages import Unavailable

BLOCK = 128


def attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, **options: Any) -> Tensor:
    """FlexAttention has no sinks, but its LSE gives the share of each row's weight that the keys keep."""
    results: Any = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
    out, lse = results[0], results[1].lse
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype)  # type: ignore[no-any-return]


def score_mod(
    terms: Terms, tanh: Callable[[Tensor], Tensor], bias: Tensor | None = None, table: Tensor | None = None
) -> Callable[..., Tensor] | None:
    """A row has at most one of these. A key mask is among them, since a block mask would be made in every call."""
    softcap, slopes = terms.softcap, terms.alibi_slopes
    if bias is not None:
        by_head = bias.squeeze(0)
        return lambda s, b, h, i, j: s + by_head[h, i, j]
    if table is not None:
        return lambda s, b, h, i, j: s + table[(i - j).abs(), h]
    if terms.key_mask is not None:
        shown = terms.key_mask[:, 0, 0]
        return lambda s, b, h, i, j: torch.where(shown[b, j], s, -float("inf"))
    if softcap is not None:
        return lambda s, b, h, i, j: softcap * tanh(s / softcap)
    if slopes is not None:  # under the causal mask no distance is negative
        return lambda s, b, h, i, j: s + slopes[h] * (j - i)
    return None


def _flex(inputs: Inputs, operands: Operands, tanh: Callable[[Tensor], Tensor], **options: Any) -> Setup:
    w, terms = inputs.workload, inputs.terms
    function = inductor.compiled(flex_attention if terms.sinks is None else attend_with_sinks, inductor.TUNED)
    options |= {"scale": w.scale, "enable_gqa": w.heads != w.kv_heads}
    prepared = block_mask(inputs) if terms.blocks is None else None

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, **read: Tensor) -> Any:
        mask = prepared if terms.blocks is None else _from_lists(terms.blocks, inputs)
        tensors = (q, k, v) if sinks is None else (q, k, v, sinks)
        return function(*tensors, score_mod=score_mod(terms, tanh, **read), block_mask=mask, **options)

    return Setup(attend, operands, learned=terms.learned)


def flex_in_triton(inputs: Inputs) -> Setup:
    """Its backward has no atomic adds to dQ, so it is deterministic as it stands."""
    return _flex(inputs, inputs.bhsd, inductor.approximate_tanh)


def flex_in_flash4(inputs: Inputs) -> Setup:
    """Its functions become code for FlashAttention-4's kernels, where Triton's inline assembly has no place."""
    if "BACKEND" not in FlexKernelOptions.__annotations__:
        raise Unavailable(f"FlexAttention has no FLASH back end in torch {torch.__version__}")
    setup = _flex(inputs, inputs.bshd, torch.tanh, kernel_options={"BACKEND": "FLASH"})
    return setup._replace(deterministic=inputs.terms.deterministic)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, grouped: bool) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def autotuned_sdpa(inputs: Inputs) -> Setup:
    w, sdpa = inputs.workload, inductor.compiled(_sdpa, inductor.TUNED)
    return Setup(functools.partial(sdpa, causal=w.mask == "causal", grouped=w.heads != w.kv_heads), inputs.bhsd)


def block_mask(inputs: Inputs) -> BlockMask | None:
    """What `create_block_mask` would give, without its dense mask, which takes many gigabytes on long rows."""
    w, device = inputs.workload, inputs.device
    if inputs.terms.seen is not None and inputs.terms.key_mask is None:
        return _by_strips(inputs)
    if w.mask == "none":
        return None
    lengths = inputs.kv_lengths

    def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j <= i

    def within_length(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j < lengths[b]

    # The keys that a block's first and last rows see, as `[B or 1, 1, query blocks]`.
    first_rows = torch.arange(0, w.q_len, BLOCK, device=device)[None, None]
    if w.mask == "causal":
        fewest, most = first_rows + 1, (first_rows + BLOCK).clamp(max=w.q_len)
    else:
        fewest = most = lengths[:, None, None] + torch.zeros_like(first_rows)
    full, visited = fewest // BLOCK, (most + BLOCK - 1) // BLOCK
    blocks = torch.arange(-(-w.kv_len // BLOCK), device=device).repeat(*full.shape, 1)
    return BlockMask.from_kv_blocks(
        (visited - full).int(),
        ((blocks + full[..., None]) % blocks.shape[-1]).int(),
        full.int(),
        blocks.int(),
        BLOCK_SIZE=BLOCK,
        mask_mod=causal if w.mask == "causal" else within_length,
        seq_lengths=(w.q_len, w.kv_len),
    )


def _from_lists(lists: Tensor, inputs: Inputs) -> BlockMask:
    """Every listed block is a full one. Its lists must have room for all the blocks of keys."""
    w, counts = inputs.workload, lists.new_full(lists.shape[:-1], lists.shape[-1])
    lists = F.pad(lists, (0, w.kv_len // CHOSEN_BLOCK - lists.shape[-1]))
    partial = torch.zeros_like(counts), torch.zeros_like(lists)
    return BlockMask.from_kv_blocks(*partial, counts, lists, BLOCK_SIZE=CHOSEN_BLOCK, mask_mod=inputs.seen)


def _by_strips(inputs: Inputs) -> BlockMask:
    """For any mask, which is evaluated on one block of rows at a time."""
    w = inputs.workload
    b, rows, keys = (torch.arange(n, device=inputs.device) for n in (w.batch, w.q_len, w.kv_len))
    b, strips = b[:, None, None], []
    for i in rows.split(BLOCK):
        seen = inputs.seen(b, b * 0, i[:, None], keys).expand(w.batch, len(i), w.kv_len).sum(1)
        strips.append(F.pad(seen, (0, -w.kv_len % BLOCK)).unflatten(1, (-1, BLOCK)).sum(2))
    counts = torch.stack(strips, 1)[:, None]
    partial, full = (
        (kind.sum(-1).int(), kind.int().argsort(dim=-1, descending=True, stable=True).int())
        for kind in ((counts > 0) & (counts < BLOCK**2), counts == BLOCK**2)
    )
    lengths = w.q_len, w.kv_len
    return BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=BLOCK, mask_mod=inputs.seen, seq_lengths=lengths)
