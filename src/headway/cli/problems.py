"""From the flags of `headway trace` to a trace. Each function takes just the flags that its operator has."""

from typing import Any

import torch
import typer
from torch import Tensor

from headway.bench.spelling import dtype_name
from headway.cli.flags import check_ungrouped, integers, one_of
from headway.tracing import Trace, trace, trace_decode, trace_depth

_FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPES = _FLOATS | {"e5m2": torch.float8_e5m2, "e4m3": torch.float8_e4m3fn}
_LATENT, _WIDTH = 512, 576


def _meta(*shape: int, dtype: torch.dtype) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device="meta")
    except RuntimeError:
        raise ValueError(f"no tensor can have the shape {shape}") from None


def _required(value: int | None, flag: str) -> int:
    if value is None:
        raise typer.BadParameter("it is required, as in --length 1024.", param_hint=flag)
    return value


def _lengths(text: str, flag: str, batch: int | None, most: int | None) -> Tensor:
    lengths = integers(text, flag)
    if batch not in (None, len(lengths)):
        raise typer.BadParameter(f"a batch of {batch} needs as many lengths, got {len(lengths)}.", param_hint=flag)
    if most is not None and max(lengths) > most:
        raise typer.BadParameter(f"{max(lengths)} is more than a sequence's {most}.", param_hint=flag)
    return torch.tensor(lengths)


def _window(text: str) -> tuple[int | None, int | None]:
    check_ungrouped(text, "--window")
    sides = [side.strip().lower() for side in text.split(",")]
    if len(sides) != 2 or not all(side.isdecimal() or side == "none" for side in sides):
        raise typer.BadParameter(f"{text!r} is not LEFT,RIGHT, each a count or none.", param_hint="--window")
    left, right = (None if side == "none" else int(side) for side in sides)
    return left, right


def _tile(text: str) -> Any:
    sides = text.lower().split("x")
    if not all(side.strip().isdecimal() for side in sides):
        raise typer.BadParameter(f"{text!r} is not QUERIESxKEYS, as in 64x32.", param_hint="--tile")
    return tuple(map(int, sides))


def attention(
    pass_name: str,
    card: str,
    batch: int | None = None,
    heads: int = 1,
    kv_heads: int | None = None,
    length: int | None = None,
    kv_length: int | None = None,
    kv_lengths: str | None = None,
    q_lengths: str | None = None,
    head_dim: int = 64,
    causal: bool = False,
    window: str | None = None,
    q_offset: int | None = None,
    scale: float | None = None,
    dtype: str = "bf16",
    layout: str = "bshd",
    v_transposed: bool = False,
    tile: str | None = None,
    backend: str | None = None,
) -> Trace:
    length, layout = _required(length, "--length"), one_of(layout.lower(), ("bshd", "bhsd"), "--layout")
    element = _DTYPES[one_of(dtype_name(dtype), _DTYPES, "--dtype")]
    kv_length, kv_heads = kv_length or length, kv_heads or heads
    if heads % kv_heads:
        raise typer.BadParameter(f"{kv_heads} does not divide --heads {heads}.", param_hint="--kv-heads")
    keys = None if kv_lengths is None else _lengths(kv_lengths, "--kv-lengths", batch, kv_length)
    batch = batch if keys is None else len(keys)
    rows = None if q_lengths is None else _lengths(q_lengths, "--q-lengths", batch, length)
    entries = (batch or 1) if rows is None else len(rows)

    def tensor(size: int, count: int) -> Tensor:
        return _meta(entries, *((size, count) if layout == "bshd" else (count, size)), head_dim, dtype=element)

    q, k = tensor(length, heads), tensor(kv_length, kv_heads)
    v = k
    if v_transposed:
        v = _meta(entries, kv_heads, head_dim, kv_length, dtype=element).mT
        v = v.transpose(1, 2) if layout == "bshd" else v
    return trace(
        q,
        k,
        v,
        causal=causal,
        window=None if window is None else _window(window),
        q_offset=q_offset,
        q_lengths=rows,
        kv_lengths=keys,
        scale=scale,
        layout=layout,
        backend=backend,
        pass_name=pass_name,
        tile=None if tile is None else _tile(tile),
        card=card,
    )


def mla(
    pass_name: str,
    card: str,
    batch: int | None = None,
    heads: int = 16,
    queries: int = 1,
    length: int | None = None,
    kv_lengths: str | None = None,
    dtype: str = "bf16",
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Trace:
    form = one_of(dtype_name(dtype), ("bf16", "fp16", "fp8", "e4m3", "mxfp4"), "--dtype")
    if kv_lengths is None:
        lengths = torch.tensor(_required(length, "--length")).expand(batch or 1)
    else:
        lengths = _lengths(kv_lengths, "--kv-lengths", batch, length)
    pages = (len(lengths), length or max(1, int(lengths.max())))
    if form == "mxfp4":
        cache, scale = _meta(*pages, _WIDTH // 2, dtype=torch.uint8), _meta(*pages, _WIDTH // 32, dtype=torch.uint8)
    elif form in _FLOATS:
        cache, scale = _meta(*pages, _WIDTH, dtype=_FLOATS[form]), None
    else:
        cache, scale = _meta(*pages, _WIDTH, dtype=torch.float8_e4m3fn), _meta(1, dtype=torch.float32)
    q = _meta(len(lengths), queries, heads, _WIDTH, dtype=_FLOATS.get(form, torch.bfloat16))
    return trace_decode(
        q,
        cache,
        lengths,
        scale=1.0,
        cache_scale=scale,
        v_dim=_LATENT,
        batch_invariant=batch_invariant,
        backend=backend,
        pass_name=pass_name,
        card=card,
    )


def depth(
    pass_name: str,
    card: str,
    batch: int = 1,
    length: int | None = None,
    sources: int = 4,
    queries: int = 1,
    dim: int = 512,
    dtype: str = "bf16",
) -> Trace:
    element = _FLOATS[one_of(dtype_name(dtype), _FLOATS, "--dtype")]
    stack = _meta(sources, batch, _required(length, "--length"), dim, dtype=element)
    return trace_depth(stack, _meta(queries, dim, dtype=element), pass_name=pass_name, card=card)


OPERATORS: dict[str, Any] = {"attention": attention, "mla": mla, "depth": depth}
