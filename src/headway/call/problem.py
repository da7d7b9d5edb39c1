"""One form for a dense or paged call, and the checks that its tensors must pass first."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import ARGUMENTS, INDICES, NO_EXTRAS, POSITIONAL, Extras, Options, in_effect
from headway.call.checks import Meta, broadcasts, check_kind, check_meta, check_subclass, meta, spelt
from headway.runtime.symbolic import surely

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_DIM = 512
# Kernels add a length to a position in 32 bits, and index the rows of all heads in 32 bits.
MAX_LENGTH = 2**29
MAX_ROWS = 2**31 - 2**20
DESCALES = ("q_descale", "k_descale", "v_descale")

_AXES = {"bshd": "[B, L, H, D]", "bhsd": "[B, H, L, D]", "thd": "[T, H, D]"}


class Custom(NamedTuple):
    """A user's score function: its program, spelt, and the `Meta` of each tensor that it reads."""

    text: str
    captured: tuple[Any, ...]


class Problem(NamedTuple):
    """All that a plan depends on. A packed call has one batch entry, which holds all its `sequences`.

    `extras` has the name and `Meta` of each that was given. `transposed` results have their middle axes swapped in
    memory. Only a paged call can be `batch_invariant`, and only a dense one may want each row's `max_score`.
    In a forward whose heads are stacked, the rows' positions begin again after each `period`.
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
    batch_invariant: bool = False
    custom: Custom | None = None
    max_score: bool = False
    period: int = 0

    @property
    def given(self) -> frozenset[str]:
        return in_effect(self.options, [*dict(self.extras), *["score_mod"] * (self.custom is not None)])

    def value(self, name: str) -> Any:
        return getattr(self.options, name)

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
    def lacks_offset(self) -> bool:
        """Whether the result depends on where the queries stand, which the caller has left to the default."""
        options = self.options
        if options.offset is not None or self.has("q_offset"):
            return False
        return self.has(*POSITIONAL) or any(
            getattr(options, x, None) is not None for x in ("left", "right", *POSITIONAL)
        )

    @property
    def scale(self) -> float:
        return float(self.dim**-0.5) if self.options.scale is None else self.options.scale

    @property
    def hiding_bias(self) -> float:
        """A bias at or below this hides its key."""
        bias = self.extra("bias")
        return -torch.inf if bias is None or self.options.finite_minimum else float(torch.finfo(bias[1]).min)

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
        if name not in ("out", "tout"):
            return self.dtype
        return self.options.out_dtype or (torch.bfloat16 if self.dtype in FP8 else self.dtype)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.heads, self.q_size) if self.packed else (self.entries, self.heads, self.q_size)

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def fake_results(self, q: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_empty(self.shape_of("out"), dtype=self.dtype_of("out"))
        return out, q.new_empty(self.lse_shape, dtype=self.lse_dtype)


def as_bshd(values: Sequence[int], layout: str, entry: int = 1) -> tuple[int, ...]:
    """A shape or strides in the order `[B, L, H, D]`. `entry` stands in for the axis that a packed tensor lacks."""
    if layout == "thd":
        return entry, *values
    return tuple(values) if layout == "bshd" else (values[0], values[2], values[1], values[3])


def _check_mask_tables(problem: Problem, by_rows: Meta) -> None:
    options, (batch, heads) = problem.options, by_rows[0][:2]
    if by_rows[2] != problem.device:
        raise ValueError(f"mask was made for device {by_rows[2]}, and q is on {problem.device}")
    same_lengths = problem.packed or not (
        surely(options.mask_rows != problem.q_size) or surely(options.mask_keys != problem.kv_size)
    )
    if not (same_lengths and broadcasts(batch, problem.sequences) and broadcasts(heads, problem.heads)):
        whole = (problem.sequences, problem.heads, *(() if problem.packed else (problem.q_size, problem.kv_size)))
        raise ValueError(
            f"mask was made for shape {(batch, heads, options.mask_rows, options.mask_keys)}, "
            f"and this call has {'[B, H]' if problem.packed else '[B, H, Lq, Lk]'} = {whole}"
        )


def _check_extra(problem: Problem, name: str, x: Meta) -> None:
    """Against its row of the table."""
    row, shape, batch = ARGUMENTS[name], x[0], problem.sequences
    own = HALVES if problem.dtype in FP8 else (problem.dtype,)
    dtypes, axes = row.dtypes or (torch.float32, *own), [axis.rstrip("?") for axis in row.axes.split()]
    sizes = {"B": batch, "B+1": batch + 1, "H": problem.heads, "Hkv": problem.kv_heads}
    if not problem.packed:
        sizes |= {"Lq": problem.q_size, "Lk": problem.kv_size}
    whole, optional = [sizes.get(axis, axis) for axis in axes], row.axes.count("?")
    if axes and not optional:
        return check_meta(name, x, whole, dtypes, problem.device)
    check_kind(name, x, dtypes, problem.device)
    if not axes:
        if any(size != 1 for size in shape):
            raise ValueError(f"{name} must have one element, got shape {tuple(shape)}")
        return None
    needed = whole[optional:]
    fits = len(needed) <= len(shape) <= len(whole)
    for i, (size, wanted) in enumerate(zip(shape[::-1], whole[::-1], strict=False)):
        fits = fits and (not surely(size != wanted) if i < len(needed) else broadcasts(size, wanted))
    if not fits:
        rule = f"have shape {spelt(needed)} or" if needed else f"broadcast to [{', '.join(axes)}] ="
        raise ValueError(f"{name} must {rule} {spelt(whole)}, got shape {tuple(shape)}")
    return None


def check_heads(heads: int, kv_heads: int, dim: int, v_dim: int, k: str, v: str) -> None:
    """`k` and `v` are the names of the arguments that hold the keys and the values."""
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of {k} and {v}")
    for name, size in ((f"q and {k}", dim), (v, v_dim)):
        if size < 1 or size > MAX_DIM:
            raise ValueError(f"{name} must have a head size of 1 to {MAX_DIM}, got {size}")


def check_call(problem: Problem, operands: dict[str, Meta], out_dtypes: Sequence[torch.dtype]) -> None:
    """What dense and paged calls have in common. `operands` are the queries, the keys and the values, by name."""
    names, dtype, out_dtype = list(operands), problem.dtype, problem.options.out_dtype
    check_heads(problem.heads, problem.kv_heads, problem.dim, problem.v_dim, names[1], names[2])
    if out_dtype is not None and out_dtype not in out_dtypes:
        choices = " or ".join(str(each) for each in out_dtypes)
        raise TypeError(f"out_dtype must be {choices} when q has dtype {dtype}, got {out_dtype}")
    for name, x in problem.extras:
        if name in DESCALES and operands[of := names[DESCALES.index(name)]][1] not in FP8:
            raise ValueError(f"{name} is for fp8 inputs, and {of} has dtype {operands[of][1]}")
        if name == "mask" and x[1].is_floating_point:
            raise TypeError(f"mask must have dtype torch.bool, got {x[1]}. Pass values to add to the scores as bias")
        if name == "mask_by_rows":
            _check_mask_tables(problem, x)
        elif name in ARGUMENTS:
            _check_extra(problem, name, x)


def count_sequences(cu_seqlens_q: Meta) -> int:
    shape = cu_seqlens_q[0]
    if len(shape) != 1 or surely(shape[0] < 1):
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(shape)}")
    return shape[0] - 1  # type: ignore[no-any-return]


def _describe(
    q: Meta, k: Meta, v: Meta, extras: tuple[tuple[str, Meta], ...], options: Options, deterministic: bool
) -> Problem:
    layout, (_, dtype, device) = options.layout, q
    operands = {"q": q, "k": k, "v": v}
    for name, x in operands.items():
        if len(x[0]) != len(layout):
            raise ValueError(f"{name} must have {len(layout)} axes, {_AXES[layout]}, got shape {tuple(x[0])}")
    check_kind("q", q, DTYPES + FP8, device)
    entries, q_size, heads, dim = as_bshd(q[0], layout)
    _, kv_size, kv_heads, _ = as_bshd(k[0], layout)
    sequences = count_sequences(extras[0][1]) if layout == "thd" else entries
    sizes = (entries, sequences, heads, kv_heads, q_size, kv_size, dim, v[0][-1])
    problem = Problem(*sizes, dtype, device, options, extras, deterministic)

    check_meta("k", k, problem.shape_of("k"), (dtype,), device, "q")
    check_meta("v", v, problem.shape_of("v"), (dtype,), device, "k")
    check_call(problem, operands, HALVES if dtype in FP8 else DTYPES if dtype == torch.float64 else DTYPES[:3])
    padded = not problem.packed and problem.has("q_lengths", "kv_lengths")
    if padded and problem.lacks_offset and surely(q_size != kv_size):
        raise ValueError(
            "q_offset is required with lengths and a causal mask, window or alibi_slopes, "
            f"when q has {q_size} rows and k {kv_size}: "
            "pass 0 if the queries are each sequence's first positions, or kv_lengths - Lq if they are its last"
        )
    return problem


_describe_cached = functools.lru_cache(1024)(_describe)


def describe(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, *, symbolic: bool = False) -> Problem:
    """The checked problem. `symbolic` shapes, as tracing and subclasses may give, cannot be looked up in a cache."""
    if symbolic:
        for name, x in zip(("q", "k", "v", *Extras._fields), (q, k, v, *extras), strict=True):
            check_subclass(name, x)
    metas: tuple[tuple[str, Meta], ...] = ()
    if extras is not NO_EXTRAS:
        named = zip(Extras._fields, extras, strict=True)
        metas = tuple([(name, (x.shape, x.dtype, x.device)) for name, x in named if x is not None])
    check, deterministic = _describe if symbolic else _describe_cached, options.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if type(q) is type(k) is type(v) is Tensor:  # which spares three calls
        tensors = (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)
        return check(*tensors, metas, options, deterministic)
    return check(meta("q", q), meta("k", k), meta("v", v), metas, options, deterministic)
