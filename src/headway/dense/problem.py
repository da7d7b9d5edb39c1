"""One form for a dense call, and the checks that it must pass first."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKENDS = ("hopper", "triton", "reference")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Kernels add a length to a position in 32 bits, and index the rows of all heads in 32 bits.
MAX_LENGTH = 2**29
MAX_ROWS = 2**31 - 2**20
# Windows and offsets are cut to this, which changes no result and lets kernels add them in 64 bits.
FAR = 2**60

_AXES = {"bshd": "[B, L, H, D]", "bhsd": "[B, H, L, D]", "thd": "[T, H, D]"}


class Options(NamedTuple):
    """A call's Python values. A causal mask is a window whose `right` is 0. Layout "thd" is a packed call."""

    layout: str
    left: int | None
    right: int | None
    offset: int | None
    scale: float | None
    backend: str | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None


class Indices(NamedTuple):
    """A call's integer tensors, named as its arguments are."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    q_lengths: Tensor | None = None
    kv_lengths: Tensor | None = None
    q_offset: Tensor | None = None


NO_INDICES = Indices()


class Problem(NamedTuple):
    """All that a plan depends on. A packed call has one batch entry, which holds all its `sequences`."""

    entries: int
    sequences: int
    heads: int
    kv_heads: int
    q_size: int
    kv_size: int
    dim: int
    v_dim: int
    dtype: torch.dtype
    device: torch.device
    options: Options
    index_dtypes: tuple[torch.dtype | None, ...]
    deterministic: bool

    @property
    def packed(self) -> bool:
        return self.options.layout == "thd"

    @property
    def ragged(self) -> bool:
        """Whether the work for a sequence depends on values that only the device knows."""
        return any(dtype is not None for dtype in self.index_dtypes)

    @property
    def scale(self) -> float:
        return float(self.dim**-0.5) if self.options.scale is None else self.options.scale

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of "q", "k", "v" or "out", or of a gradient such as "dq", in the call's layout."""
        size, heads = (self.kv_size, self.kv_heads) if name[-1] in "kv" else (self.q_size, self.heads)
        dim, layout = self.dim if name[-1] in "qk" else self.v_dim, self.options.layout
        if layout == "thd":
            return size, heads, dim
        return (self.entries, size, heads, dim) if layout == "bshd" else (self.entries, heads, size, dim)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.heads, self.q_size) if self.packed else (self.entries, self.heads, self.q_size)

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32


def as_bshd(values: Sequence[int], layout: str, entry: int) -> tuple[int, ...]:
    """A shape or strides in the order `[B, L, H, D]`. `entry` stands in for the axis that a packed tensor lacks."""
    if layout == "thd":
        return entry, *values
    return tuple(values) if layout == "bshd" else (values[0], values[2], values[1], values[3])


def _integer(name: str, value: Any, least: int | None = None) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(f"{name} must be an int or None, got {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be {least} or more, or None, got {value}")
    return max(-FAR, min(value if isinstance(value, int | torch.SymInt) else int(value), FAR))


def check_flag(name: str, value: Any) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


def check_options(
    layout: str,
    causal: bool,
    window: Any,
    q_offset: Any,
    scale: Any,
    backend: str | None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
) -> Options:
    check_flag("causal", causal)
    left = right = offset = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), each an int or None, got {window!r}")
        left, right = _integer("window[0]", window[0], 0), _integer("window[1]", window[1], 0)
    if q_offset is not None:
        if not (causal or window is not None):
            raise ValueError("q_offset places the diagonal, so it needs causal=True or a window")
        offset = None if isinstance(q_offset, Tensor) else _integer("q_offset", q_offset)
    if scale is not None:
        if isinstance(scale, bool) or not isinstance(scale, float | int | torch.SymFloat | numbers.Real):
            raise TypeError(f"scale must be a float or None, got {type(scale).__name__}")
        scale = float(scale)
        if not -1e38 < scale < 1e38:
            raise ValueError(f"scale must be finite in float32, got {scale}")
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, got {backend!r}")
    if max_seqlen_q is not None or max_seqlen_k is not None:
        max_seqlen_q, max_seqlen_k = (
            _integer("max_seqlen_q", max_seqlen_q, 0),
            _integer("max_seqlen_k", max_seqlen_k, 0),
        )
    return Options(layout, left, 0 if causal else right, offset, scale, backend, max_seqlen_q, max_seqlen_k)


# A tensor's shape, dtype and device.
Meta = tuple[Any, torch.dtype, torch.device]


def meta(name: str, x: Any) -> Meta:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    return x.shape, x.dtype, x.device


def check_tensor(name: str, x: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    _check_meta(name, meta(name, x), shape, (dtype,), device)


def _check_meta(
    name: str, x: Meta, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device, like: str = ""
) -> None:
    if x[1] not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {x[1]}")
    if x[2] != device:
        raise ValueError(f"{name} must be on device {device}, got {x[2]}")
    if tuple(x[0]) != tuple(shape):
        reason = f" to match {like}" if like else ""
        raise ValueError(f"{name} must have shape {tuple(shape)}{reason}, got {tuple(x[0])}")


def _count_sequences(cu_seqlens_q: Meta | None) -> int:
    assert cu_seqlens_q is not None
    shape = cu_seqlens_q[0]
    if len(shape) != 1 or shape[0] < 1:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(shape)}")
    return shape[0] - 1  # type: ignore[no-any-return]


def _describe(
    q: Meta, k: Meta, v: Meta, indices: tuple[Meta | None, ...], options: Options, deterministic: bool
) -> Problem:
    layout, (_, dtype, device) = options.layout, q
    for name, x in (("q", q), ("k", k), ("v", v)):
        if len(x[0]) != len(layout):
            raise ValueError(f"{name} must have {len(layout)} axes, {_AXES[layout]}, got shape {tuple(x[0])}")
    if dtype not in DTYPES:
        raise TypeError(f"q must have dtype float16, bfloat16, float32 or float64, got {dtype}")
    entries, q_size, heads, dim = as_bshd(q[0], layout, 1)
    _, kv_size, kv_heads, _ = as_bshd(k[0], layout, 1)
    sequences = _count_sequences(indices[0]) if layout == "thd" else entries
    dtypes = tuple([None if x is None else x[1] for x in indices])
    problem = Problem(
        entries,
        sequences,
        heads,
        kv_heads,
        q_size,
        kv_size,
        dim,
        v[0][-1],
        dtype,
        device,
        options,
        dtypes,
        deterministic,
    )

    _check_meta("k", k, problem.shape_of("k"), (dtype,), device, "q")
    _check_meta("v", v, problem.shape_of("v"), (dtype,), device, "k")
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v")
    if dim == 0 or problem.v_dim == 0:
        raise ValueError(f"{'q and k' if dim == 0 else 'v'} must have a head size of 1 or more, got 0")
    for i, (name, index) in enumerate(zip(Indices._fields, indices, strict=True)):
        if index is not None:
            _check_meta(name, index, (sequences + 1 if i < 2 else sequences,), (torch.int32, torch.int64), device)

    has_lengths = indices[2] is not None or indices[3] is not None
    has_diagonal = options.left is not None or options.right is not None
    has_offset = options.offset is not None or indices[4] is not None
    if layout != "thd" and has_lengths and has_diagonal and not has_offset and q_size != kv_size:
        raise ValueError(
            f"q_offset is required with lengths and a causal mask or window, when q has {q_size} rows and k {kv_size}: "
            "pass 0 if the queries are each sequence's first positions, or kv_lengths - Lq if they are its last"
        )
    return problem


_describe_cached = functools.lru_cache(1024)(_describe)
_NO_INDICES = (None,) * len(Indices._fields)


def describe(q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options, *, symbolic: bool = False) -> Problem:
    """The checked problem. `symbolic` shapes, as tracing gives, cannot be looked up in a cache."""
    metas: tuple[Meta | None, ...] = _NO_INDICES
    if indices is not NO_INDICES:
        metas = tuple([None if x is None else meta(name, x) for name, x in zip(Indices._fields, indices, strict=True)])
    check, deterministic = _describe if symbolic else _describe_cached, torch.are_deterministic_algorithms_enabled()
    return check(meta("q", q), meta("k", k), meta("v", v), metas, options, deterministic)
