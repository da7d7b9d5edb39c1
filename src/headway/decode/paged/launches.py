"""Turn a problem and its plan into kernel launches."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headway.blocks import views
from headway.blocks.score_mod import mod_args, score_mods
from headway.blocks.tiles import Features
from headway.call.arguments import FAR
from headway.call.problem import FP8, as_bshd
from headway.decode.paged.kernels.arguments import Batch, Results, Scoring, Table, Values
from headway.decode.paged.kernels.decode import paged_decode
from headway.decode.paged.kernels.merge import paged_merge
from headway.decode.paged.plan import Plan
from headway.decode.paged.problem import Meta, Problem
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, width_of
from headway.runtime.tensors import Blank


@dataclass(frozen=True)
class Format:
    """How q, K or V is stored. `kind` is "plain", "e4m3" or "e5m2". A tile of it has `width` columns.

    `short_strides` fit 32 bits. A `paired` V is fp8 that is loaded two values to an element: the instruction that
    transposes a tile for the tensor cores moves 16 bits at a time, and single bytes would take a load each.
    """

    kind: str
    dim: int
    width: int
    unit_stride: bool
    short_strides: bool
    paired: bool
    descale: bool
    native_fp8: bool


class Form(NamedTuple):
    """What the decoding kernel is compiled for, besides its tiles. With no block table, `page_size` is 0.

    `offset` says where `q_offset` comes from: "lengths", "int" or "tensor".
    """

    q: Format
    k: Format
    v: Format
    v_dim: int
    v_width: int
    page_size: int
    offset: str
    q_lengths: bool
    sinks: bool


class MergeForm(NamedTuple):
    """The little of `Form` that the merge is compiled for."""

    v_dim: int
    v_width: int
    offset: str
    q_lengths: bool
    sinks: bool


def _format(x: Meta, descale: bool, plan: Plan, *, may_pair: bool = False) -> Format:
    dim = x.shape[3]
    return Format(
        kind={torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}.get(x.dtype, "plain"),
        dim=dim,
        width=width_of(dim),
        unit_stride=x.strides[3] == 1,
        short_strides=max(x.steps) < 2**32,
        paired=may_pair and x.dtype in FP8 and x.in_vectors and dim >= 32,
        descale=descale,
        native_fp8=plan.native_fp8,
    )


def _values(name: str, x: Meta, layout: str) -> Values:
    *outer, column = as_bshd(x.steps, layout)
    alignment = 16 if x.rows_aligned else x.dtype.itemsize
    data = Pointer(name, torch.uint8 if x.dtype in FP8 else x.dtype, alignment)
    entry, row, head = (Long(stride, alignment // x.dtype.itemsize) for stride in outer)
    return Values(data, entry, row, head, Long(column))


def _table(problem: Problem, name: str, *, by_sequence: bool = False) -> Table:
    """A tensor of one axis runs along the items, unless it is `by_sequence`."""
    if not problem.has(name):
        return Table(Pointer(None, torch.int32), Long(0), Long(0))
    x = problem.tensor(name)
    strides = (*x.steps, 0) if by_sequence else (0, 0, *x.steps)[-2:]
    return Table(Pointer(name, x.dtype, x.dtype.itemsize), *map(Long, strides))


def _batch(problem: Problem) -> Batch:
    options = problem.options
    sizes = problem.sequences, problem.q_size, problem.kv_heads, problem.group, problem.pages, problem.capacity
    left, right = (2 * FAR if side is None else side for side in (options.left, options.right))
    window: tuple[int | Long, int | Long] = Long(left), Long(right)
    if options.offset is None and not problem.has("q_offset"):  # the queries are the last keys, and 32 bits serve
        window = min(left, problem.capacity), min(right, problem.q_size - 1)
    offsets, kv_lengths, q_lengths = (
        _table(problem, name, by_sequence=True) for name in ("q_offset", "kv_lengths", "q_lengths")
    )
    table = _table(problem, "block_table")
    return Batch(*sizes, *window, Long(options.offset or 0), offsets, kv_lengths, q_lengths, table)


def _form(problem: Problem, plan: Plan) -> Form:
    options = problem.options
    return Form(
        q=_format(problem.tensor("q"), problem.has("q_descale"), plan),
        k=_format(problem.tensor("k_cache"), problem.has("k_descale"), plan),
        v=_format(problem.tensor("v_cache"), problem.has("v_descale"), plan, may_pair=True),
        v_dim=problem.v_dim,
        v_width=width_of(problem.v_dim),
        page_size=max(1, problem.page_size) if problem.has("block_table") else 0,
        offset="tensor" if problem.has("q_offset") else "lengths" if options.offset is None else "int",
        q_lengths=problem.has("q_lengths"),
        sinks=problem.has("sinks"),
    )


def scratch_size(problem: Problem, plan: Plan) -> int:
    """In float32 values: two splits for each program."""
    return plan.strips * plan.runs * 2 * plan.split_rows * (width_of(problem.v_dim) + 2) * plan.cut.split


def launches_for(problem: Problem, plan: Plan) -> list[Launch]:
    """The decoding kernel, and the merge if there can be splits."""
    layout, device, cut = problem.options.layout, problem.device, plan.cut
    batch, form, programs = _batch(problem), _form(problem, plan), plan.strips * plan.runs
    out = Blank.of(problem.shape_of("out"), problem.dtype_of("out"), device)
    results = Results(
        _values("out", Meta(out.shape, out.dtype, device, out.strides, True), layout),
        Pointer("lse", torch.float32),
        _table(problem, "sinks"),
        Pointer("scratch" if cut.split else None, torch.float32),
        plan.split_rows,
    )
    tables = (_table(problem, name) for name in ("q_descale", "k_descale", "v_descale"))
    scoring = Scoring(mod_args(problem, lambda name: views.Table(*_table(problem, name), Long(0))), *tables)
    values = (_values(name, problem.tensor(name), layout) for name in ("q", "k_cache", "v_cache"))
    features = Features(packed=False, left=True, scaled=True)  # as the score function sees them
    args = (*values, batch, scoring, results, form, cut, score_mods(problem.given), features)
    # With fp8 and no limit, ptxas may spill to make room for a third program, which the plan never starts.
    registers = {"maxnreg": 255} if problem.tensor("k_cache").dtype in FP8 else {}
    decode = Launch(paged_decode, device, (programs,), args, num_stages=1, **registers)
    if not cut.split:
        return [decode]
    merged = MergeForm(*(getattr(form, name) for name in MergeForm._fields))
    merging = (batch, results, merged, cut._replace(stages=0), plan.merge_rows, plan.merge_depth)
    grid = programs, cdiv(plan.split_rows, 4 * plan.merge_rows)
    # So few registers leave it room beside the decoding kernel.
    overlap = {"launch_pdl": True, "maxnreg": 96} if cut.overlap else {}
    return [decode, Launch(paged_merge, device, grid, merging, num_stages=1, **overlap)]
