"""A paged call as a problem whose keys lie in a cache, and the checks that only such a call must pass."""

from typing import NamedTuple

import torch

from headway.call import problem as common
from headway.call.arguments import Options
from headway.call.checks import check_kind, check_meta
from headway.call.problem import DTYPES, FP8, HALVES, as_bshd, check_call


class Meta(NamedTuple):
    """A tensor but for its address. `aligned` says that this is a multiple of 16 bytes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    aligned: bool

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, but 0 for an axis of one element: it then broadcasts, and cannot count against alignment."""
        return tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def rows_aligned(self) -> bool:
        return self.aligned and all(step * self.dtype.itemsize % 16 == 0 for step in self.steps[:-1])

    @property
    def in_vectors(self) -> bool:
        """Whether every row can be read 16 bytes at a time."""
        return self.rows_aligned and self.strides[-1] == 1 and self.shape[-1] * self.dtype.itemsize % 16 == 0


class Problem(common.Problem):
    """Its `extras` are all of the call's tensors, from q and the caches on. Kernels read each through its strides."""

    __slots__ = ()

    def tensor(self, name: str) -> Meta:
        return dict(self.extras)[name]  # type: ignore[return-value]

    @property
    def capacity(self) -> int:
        """No sequence can hold more keys."""
        return self.kv_size

    @property
    def pages(self) -> int:
        return self.tensor("k_cache").shape[0]

    @property
    def page_size(self) -> int:
        return as_bshd(self.tensor("k_cache").shape, self.options.layout)[1]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def describe(tensors: dict[str, Meta], options: Options) -> Problem:
    """The checked problem, from the tensors that are given, by name. Sizes may be symbolic."""
    operands = {name: tensors[name] for name in ("q", "k_cache", "v_cache")}
    (q, k, v), layout = operands.values(), options.layout
    for name, x in operands.items():
        if len(x.shape) != 4:
            axes = ["B", "Lq", "H", "D"] if name == "q" else ["pages", "page_size", "Hkv", "D"]
            axes[1:3] = axes[1:3] if layout == "bshd" else axes[2:0:-1]
            raise ValueError(f"{name} must have 4 axes, [{', '.join(axes)}], got shape {tuple(x.shape)}")
    batch, queries, heads, dim = as_bshd(q.shape, layout)
    pages, page_size, kv_heads, _ = as_bshd(k.shape, layout)
    check_kind("q", q, DTYPES + FP8, q.device)
    check_meta("k_cache", k, (*k.shape[:3], dim), (HALVES if q.dtype in FP8 else (q.dtype,)) + FP8, q.device, "q")
    check_meta("v_cache", v, (*k.shape[:3], v.shape[3]), (k.dtype,), q.device, "k_cache")
    table = tensors.get("block_table")
    if table is None and pages < batch:
        raise ValueError(f"without a block_table, q's {batch} sequences need as many pages in k_cache, got {pages}")
    capacity = page_size * (table.shape[-1] if table and table.shape else 1)
    sizes = batch, batch, heads, kv_heads, queries, capacity, dim, v.shape[3]
    problem = Problem(*sizes, q.dtype, q.device, options, tuple(tensors.items()), deterministic=True)
    check_call(problem, {**operands}, DTYPES)
    if "q_lengths" in tensors and problem.lacks_offset and queries > 1:
        raise ValueError(
            "q_offset is required with q_lengths and a causal mask, window or alibi_slopes, "
            f"when q has {queries} rows: pass kv_lengths - q_lengths if each sequence's own queries are its last "
            "positions, or kv_lengths - Lq if kv_lengths counts the hidden rows too"
        )
    return problem
