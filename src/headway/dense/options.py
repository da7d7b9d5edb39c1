"""A dense call's keyword arguments in one form: Python values as `Options`, and tensors as `Extras`."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.dense.masks import Mask

BACKENDS = ("hopper", "triton", "reference")
# Windows and offsets are cut to this, which changes no result and lets kernels add them in 64 bits.
FAR = 2**60
# From here on, rounding an LSE to float32 changes its row's weights by more than bfloat16 does.
HUGE_LSE = 2.0**16

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    """A causal mask is a window whose `right` is 0. Layout "thd" is a packed call.

    `mask_rows` and `mask_keys` are the lengths that a `Mask` was made for. An fp8 call is `output_only` if its caller
    will not see the LSE, which the fp8 tensor cores cannot find to float32's precision.
    """

    layout: str
    left: int | None
    right: int | None
    offset: int | None
    scale: float | None
    backend: str | None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    out_dtype: torch.dtype | None = None
    deterministic: bool | None = None
    plan: str | None = None
    mask_rows: int | None = None
    mask_keys: int | None = None
    output_only: bool = False


class Extras(NamedTuple):
    """Named as the arguments are. Those from `mask` on are the `Tables` of a `Mask`."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    q_lengths: Tensor | None = None
    kv_lengths: Tensor | None = None
    q_offset: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    mask: Tensor | None = None
    mask_by_rows: Tensor | None = None
    mask_by_keys: Tensor | None = None
    mask_ranges: Tensor | None = None
    mask_labels: Tensor | None = None
    mask_bits: Tensor | None = None


NO_EXTRAS = Extras()
INDICES, MASK_TABLES = Extras._fields[:5], Extras._fields[-6:]


def check_flag(name: str, value: Any) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


def _integer(name: str, value: Any, least: int | None = None) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(f"{name} must be an int or None, got {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be {least} or more, or None, got {value}")
    return max(-FAR, min(value if isinstance(value, int | torch.SymInt) else int(value), FAR))


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | torch.SymFloat | numbers.Real):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    value = float(value)
    if not -1e38 < value < 1e38:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return value  # type: ignore[no-any-return]


def _rare_options(softcap: Any, dropout: Any, out_dtype: Any, deterministic: Any, plan: Any) -> tuple[Any, ...]:
    if softcap is not None:
        softcap = _real("softcap", softcap)
        if softcap < 1e-30:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    dropout = _real("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1), got {dropout}")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype or None, got {type(out_dtype).__name__}")
    if deterministic is not None:
        check_flag("deterministic", deterministic)
    if plan is not None and not isinstance(plan, str):
        if not hasattr(plan, "candidates"):
            raise TypeError(f"plan must be what explain returned, or a string, got {type(plan).__name__}")
        plan = plan.name
    return softcap, dropout, out_dtype, deterministic, plan


def settings(
    k: Any,
    layout: str = "bshd",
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
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool | None = None,
    backend: str | None = None,
    plan: Any = None,
    packing: tuple[Any, Any, Any, Any] | None = None,
) -> tuple[Extras, Options]:
    """Check what needs no shape. A packed call's `packing` is its two `cu_seqlens` and its two hints."""
    cu_seqlens: tuple[Any, Any] = (None, None)
    hints: tuple[Any, ...] = (None, None)
    if packing is not None:
        cu_seqlens, hints = (
            packing[:2],
            (_integer("max_seqlen_q", packing[2], 0), _integer("max_seqlen_k", packing[3], 0)),
        )
        for name, x in zip(INDICES, cu_seqlens, strict=False):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    elif layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout must be 'bshd' or 'bhsd', got {layout!r}")
    check_flag("causal", causal)
    left = right = offset = offsets = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), each an int or None, got {window!r}")
        left, right = _integer("window[0]", window[0], 0), _integer("window[1]", window[1], 0)
    if q_offset is not None:
        if not (causal or window is not None or alibi_slopes is not None):
            raise ValueError("q_offset places the diagonal, so it needs causal=True, a window or alibi_slopes")
        offset, offsets = (None, q_offset) if isinstance(q_offset, Tensor) else (_integer("q_offset", q_offset), None)
    if scale is not None:
        scale = _real("scale", scale)
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, got {backend!r}")
    rare: tuple[Any, ...] = ()
    usual = softcap is None and out_dtype is None and deterministic is None and plan is None
    if not usual or type(dropout) is not float or dropout:
        rare = _rare_options(softcap, dropout, out_dtype, deterministic, plan)
    options = Options(layout, left, 0 if causal else right, offset, scale, backend, hints[0], hints[1], *rare)

    tensors = (q_lengths, kv_lengths, offsets, bias, sinks, alibi_slopes, dropout_seed, q_descale, k_descale, v_descale)
    if isinstance(mask, Mask):
        kv_len = k.shape[-2 if layout == "bhsd" else -3] if isinstance(k, Tensor) and k.ndim > 2 else 0
        tables, (_, _, rows, keys) = mask._for_keys(kv_len), mask.shape
        if tables.bools is None:
            options = options._replace(mask_rows=rows, mask_keys=kv_len if keys is None else keys)
        return Extras(*cu_seqlens, *tensors, *tables), options
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a bool tensor or a headway.Mask, got {type(mask).__name__}")
    if packing is None and mask is None:
        for x in tensors:
            if x is not None:
                break
        else:
            return NO_EXTRAS, options
    return Extras(*cu_seqlens, *tensors, mask), options


_KEYWORDS = frozenset(inspect.signature(settings).parameters) - {"k", "packing"}


def named_settings(k: Any, keywords: Mapping[str, Any], packing: Any = None) -> tuple[Extras, Options]:
    """`settings` for the keywords that a caller gave."""
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"unexpected keyword argument {name!r}")
    return settings(k, **keywords, packing=packing)
