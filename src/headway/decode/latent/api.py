"""The public functions of latent decoding."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from headway.call.checks import check_types
from headway.decode.latent import formats, ops
from headway.decode.latent.problem import check_block_scales, check_fp8_scale, view_as_fp8
from headway.runtime.operator import refuse_gradients

Latents = Tensor | Sequence[Tensor]
"""One tensor, or the pair `(latent, rope)`."""

_TITLE = "latent decoding"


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


def mla_decode(
    q: Latents,
    cache: Latents,
    kv_lengths: Tensor,
    *,
    scale: float,
    block_table: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    v_dim: int = 512,
    causal: bool = True,
    batch_invariant: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attend from each sequence's last positions to its cached latents, which all heads share.

    Args:
        q: `[B, Lq, H, 576]`, or a `(latent, rope)` pair.
        cache: `[pages, page_size, 576]` or packed `[tokens, 576]`, or a pair. Its dtype gives its format: q's dtype,
            `float8_e4m3fn`, or for mxfp4 `uint8` or `float4_e2m1fn_x2` with half the width.
        kv_lengths: int `[B]`. Kernels read it on the device.
        scale: Multiplies the scores. Models use their head size before absorption, so there is no default.
        block_table: int32 `[B, max_pages]`. Without one, page `b` is sequence `b`.
        kv_starts: int `[B]`, each sequence's first token in a packed cache.
        cache_scale: What `quantize_latents` returned with a quantised cache.
        v_dim: A latent's first so many values are the value; all of them are the key.
        causal: Whether query `i` sees only the first `kv_lengths - Lq + i + 1` keys.
        batch_invariant: Make each sequence's result bitwise independent of the rest of the batch.
        return_lse: Also return the natural LSE, float32 `[B, H, Lq]`.
        backend: "hopper", "triton" or "reference". None takes the fastest kernel on a GPU, and else the reference.

    Returns:
        `[B, Lq, H, v_dim]` in q's dtype, and the LSE if asked for. A row that sees no key gives 0 and -inf.
        A key that the table or the cache does not hold is an error on the CPU. On a GPU it gives its sequence NaN.
    """
    check_types(kv_lengths=kv_lengths)
    _check_optional(block_table=block_table, kv_starts=kv_starts, cache_scale=cache_scale)
    if not isinstance(scale, float | Real):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not isinstance(v_dim, int):
        raise TypeError(f"v_dim must be an int, got {type(v_dim).__name__}")
    q, cache, others = _parts("q", q), _parts("cache", cache), (kv_lengths, block_table, kv_starts, cache_scale)
    if cache_scale is not None:
        refuse_gradients(_TITLE, [("cache_scale", cache_scale)])
    out, lse = ops.decode(q, cache, *others, float(scale), v_dim, bool(causal), bool(batch_invariant), backend)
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


def quantize_latents(x: Tensor, format: str, *, scale: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
    """`(data, scale)` for `x` in the format "fp8" or "mxfp4". Values beyond the format's range saturate.

    fp8 has one float32 scale: the given one, or else the largest finite magnitude over 448. mxfp4 has one E8M0 byte
    for each 32 values along the last axis, and two E2M1 codes to a byte.
    """
    check_types(x=x)
    if x.dtype not in formats.FLOATS:
        raise TypeError(f"x must be bfloat16, float16, float32 or float64, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError("x must have at least one axis")
    x = x.detach()
    if format == "mxfp4":
        if scale is not None:
            raise ValueError("scale can be given only for fp8: mxfp4 takes each block's scale from its values")
        if x.shape[-1] % formats.BLOCK:
            raise ValueError(f"the width of x must be a multiple of 32 for mxfp4, got {x.shape[-1]}")
        return formats.to_mxfp4(x)
    if format != "fp8":
        raise ValueError(f"format must be 'fp8' or 'mxfp4', got {format!r}")
    if scale is None:
        scale = formats.fp8_scale(x)
    elif isinstance(scale, float | Real):
        if not 0 < scale < torch.inf:
            raise ValueError(f"scale must be positive and finite, got {scale}")
        scale = torch.full((1,), float(scale), dtype=torch.float32, device=x.device)
    _check_scale(scale, x)
    check_fp8_scale("scale", scale.dtype, scale.shape)
    return formats.to_fp8(x, scale), scale.reshape(1)


def _check_scale(scale: Tensor, data: Tensor) -> None:
    check_types(scale=scale)
    if scale.device != data.device:
        raise ValueError(f"scale is on {scale.device}, but its values are on {data.device}")


def dequantize_latents(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that a quantised cache stands for, rounded to `dtype`. The dtype of `data` gives its format."""
    check_types(data=data)
    _check_scale(scale, data)
    if dtype not in formats.FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {dtype}")
    if data.ndim == 0:
        raise ValueError("data must have at least one axis")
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
