"""The peers that go through `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from headway.bench.dense.inputs import Inputs
from headway.bench.dense.terms import Terms

BLOCK = 128


def _compile(function: Callable[..., Any], **settings: Any) -> Callable[..., Tensor]:
    """For static shapes, which is the fastest. With `fullgraph`, what cannot compile raises and does not run slowly."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 4096  # each row and pass is a recompilation
    inductor.compile_threads = 1  # the warm-up has a process on every core, and the timings want none busy
    return torch.compile(function, dynamic=False, fullgraph=True, **settings)


@functools.cache
def flex() -> Callable[..., Tensor]:
    # A choice between launch settings that was timed in the warm-up, on a crowded card, must not be kept.
    return _compile(flex_attention, options={"autotune_local_cache": False})


def attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, **options: Any) -> Tensor:
    """FlexAttention has no sinks, but its LSE gives the share of each row's weight that the keys keep."""
    results: Any = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
    out, lse = results[0], results[1].lse
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype)  # type: ignore[no-any-return]


@functools.cache
def flex_with_sinks() -> Callable[..., Tensor]:
    return _compile(attend_with_sinks, options={"autotune_local_cache": False})


@functools.cache
def block_mask_maker() -> Callable[..., Any]:
    return _compile(create_block_mask)


def score_mod(terms: Terms, bias: Tensor | None) -> Callable[..., Tensor] | None:
    """A row has at most one of these."""
    softcap, slopes = terms.softcap, terms.alibi_slopes
    if bias is not None:
        by_head = bias.squeeze(0)
        return lambda s, b, h, i, j: s + by_head[h, i, j]
    if softcap is not None:
        return lambda s, b, h, i, j: softcap * torch.tanh(s / softcap)
    if slopes is not None:  # under the causal mask no distance is negative
        return lambda s, b, h, i, j: s + slopes[h] * (j - i)
    return None


@functools.cache
def autotuned_sdpa() -> Callable[..., Tensor]:
    def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, grouped: bool) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    # "max-autotune" but for its own CUDA graphs, which could not be replayed inside the benchmark's.
    return _compile(sdpa, mode="max-autotune-no-cudagraphs")


def block_mask(inputs: Inputs) -> BlockMask | None:
    """What `create_block_mask` would give, without its dense mask, which takes many gigabytes on long rows."""
    w, device = inputs.workload, inputs.device
    if inputs.terms.seen is not None:  # these rows are short enough
        return create_block_mask(inputs.seen, w.batch, None, w.q_len, w.kv_len, device=device, BLOCK_SIZE=BLOCK)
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
