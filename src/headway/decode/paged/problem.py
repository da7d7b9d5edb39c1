"""A paged call as a problem whose keys lie in a cache, and the checks that only such a call must pass."""

from collections.abc import Sequence

import torch

from headway.call import problem as common
from headway.call.arguments import Options
from headway.call.checks import check_kind, check_meta, check_unfolded
from headway.call.custom.calls import with_program
from headway.call.problem import DTYPES, FP8, HALVES, as_bshd, check_call, count_sequences
from headway.runtime.symbolic import surely
from headway.runtime.tensors import Meta

# A row of a draft mask is 64 bits to the kernel.
MOST_DRAFTS = 64


class Problem(common.Problem):
    """Its `extras` are all of the call's tensors, from q and the caches on. Kernels read each through its strides.

    The layout in its options is the caches'.
    """

    __slots__ = ()

    def tensor(self, name: str) -> Meta:
        return dict(self.extras)[name]  # type: ignore[return-value]

    @property
    def packed(self) -> bool:
        return self.has("cu_seqlens_q")

    @property
    def q_layout(self) -> str:
        """That of q and the output."""
        return "thd" if self.packed else self.options.layout

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of "q" or "out"."""
        return (*self.tensor("q").shape[:-1], self.dim if name == "q" else self.v_dim)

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


def check_caches(k: Meta, v: Meta, layout: str, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    """What holds of the two caches, whatever they are used for."""
    for name, x in (("k_cache", k), ("v_cache", v)):
        if len(x.shape) != 4:
            axes = "page_size, Hkv" if layout == "bshd" else "Hkv, page_size"
            raise ValueError(f"{name} must have 4 axes, [pages, {axes}, D], got shape {tuple(x.shape)}")
    check_kind("k_cache", k, dtypes, device)
    check_meta("v_cache", v, (*k.shape[:3], v.shape[3]), (k.dtype,), device, "k_cache")


def _check_drafts(problem: Problem, shape: tuple[int, ...]) -> None:
    count = shape[1] if problem.packed else problem.q_size
    if surely(shape[1] != count) or surely(shape[2] != count) or surely(count > MOST_DRAFTS):
        axes = "[B, n, n], with n" if problem.packed else f"[B, Lq, Lq], with Lq = {count} and"
        raise ValueError(f"draft_mask must have shape {axes} at most {MOST_DRAFTS}, got {tuple(shape)}")


def describe(
    tensors: dict[str, Meta], options: Options, batch_invariant: bool = False, score_mod: str | None = None
) -> Problem:
    """The checked problem, from the tensors that are given, by name. Sizes may be symbolic."""
    operands = {name: tensors[name] for name in ("q", "k_cache", "v_cache")}
    (q, k, v), layout, bounds = operands.values(), options.layout, tensors.get("cu_seqlens_q")
    q_layout = layout if bounds is None else "thd"
    if len(q.shape) != len(q_layout):
        axes = {"bshd": "[B, Lq, H, D]", "bhsd": "[B, H, Lq, D]", "thd": "[T, H, D], with cu_seqlens_q"}[q_layout]
        raise ValueError(f"q must have {len(q_layout)} axes, {axes}, got shape {tuple(q.shape)}")
    if bounds is None and options.max_seqlen_q is not None:
        raise ValueError("max_seqlen_q needs cu_seqlens_q")
    check_kind("q", q, DTYPES + FP8, q.device)
    check_caches(k, v, layout, (HALVES if q.dtype in FP8 else (q.dtype,)) + FP8, q.device)
    entries, queries, heads, dim = as_bshd(q.shape, q_layout)
    batch = entries if bounds is None else count_sequences(bounds)
    pages, page_size, kv_heads, _ = as_bshd(k.shape, layout)
    check_meta("k_cache", k, (*k.shape[:3], dim), (k.dtype,), q.device, "q")
    table = tensors.get("block_table")
    if table is None and pages < batch:
        raise ValueError(f"without a block_table, q's {batch} sequences need as many pages in k_cache, got {pages}")
    capacity = page_size * (table.shape[-1] if table and table.shape else 1)
    sizes = entries, batch, heads, kv_heads, queries, capacity, dim, v.shape[3]
    problem = Problem(*sizes, q.dtype, q.device, options, tuple(tensors.items()), True, batch_invariant=batch_invariant)
    problem = with_program(problem, score_mod, [x for name, x in tensors.items() if name.startswith("captured")])
    check_call(problem, {**operands}, DTYPES)
    if (drafts := tensors.get("draft_mask")) is not None:
        _check_drafts(problem, drafts.shape)
    if (out := tensors.get("out")) is not None:
        check_meta("out", out, problem.shape_of("out"), (problem.dtype_of("out"),), q.device)
        check_unfolded("out", out.shape, out.strides)
    placed = score_mod is not None or drafts is not None
    lacks_offset = problem.lacks_offset or (placed and options.offset is None and "q_offset" not in tensors)
    if "q_lengths" in tensors and lacks_offset and queries > 1:
        raise ValueError(
            "q_offset is required with q_lengths and any option that uses positions, such as causal, "
            f"when q has {queries} rows: pass kv_lengths - q_lengths if each sequence's own queries are its last "
            "positions, or kv_lengths - Lq if kv_lengths counts the hidden rows too"
        )
    return problem
