"""The public calls of the trace. Each takes its operator's arguments, on any device: meta tensors cost no memory."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from headway.call.arguments import named_settings
from headway.call.checks import check_flag, check_types
from headway.decode.latent import api as latent_api
from headway.decode.latent.problem import describe
from headway.decode.latent.storage import view_of
from headway.dense import api as dense_api
from headway.depth import api, launches, plan
from headway.runtime.card import Card
from headway.tracing.base import Trace
from headway.tracing.cards import choose_card
from headway.tracing.delta import DeltaTrace
from headway.tracing.dense import DenseTrace
from headway.tracing.dense_call import prepare
from headway.tracing.depth import DepthTrace
from headway.tracing.latent import MOST_SEQUENCES, DecodeTrace, MergeTrace
from headway.tracing.remainder import RemainderTrace


def _check_pass(pass_name: str, known: Sequence[str], operator: str) -> None:
    if pass_name not in known:
        raise ValueError(f"the pass must be one of {', '.join(known)} for {operator}, got {pass_name!r}")


def _values_of(name: str, x: Tensor) -> Tensor:
    if x.is_meta:
        raise ValueError(f"{name} must hold values, and so cannot be a meta tensor")
    return x.cpu().contiguous()


def trace(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    pass_name: str = "forward",
    tile: tuple[int, int] | int | None = None,
    card: str | Card | None = None,
    **options: Any,
) -> Trace:
    """What each program of a kernel of `attention` does with these arguments. It needs no GPU. Print it to read it.

    Args:
        pass_name: "forward", or from the backward "delta", "dkdv" or "dq".
        tile: `(queries, keys)`, to trace the portable kernel with any tile in place of the plan's. For "delta" the
            rows alone will do.
        card: "h100", "a100" or "rtx3090". By default the tensors' own GPU, and an H100 if they are on none.
        options: those of `attention`, but for `score_mod` and `return_max_score`.
    """
    _check_pass(pass_name, ("forward", "delta", "dkdv", "dq"), "attention")
    check_flag("return_lse", return_lse)
    check_types(q=q, k=k, v=v)
    tensors = dict(zip("qkv", dense_api._autocast(q, k, v), strict=True))
    call = prepare(tensors, *named_settings(k, options), pass_name, tile, choose_card(card, q.device))
    if pass_name == "delta":
        return DeltaTrace(call)
    return RemainderTrace(call) if call.tiling.remainder else DenseTrace(call)


def trace_decode(
    q: latent_api.Latents,
    cache: latent_api.Latents,
    kv_lengths: Tensor,
    *,
    scale: float,
    block_table: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    v_dim: int = 512,
    causal: bool = True,
    batch_invariant: bool = False,
    backend: str | None = None,
    pass_name: str = "forward",
    card: str | Card | None = None,
) -> Trace:
    """The same for `mla_decode`. `pass_name` is "forward" for the splits, or "merge"."""
    _check_pass(pass_name, ("forward", "merge"), "mla_decode")
    check_types(kv_lengths=kv_lengths)
    latent_api._check_optional(block_table=block_table, kv_starts=kv_starts, cache_scale=cache_scale)
    q, cache = latent_api._parts("q", q), latent_api._parts("cache", cache)
    given = {"kv_lengths": kv_lengths, "block_table": block_table, "kv_starts": kv_starts}
    if kv_lengths.numel() > MOST_SEQUENCES:
        raise ValueError(f"a trace takes a batch of at most {MOST_SEQUENCES} sequences, got {kv_lengths.numel()}")
    values = {name: _values_of(name, x) for name, x in given.items() if x is not None}
    indices = (view_of(values.get(name)) for name in given)
    lengths, table, starts = (view and view._replace(device=q[0].device) for view in indices)
    assert lengths is not None
    views = (tuple(view for x in parts if (view := view_of(x))) for parts in (q, cache))
    options = (float(scale), v_dim, bool(causal), bool(batch_invariant))
    problem = describe(next(views), next(views), lengths, table, starts, view_of(cache_scale), *options)
    buffers = {"kv_lengths" if name == "kv_lengths" else "places": x for name, x in values.items()}
    kind = MergeTrace if pass_name == "merge" else DecodeTrace
    return kind(problem, buffers, choose_card(card, problem.device), backend)


def trace_depth(
    sources: Tensor | Sequence[Tensor],
    queries: Tensor,
    *,
    eps: float = 1e-6,
    pass_name: str = "forward",
    card: str | Card | None = None,
) -> Trace:
    """The same for `depth_attention`. Where its plan has two kernels, `pass_name="logits"` is the first."""
    _check_pass(pass_name, ("forward", "logits"), "depth_attention")
    first = api._checked_sources(sources)[0]
    api._check_weights("queries", queries, 2, "sources", first)
    api._check_eps("eps", eps)
    shape = plan.Shape(len(sources), len(queries), first.shape[-1], first.dtype)
    tokens = math.prod(first.shape[isinstance(sources, Tensor) : -1])
    if first.dtype not in api._KERNEL_DTYPES:
        raise TypeError(f"no kernel takes sources of dtype {first.dtype}")
    for what, count, most in (
        ("sources", shape.sources, plan.MAX_SOURCES),
        ("queries", shape.queries, plan.MAX_QUERIES),
        ("values a row", shape.dim, plan.MAX_DIM),
        ("tokens", tokens, 2**31 - 1),
    ):
        if not 1 <= count <= most:
            raise ValueError(f"the kernels take 1 to {most} {what}, got {count}")
    problem = launches.Problem(shape, tokens, queries.dtype, first.device)
    return DepthTrace(problem, float(eps), pass_name, choose_card(card, first.device))
