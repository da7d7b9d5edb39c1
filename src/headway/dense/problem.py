"""One form for a dense call, and the checks that its tensors must pass first."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.dense.options import INDICES, NO_EXTRAS, Extras, Options

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_DIM = 512
# Kernels add a length to a position in 32 bits, and index the rows of all heads in 32 bits.
MAX_LENGTH = 2**29
MAX_ROWS = 2**31 - 2**20
DESCALES = ("q_descale", "k_descale", "v_descale")

_AXES = {"bshd": "[B, L, H, D]", "bhsd": "[B, H, L, D]", "thd": "[T, H, D]"}

# A tensor's shape, dtype and device.
Meta = tuple[Any, torch.dtype, torch.device]


class Problem(NamedTuple):
    """All that a plan depends on. A packed call has one batch entry, which holds all its `sequences`.

    `extras` has the name and `Meta` of each that was given. `transposed` results have their middle axes swapped in
    memory.
    """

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
    extras: tuple[tuple[str, Meta], ...]
    deterministic: bool
    transposed: bool = False

    def extra(self, name: str) -> Meta | None:
        for given, x in self.extras:
            if given == name:
                return x
        return None

    def has(self, *names: str) -> bool:
        """Whether any of these extras was given."""
        return any(name in names for name, _ in self.extras)

    def axes(self, name: str, count: int = 4) -> tuple[int, ...]:
        """The shape of an extra, with leading axes of size 1 as broadcasting adds them."""
        x = self.extra(name)
        return (1,) * count if x is None else (1,) * (count - len(x[0])) + tuple(x[0])

    @property
    def packed(self) -> bool:
        return self.options.layout == "thd"

    @property
    def masked(self) -> bool:
        return self.has("mask", "mask_by_rows")

    @property
    def ragged(self) -> bool:
        """Whether the work for a sequence depends on values that only the device knows."""
        return self.has(*INDICES) or self.masked

    @property
    def scale(self) -> float:
        return float(self.dim**-0.5) if self.options.scale is None else self.options.scale

    @property
    def limits(self) -> tuple[int, int]:
        """The rows and keys that the mask and the bias cover. What a packed sequence has past them is hidden."""
        mask, bias = self.axes("mask"), self.axes("bias")
        rows, keys = (
            min(n for n in (size, made_for, *(x[axis] for x in (mask, bias) if x[axis] != 1)) if n is not None)
            for axis, size, made_for in (
                (2, self.q_size, self.options.mask_rows),
                (3, self.kv_size, self.options.mask_keys),
            )
        )
        return rows, keys

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of "q", "k", "v" or "out", or of a gradient such as "dq", in the call's layout."""
        size, heads = (self.kv_size, self.kv_heads) if name[-1] in "kv" else (self.q_size, self.heads)
        dim, layout = self.dim if name[-1] in "qk" else self.v_dim, self.options.layout
        if layout == "thd":
            return size, heads, dim
        return (self.entries, size, heads, dim) if layout == "bshd" else (self.entries, heads, size, dim)

    def dtype_of(self, name: str) -> torch.dtype:
        """As the kernels take it: they get `dout` in q's dtype, whatever the output's is."""
        if name != "out":
            return self.dtype
        return self.options.out_dtype or (torch.bfloat16 if self.dtype in FP8 else self.dtype)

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


def meta(name: str, x: Any) -> Meta:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    return x.shape, x.dtype, x.device


def check_tensor(name: str, x: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    _check_meta(name, meta(name, x), shape, (dtype,), device)


def _check_kind(name: str, x: Meta, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if x[1] not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {x[1]}")
    if x[2] != device:
        raise ValueError(f"{name} must be on device {device}, got {x[2]}")


def _check_meta(
    name: str, x: Meta, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device, like: str = ""
) -> None:
    _check_kind(name, x, dtypes, device)
    if tuple(x[0]) != tuple(shape):
        reason = f" to match {like}" if like else ""
        raise ValueError(f"{name} must have shape {tuple(shape)}{reason}, got {tuple(x[0])}")


def _check_broadcast(name: str, shape: Sequence[int], whole: Sequence[int | None], axes: str) -> None:
    """An axis of size None may have any."""
    fits = len(shape) <= len(whole)
    for size, wanted in zip(shape[::-1], whole[::-1], strict=False):
        fits = fits and (wanted is None or size == wanted or size == 1)
    if not fits:
        sizes = ", ".join("any" if size is None else str(size) for size in whole)
        raise ValueError(f"{name} must broadcast to {axes} = ({sizes}), got shape {tuple(shape)}")


def _check_mask_tables(problem: Problem, by_rows: Meta) -> None:
    options, (batch, heads) = problem.options, by_rows[0][:2]
    if by_rows[2] != problem.device:
        raise ValueError(f"mask was made for device {by_rows[2]}, and q is on {problem.device}")
    same_lengths = problem.packed or (options.mask_rows == problem.q_size and options.mask_keys == problem.kv_size)
    if not (same_lengths and (batch == problem.sequences or batch == 1) and (heads == problem.heads or heads == 1)):
        whole = (problem.sequences, problem.heads, *(() if problem.packed else (problem.q_size, problem.kv_size)))
        raise ValueError(
            f"mask was made for shape {(batch, heads, options.mask_rows, options.mask_keys)}, "
            f"and this call has {'[B, H]' if problem.packed else '[B, H, Lq, Lk]'} = {whole}"
        )


def _check_extra(problem: Problem, name: str, x: Meta) -> None:
    sequences, heads, device, shape = problem.sequences, problem.heads, problem.device, x[0]
    pairs = (sequences, heads, *((None, None) if problem.packed else (problem.q_size, problem.kv_size)))
    floats = (torch.float32, *(HALVES if problem.dtype in FP8 else (problem.dtype,) * (problem.dtype != torch.float32)))
    if name in INDICES:
        _check_meta(name, x, (sequences + int(name in INDICES[:2]),), (torch.int32, torch.int64), device)
    elif name == "mask":
        if x[1].is_floating_point:
            raise TypeError(f"mask must have dtype torch.bool, got {x[1]}. Pass values to add to the scores as bias")
        _check_kind(name, x, (torch.bool,), device)
        _check_broadcast(name, shape, pairs, "[B, H, Lq, Lk]")
    elif name == "mask_by_rows":
        _check_mask_tables(problem, x)
    elif name == "bias":
        _check_kind(name, x, floats, device)
        _check_broadcast(name, shape, pairs, "[B, H, Lq, Lk]")
    elif name == "sinks":
        _check_meta(name, x, (heads,), floats, device)
    elif name == "alibi_slopes":
        _check_kind(name, x, floats, device)
        if len(shape) not in (1, 2) or shape[-1] != heads or (len(shape) == 2 and shape[0] not in (sequences, 1)):
            raise ValueError(f"{name} must have shape ({heads},) or ({sequences}, {heads}), got {tuple(shape)}")
    elif name == "dropout_seed":
        _check_kind(name, x, (torch.int64,), device)
        if any(size != 1 for size in shape):
            raise ValueError(f"{name} must have one element, got shape {tuple(shape)}")
    elif name in DESCALES:
        if problem.dtype not in FP8:
            raise ValueError(f"{name} is for fp8 inputs, and q has dtype {problem.dtype}")
        _check_kind(name, x, (torch.float32,), device)
        _check_broadcast(name, shape, (sequences, problem.kv_heads), "[B, Hkv]")


def _check_diagonal(problem: Problem) -> None:
    options = problem.options
    uses_positions = options.left is not None or options.right is not None or problem.has("alibi_slopes")
    has_offset = options.offset is not None or problem.has("q_offset")
    if problem.packed or has_offset or not uses_positions or not problem.has("q_lengths", "kv_lengths"):
        return
    if problem.q_size != problem.kv_size:
        raise ValueError(
            "q_offset is required with lengths and a causal mask, window or alibi_slopes, "
            f"when q has {problem.q_size} rows and k {problem.kv_size}: "
            "pass 0 if the queries are each sequence's first positions, or kv_lengths - Lq if they are its last"
        )


def _count_sequences(cu_seqlens_q: Meta) -> int:
    shape = cu_seqlens_q[0]
    if len(shape) != 1 or shape[0] < 1:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(shape)}")
    return shape[0] - 1  # type: ignore[no-any-return]


def _describe(
    q: Meta, k: Meta, v: Meta, extras: tuple[tuple[str, Meta], ...], options: Options, deterministic: bool
) -> Problem:
    layout, (_, dtype, device) = options.layout, q
    for name, x in (("q", q), ("k", k), ("v", v)):
        if len(x[0]) != len(layout):
            raise ValueError(f"{name} must have {len(layout)} axes, {_AXES[layout]}, got shape {tuple(x[0])}")
    if dtype not in DTYPES and dtype not in FP8:
        raise TypeError(
            f"q must have dtype float16, bfloat16, float32, float64, float8_e4m3fn or float8_e5m2, got {dtype}"
        )
    entries, q_size, heads, dim = as_bshd(q[0], layout, 1)
    _, kv_size, kv_heads, _ = as_bshd(k[0], layout, 1)
    sequences = _count_sequences(extras[0][1]) if layout == "thd" else entries
    sizes = (entries, sequences, heads, kv_heads, q_size, kv_size, dim, v[0][-1])
    problem = Problem(*sizes, dtype, device, options, extras, deterministic)

    _check_meta("k", k, problem.shape_of("k"), (dtype,), device, "q")
    _check_meta("v", v, problem.shape_of("v"), (dtype,), device, "k")
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v")
    for name, size in (("q and k", dim), ("v", problem.v_dim)):
        if size < 1 or size > MAX_DIM:
            raise ValueError(f"{name} must have a head size of 1 to {MAX_DIM}, got {size}")
    out_dtypes = HALVES if dtype in FP8 else DTYPES if dtype == torch.float64 else DTYPES[:3]
    if options.out_dtype is not None and options.out_dtype not in out_dtypes:
        choices = " or ".join(str(each) for each in out_dtypes)
        raise TypeError(f"out_dtype must be {choices} when q has dtype {dtype}, got {options.out_dtype}")
    for name, x in extras:
        _check_extra(problem, name, x)
    _check_diagonal(problem)
    return problem


_describe_cached = functools.lru_cache(1024)(_describe)


def describe(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, *, symbolic: bool = False) -> Problem:
    """The checked problem. `symbolic` shapes, as tracing gives, cannot be looked up in a cache."""
    metas: tuple[tuple[str, Meta], ...] = ()
    if extras is not NO_EXTRAS:
        metas = tuple([(name, meta(name, x)) for name, x in zip(Extras._fields, extras, strict=True) if x is not None])
    check, deterministic = _describe if symbolic else _describe_cached, options.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if type(q) is type(k) is type(v) is Tensor:  # which spares three calls
        tensors = (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)
        return check(*tensors, metas, options, deterministic)
    return check(meta("q", q), meta("k", k), meta("v", v), metas, options, deterministic)
