"""The public functions of latent decoding."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import settings
from headway.call.checks import check_apart, check_tensor, check_types, check_unfolded
from headway.decode.latent import formats, ops, token_formats
from headway.decode.latent.problem import E4M3, result_dtype
from headway.decode.latent.storage import check_block_scales, check_fp8_scale, view_as_fp8
from headway.decode.latent.token_formats import TOKENS
from headway.runtime.nesting import flatten
from headway.runtime.operator import Operator, intercepted, refuse_gradients
from headway.runtime.tensors import is_lazy

Latents = Tensor | Sequence[Tensor]
"""One tensor, or the pair `(latent, rope)`."""

_TITLE, _FORMATS = "latent decoding", ("fp8", "mxfp4", *TOKENS)


def _check_optional(**tensors: object) -> None:
    for name, x in tensors.items():
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(x).__name__}")


def _parts(name: str, x: Latents) -> list[Tensor]:
    if isinstance(x, Tensor):
        parts = [x]
    elif isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], Tensor) and isinstance(x[1], Tensor):
        parts = list(x)
    else:
        raise TypeError(f"{name} must be a tensor or a pair of tensors (latent, rope), got {type(x).__name__}")
    refuse_gradients(_TITLE, ((name, parts[0]), (name, parts[-1])))
    return parts


def _check_numbers(scale: object, v_dim: object) -> None:
    if not isinstance(scale, float | Real):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not isinstance(v_dim, int):
        raise TypeError(f"v_dim must be an int, got {type(v_dim).__name__}")


def _check_floats(**tensors: Tensor | None) -> None:
    _check_optional(**tensors)
    refuse_gradients(_TITLE, [(name, x) for name, x in tensors.items() if x is not None])


def _into(out: Tensor, v_dim: int, operator: Operator, *arguments: Any) -> Any:
    """Call an operator whose first argument is q. Kernels write to `out` if they can, and else it gets a copy."""
    q = arguments[0][0]
    _check_floats(out=out)
    check_tensor("out", out, (*q.shape[:-1], v_dim), result_dtype(q.dtype), q.device)
    if not out.is_contiguous():
        check_unfolded("out", out.shape, out.stride())
    flat = flatten(arguments)[0]
    if not intercepted(out, *flat):
        for x in flat:
            check_apart("out", out, {"an input": x if isinstance(x, Tensor) else None})
        if out.is_contiguous() and out.data_ptr() % 16 == 0 and not is_lazy(out):
            torch.autograd.graph.increment_version(out)
            return operator.run(*arguments, out=out)
    result, lse = operator(*arguments)
    return out.copy_(result), lse


def mla_decode(
    q: Latents,
    cache: Latents,
    kv_lengths: Tensor,
    *,
    scale: float,
    block_table: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    v_dim: int = 512,
    causal: bool = True,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attend from each sequence's last positions to its cached latents, which all heads share.

    Args:
        q: `[B, Lq, H, 576]`, or a `(latent, rope)` pair. With no rotary part it is 512 wide. Over an fp8 cache it
            may be `float8_e4m3fn` too.
        cache: `[pages, page_size, 576]` or packed `[tokens, 576]`, or a pair. Its dtype gives its format: q's dtype,
            `float8_e4m3fn`, or for mxfp4 `uint8` or `float4_e2m1fn_x2` with half the width. Bytes with 656, 584 or 528
            to a token are in the formats that hold their own scales.
        kv_lengths: int `[B]`. Kernels read it on the device.
        scale: Multiplies the scores. Models use their head size before absorption, so there is no default.
        block_table: int32 `[B, max_pages]`. Without one, page `b` is sequence `b`.
        kv_starts: int `[B]`, each sequence's first token in a packed cache.
        cache_scale: What `quantize_latents` returned with a quantised cache.
        cu_seqlens_q: int `[B + 1]`, the bounds of each sequence's rows in a packed q `[T, H, 576]`. The output is then
            `[T, H, v_dim]`, and the LSE `[H, T]`. Rows outside every sequence see no key.
        max_seqlen_q: A hint of the most rows in a packed sequence.
        q_descale: float32 `[1]`. An fp8 q stands for its values times this.
        sinks: `[H]`, one more logit in each row's denominator. The LSE includes it.
        v_dim: A latent's first so many values are the value; all of them are the key.
        causal: Whether query `i` sees only the first `kv_lengths - Lq + i + 1` keys.
        batch_invariant: Make each sequence's result bitwise independent of the rest of the batch.
        return_lse: Also return the natural LSE, float32 `[B, H, Lq]`.
        out: The tensor to write the output to.
        backend: "hopper", "triton" or "reference". None takes the fastest kernel on a GPU, and else the reference.

    Returns:
        `[B, Lq, H, v_dim]` in q's dtype, or bfloat16 for fp8, and the LSE if asked for. A row that sees no key gives 0
        and -inf.
        A key that the table or the cache does not hold is an error on the CPU. On a GPU it gives its sequence NaN.
    """
    check_types(kv_lengths=kv_lengths)
    _check_optional(block_table=block_table, kv_starts=kv_starts, cache_scale=cache_scale)
    _check_numbers(scale, v_dim)
    q, cache, others = _parts("q", q), _parts("cache", cache), (kv_lengths, block_table, kv_starts, cache_scale)
    if cache_scale is not None:
        refuse_gradients(_TITLE, [("cache_scale", cache_scale)])
    arguments: tuple[Any, ...] = (q, cache, *others, float(scale), v_dim, bool(causal), bool(batch_invariant), backend)
    fp8 = q[0].dtype == E4M3
    if q_descale is not None and not fp8:
        raise ValueError(f"q_descale is for a {E4M3} q, and q has dtype {q[0].dtype}")
    if cu_seqlens_q is not None or max_seqlen_q is not None or sinks is not None or fp8:
        _check_optional(cu_seqlens_q=cu_seqlens_q)
        _check_floats(sinks=sinks, q_descale=q_descale)
        arguments += (cu_seqlens_q, settings(kv_lengths, max_seqlen_q=max_seqlen_q)[1].max_seqlen_q, sinks)
        arguments += (q_descale, fp8 and not return_lse)
    out, lse = ops.decode(*arguments) if out is None else _into(out, v_dim, ops.decode, *arguments)
    return (out, lse) if return_lse else out


def _source(
    prefix: str, cache: Latents, indices: Tensor, counts: Tensor | None, scale: Tensor | None = None
) -> tuple[Any, ...]:
    check_types(**{f"{prefix}indices": indices})
    _check_optional(**{f"{prefix}counts": counts})
    _check_floats(**{f"{prefix}cache_scale": scale})
    return _parts(f"{prefix}cache", cache), indices, counts, scale


def attend_to_lists(
    q: Latents,
    source: Sequence[Any],
    extra: Sequence[Any] | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
    out: Tensor | None,
    *,
    batch_invariant: bool = False,
    keys_only: bool = False,
    backend: str | None = None,
) -> Any:
    """The output and the LSE of `sparse_mla`.

    With `keys_only` the LSE leaves out the sinks, and is stacked with each row's largest score.
    """
    _check_numbers(scale, v_dim)
    _check_floats(sinks=sinks)
    if extra is not None and not (isinstance(extra, tuple | list) and len(extra) in (3, 4)):
        raise TypeError("extra must be (cache, indices, counts), or those and a cache_scale")
    second = ([], None, None, None) if extra is None else _source("extra_", *extra)
    arguments = (_parts("q", q), *_source("", *source), *second, sinks, float(scale), v_dim)
    options = (bool(batch_invariant), keys_only, backend)
    return ops.sparse(*arguments, *options) if out is None else _into(out, v_dim, ops.sparse, *arguments, *options)


def sparse_mla(
    q: Latents,
    cache: Latents,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    extra: Sequence[Any] | None = None,
    v_dim: int = 512,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attend from each token to its own list of cached latents, in decoding or in prefill.

    Args:
        q: `[..., H, 576]`, or a `(latent, rope)` pair. With no rotary part it is 512 wide.
        cache: `[slots, width]` or `[pages, page_size, width]`, in any format that `mla_decode` takes.
        indices: int32 `[..., top_k]`, each token's slots, `page * page_size + row`. A negative one is a gap.
        scale: Multiplies the scores.
        counts: int `[...]`. Only so many of a token's indices are read.
        cache_scale: What `quantize_latents` returned with a quantised cache.
        sinks: `[H]`, one more logit in each row's denominator. The LSE includes it.
        extra: A second `(cache, indices, counts)` under the same softmax, with its `cache_scale` last if it has one.
        v_dim: A latent's first so many values are the value; all of them are the key.
        return_lse: Also return the natural LSE, float32 `[H, T]` for q `[T, H, D]`, or `[B, H, L]` for `[B, L, H, D]`.
        out: The tensor to write the output to.
        backend: "triton" or "reference". None takes the kernel on a GPU, and else the reference.

    Returns:
        `[..., H, v_dim]` in q's dtype, and the LSE if asked for. A token with no keys gives 0, and -inf or its sink.
        An index beyond the cache is an error on the CPU. On a GPU it gives its token NaN.
    """
    source = (cache, indices, counts, cache_scale)
    out, lse = attend_to_lists(q, source, extra, sinks, scale, v_dim, out, backend=backend)
    return (out, lse) if return_lse else out


def append_latents(
    cache: Latents, new: Latents, slots: Tensor, *, cache_scale: Tensor | None = None, backend: str | None = None
) -> None:
    """Quantise `new`, `[tokens, 576]`, to the cache's format, and write token `t` in place at `slots[t]`.

    A slot is `page * page_size + row`, or a packed cache's row. Negative slots are skipped, and the others must
    differ. One past the end fails as PyTorch's indexing does: on a GPU, by a device-side assertion.

    An fp8 cache's scale is read, and an mxfp4 cache's scales are written. `cache` and `new` may each be a
    `(latent, rope)` pair, and `backend` is "triton" or "reference".
    """
    check_types(slots=slots)
    _check_optional(cache_scale=cache_scale)
    cache, new = _parts("cache", cache), _parts("new", new)
    if cache_scale is not None:
        refuse_gradients(_TITLE, [("cache_scale", cache_scale)])
    ops.append(cache[0], cache[1] if len(cache) == 2 else None, new, slots, cache_scale, backend)


def quantize_latents(x: Tensor, format: str, *, scale: Tensor | float | None = None) -> tuple[Tensor, Any]:
    """`(data, scale)` for `x` in a quantised format. Values beyond the format's range saturate.

    "fp8" has one float32 scale: the given one, or else the largest finite magnitude over 448. "mxfp4" has one E8M0 byte
    for each 32 values along the last axis, and two E2M1 codes to a byte. "fp8_blocks", "fp8_v4" and "mxfp8" are the
    tokens of DeepSeek-V3.2, V4 and V4.1. Their scales lie in the data, so `scale` is None.
    """
    check_types(x=x)
    if x.dtype not in formats.FLOATS:
        raise TypeError(f"x must be bfloat16, float16, float32 or float64, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError("x must have at least one axis")
    x = x.detach()
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {_FORMATS}, got {format!r}")
    if format != "fp8" and scale is not None:
        raise ValueError(f"scale can be given only for fp8: {format} takes each block's scale from its values")
    if token := TOKENS.get(format):
        if x.shape[-1] != token.width:
            raise ValueError(f"the width of x must be {token.width} for {format}, got {x.shape[-1]}")
        token_formats.check_axes("x", x.shape, format)
        return token_formats.to_tokens(x, token), None
    if format == "mxfp4":
        if x.shape[-1] % formats.BLOCK:
            raise ValueError(f"the width of x must be a multiple of 32 for mxfp4, got {x.shape[-1]}")
        return formats.to_mxfp4(x)
    if scale is None:
        scale = formats.fp8_scale(x)
    elif isinstance(scale, float | Real):
        if not 2**-149 <= float(scale) <= torch.finfo(torch.float32).max:
            raise ValueError(f"scale must be positive and finite in float32, got {scale}")
        scale = torch.full((1,), float(scale), dtype=torch.float32, device=x.device)
    _check_scale(scale, x)
    check_fp8_scale("scale", scale.dtype, scale.shape)
    return formats.to_fp8(x, scale), scale.reshape(1)


def _check_scale(scale: Tensor, data: Tensor) -> None:
    check_types(scale=scale)
    if scale.device != data.device:
        raise ValueError(f"scale is on {scale.device}, but its values are on {data.device}")


def dequantize_latents(data: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that a quantised cache stands for, rounded to `dtype`.

    The dtype of `data` gives its format, or with no `scale` its width does.
    """
    check_types(data=data)
    if dtype not in formats.FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {dtype}")
    if data.ndim == 0:
        raise ValueError("data must have at least one axis")
    if scale is None:
        if (format := token_formats.format_of(data.dtype, data.shape[-1])) is None:
            sizes = ", ".join(f"{token.size} ({name})" for name, token in TOKENS.items())
            raise TypeError(f"scale must be a tensor, unless data has one of these counts of bytes a token: {sizes}")
        token_formats.check_axes("data", data.shape, format)
        codes, scales, tail = token_formats.fields(data, TOKENS[format])
        return token_formats.decode(codes, scales, tail, TOKENS[format], dtype)
    _check_scale(scale, data)
    if data.dtype == torch.float8_e4m3fn:
        check_fp8_scale("scale", scale.dtype, scale.shape)
        return formats.from_fp8(data, scale, dtype)
    if data.dtype not in formats.FP4_DTYPES:
        raise TypeError(f"data must be float8_e4m3fn (fp8), or uint8 or float4_e2m1fn_x2 (mxfp4), got {data.dtype}")
    if data.dtype == torch.uint8 and scale.dtype == torch.float32:
        raise TypeError(f"data is uint8, but scale is float32, as an fp8 cache's is: {view_as_fp8('data')}")
    if data.shape[-1] % 16:
        raise ValueError(f"the width of mxfp4 data must be a multiple of 16 bytes, got {data.shape[-1]}")
    leading, blocks = tuple(data.shape[:-1]), data.shape[-1] // 16
    check_block_scales("scale", scale.dtype, scale.shape, leading, blocks)
    return formats.from_mxfp4(data, formats.unpadded(scale, leading, blocks), dtype)
