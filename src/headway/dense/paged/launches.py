"""Turn a problem and its plan into kernel launches."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headway.dense.options import FAR
from headway.dense.paged.kernels.arguments import Batch, Results, Scoring, Table, Values
from headway.dense.paged.kernels.decode import paged_decode
from headway.dense.paged.kernels.merge import paged_merge
from headway.dense.paged.plan import Plan
from headway.dense.paged.problem import FP8, Meta, Problem, as_bshd
from headway.device.arguments import Long, Pointer
from headway.device.launch import Launch
from headway.device.sizes import cdiv, width_of
from headway.device.tensors import Blank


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
    softcap: bool
    alibi: bool
    sinks: bool


class MergeForm(NamedTuple):
    """The little of `Form` that the merge is compiled for."""

    v_dim: int
    v_width: int
    offset: str
    q_lengths: bool
    sinks: bool


def _format(x: Meta, descale: Meta | None, plan: Plan, *, may_pair: bool = False) -> Format:
    dim = x.shape[3]
    return Format(
        kind={torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}.get(x.dtype, "plain"),
        dim=dim,
        width=width_of(dim),
        unit_stride=x.strides[3] == 1,
        short_strides=max(x.steps) < 2**32,
        paired=may_pair and x.dtype in FP8 and x.in_vectors and dim >= 32,
        descale=descale is not None,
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
    x = getattr(problem.inputs, name)
    if x is None:
        return Table(Pointer(None, torch.int32), Long(0), Long(0))
    strides = (*x.steps, 0) if by_sequence else (0, 0, *x.steps)[-2:]
    return Table(Pointer(name, x.dtype, x.dtype.itemsize), *map(Long, strides))


def _batch(problem: Problem) -> Batch:
    options = problem.options
    sizes = problem.batch, problem.queries, problem.kv_heads, problem.group, problem.pages, problem.capacity
    left, right = (2 * FAR if side is None else side for side in (options.left, options.right))
    window: tuple[int | Long, int | Long] = Long(left), Long(right)
    if options.offset is None and problem.inputs.q_offset is None:  # the queries are the last keys, and 32 bits serve
        window = min(left, problem.capacity), min(right, problem.queries - 1)
    offsets, kv_lengths, q_lengths = (
        _table(problem, name, by_sequence=True) for name in ("q_offset", "kv_lengths", "q_lengths")
    )
    table = _table(problem, "block_table")
    return Batch(*sizes, *window, Long(options.offset or 0), offsets, kv_lengths, q_lengths, table)


def _form(problem: Problem, plan: Plan) -> Form:
    inputs, options = problem.inputs, problem.options
    return Form(
        q=_format(inputs.q, inputs.q_descale, plan),
        k=_format(inputs.k_cache, inputs.k_descale, plan),
        v=_format(inputs.v_cache, inputs.v_descale, plan, may_pair=True),
        v_dim=problem.v_dim,
        v_width=width_of(problem.v_dim),
        page_size=0 if inputs.block_table is None else max(1, problem.page_size),
        offset="tensor" if inputs.q_offset is not None else "lengths" if options.offset is None else "int",
        q_lengths=inputs.q_lengths is not None,
        softcap=options.softcap is not None,
        alibi=inputs.alibi_slopes is not None,
        sinks=inputs.sinks is not None,
    )


def scratch_size(problem: Problem, plan: Plan) -> int:
    """In float32 values: two parts for each program."""
    return plan.strips * plan.runs * 2 * plan.part_rows * (width_of(problem.v_dim) + 2) * plan.cut.split


def launches_for(problem: Problem, plan: Plan) -> list[Launch]:
    """The decoding kernel, and the merge if there can be parts."""
    inputs, layout, device, cut = problem.inputs, problem.options.layout, problem.device, plan.cut
    batch, form, programs = _batch(problem), _form(problem, plan), plan.strips * plan.runs
    out = Blank.of(problem.out_shape, problem.out_dtype, device)
    results = Results(
        _values("out", Meta(out.shape, out.strides, out.dtype, device, True), layout),
        Pointer("lse", torch.float32),
        _table(problem, "sinks"),
        Pointer("scratch" if cut.split else None, torch.float32),
        plan.part_rows,
    )
    tables = (_table(problem, name) for name in ("alibi_slopes", "q_descale", "k_descale", "v_descale"))
    scoring = Scoring(problem.scale, problem.options.softcap or 1.0, *tables)
    values = (_values(name, getattr(inputs, name), layout) for name in ("q", "k_cache", "v_cache"))
    args = (*values, batch, scoring, results, form, cut)
    # With fp8 and no limit, ptxas may spill to make room for a third program, which the plan never starts.
    registers = {"maxnreg": 255} if inputs.k_cache.dtype in FP8 else {}
    decode = Launch(paged_decode, device, (programs,), args, num_stages=1, **registers)
    if not cut.split:
        return [decode]
    merged = MergeForm(*(getattr(form, name) for name in MergeForm._fields))
    merging = (batch, results, merged, cut._replace(stages=0), plan.merge_rows, plan.merge_depth)
    grid = programs, cdiv(plan.part_rows, 4 * plan.merge_rows)
    # So few registers leave it room beside the decoding kernel.
    overlap = {"launch_pdl": True, "maxnreg": 96} if cut.overlap else {}
    return [decode, Launch(paged_merge, device, grid, merging, num_stages=1, **overlap)]
