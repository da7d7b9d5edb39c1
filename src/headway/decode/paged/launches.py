"""Turn a problem and its plan into kernel launches."""

from typing import Any, NamedTuple

import torch

from headway.blocks import views
from headway.blocks.score_mod import mod_args
from headway.blocks.tiles import Features
from headway.call.arguments import FAR
from headway.call.custom.source import arguments_of, mods_of
from headway.call.problem import FP8
from headway.decode.paged.kernels.arguments import Batch, Drafts, Results, Scoring, Table, Values
from headway.decode.paged.kernels.decode import paged_decode
from headway.decode.paged.kernels.items import FIELDS, list_items
from headway.decode.paged.kernels.merge import paged_merge
from headway.decode.paged.operands import Format, format_of, table_of, values_of
from headway.decode.paged.plan import Cut, Plan
from headway.decode.paged.problem import Problem
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, width_of
from headway.runtime.tensors import Blank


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
    packed: bool
    drafts: bool


class MergeForm(NamedTuple):
    """The little of `Form` that the merge is compiled for."""

    v_dim: int
    v_width: int
    offset: str
    q_lengths: bool
    sinks: bool
    packed: bool
    drafts: bool

    @classmethod
    def of(cls, form: Form) -> "MergeForm":
        return cls(*(getattr(form, name) for name in cls._fields))


def _table(problem: Problem, name: str, *, by_sequence: bool = False) -> Table:
    return table_of(name, problem.tensor(name) if problem.has(name) else None, by_sequence=by_sequence)


def _drafts(problem: Problem) -> Drafts | tuple[()]:
    if not problem.has("draft_mask"):
        return ()
    mask = problem.tensor("draft_mask")
    sequence, row, column = map(Long, mask.steps)
    return Drafts(Pointer("draft_mask", torch.uint8, 1), sequence, row, column, mask.shape[1])


def batch_of(problem: Problem, items: int) -> Batch:
    options = problem.options
    sizes = items, problem.q_size, problem.kv_heads, problem.group, problem.pages, problem.capacity
    left, right = (2 * FAR if side is None else side for side in (options.left, options.right))
    window: tuple[int | Long, int | Long] = Long(left), Long(right)
    if options.offset is None and not problem.has("q_offset"):  # the queries are the last keys, and 32 bits serve
        window = min(left, problem.capacity), min(right, problem.q_size - 1)
    offsets, kv_lengths, q_lengths = (
        _table(problem, name, by_sequence=True) for name in ("q_offset", "kv_lengths", "q_lengths")
    )
    optional = _table(problem, "block_table"), (Pointer("items", torch.int32),) * problem.packed, _drafts(problem)
    return Batch(*sizes, *window, Long(options.offset or 0), offsets, kv_lengths, q_lengths, *optional)


def form_of(problem: Problem, native_fp8: bool) -> Form:
    options = problem.options
    return Form(
        q=format_of(problem.tensor("q"), problem.has("q_descale"), native_fp8),
        k=format_of(problem.tensor("k_cache"), problem.has("k_descale"), native_fp8),
        v=format_of(problem.tensor("v_cache"), problem.has("v_descale"), native_fp8, may_pair=True),
        v_dim=problem.v_dim,
        v_width=width_of(problem.v_dim),
        page_size=max(1, problem.page_size) if problem.has("block_table") else 0,
        offset="tensor" if problem.has("q_offset") else "lengths" if options.offset is None else "int",
        q_lengths=problem.has("q_lengths"),
        sinks=problem.has("sinks"),
        packed=problem.packed,
        drafts=problem.has("draft_mask"),
    )


def scratch_for(problem: Problem, plan: Plan) -> dict[str, Blank]:
    """By name: two splits for each program, and a packed call's list of items."""
    blanks = {}
    if plan.cut.split:
        size = plan.strips * plan.runs * 2 * plan.split_rows * (width_of(problem.v_dim) + 2)
        blanks["scratch"] = Blank.of((size,), torch.float32, problem.device)
    return blanks | items_for(problem, plan.items)


def items_for(problem: Problem, items: int) -> dict[str, Blank]:
    return {"items": Blank.of((items, FIELDS.value), torch.int32, problem.device)} if problem.packed else {}


def values_in(problem: Problem, name: str) -> Values:
    return values_of(name, problem.tensor(name), problem.q_layout if name == "q" else problem.options.layout)


def results_of(problem: Problem, split: bool, split_rows: int, slots: int) -> Results:
    blank = Blank.of(problem.shape_of("out"), problem.dtype_of("out"), problem.device)
    out = values_of("out", problem.tensor("out") if problem.has("out") else blank.meta, problem.q_layout)
    scratch = Pointer("scratch" if split else None, torch.float32)
    return Results(out, Pointer("lse", torch.float32), _table(problem, "sinks"), scratch, split_rows, slots)


def scoring_of(problem: Problem) -> Scoring:
    mods = mod_args(problem, lambda name: views.Table(*_table(problem, name), Long(0)), arguments_of(problem))
    return Scoring(mods, *(_table(problem, name) for name in ("q_descale", "k_descale", "v_descale")))


def listing(problem: Problem, rows: int, items: int) -> tuple[Any, ...]:
    """The arguments of `list_items`, if the call is packed."""
    if not problem.packed:
        return ()
    bounds = _table(problem, "cu_seqlens_q", by_sequence=True)
    return bounds, Pointer("items", torch.int32), problem.sequences, problem.q_size, problem.group, rows, items


class How(NamedTuple):
    """What the kernel for `mma.sync` is compiled for."""

    form: Form
    cut: Cut


def _ampere(problem: Problem, plan: Plan, args: tuple[Any, ...], form: Form) -> Launch:
    """A fused product and sum could round a row differently in a light item."""
    from headway.decode.paged.kernels.ampere import ampere_paged

    mods, lift = mods_of(problem), 15 * (problem.dtype == torch.float16)
    features = Features(False, True, bool(mods.functions) or problem.scale < 1e-30, paged=True, lift=lift)
    options = {"num_warps": 4, "enable_fp_fusion": not (features.scaled or problem.batch_invariant)}
    args += (How(form, plan.cut), mods, features)
    return Launch(ampere_paged, problem.device, (plan.strips * plan.runs,), args, maxnreg=255, **options)


def launches_for(problem: Problem, plan: Plan) -> list[Launch]:
    """The listing of a packed call's items, the decoding kernel, and the merge if there can be splits."""
    device, cut, programs = problem.device, plan.cut, plan.strips * plan.runs
    batch, form, scoring = batch_of(problem, plan.items), form_of(problem, plan.native_fp8), scoring_of(problem)
    results = results_of(problem, cut.split, plan.split_rows, 2 * programs)
    values = (values_in(problem, name) for name in ("q", "k_cache", "v_cache"))
    features = Features(packed=False, left=True, scaled=True, paged=True)  # as the score function sees them
    args = (*values, batch, scoring, results, form, cut, mods_of(problem), features)
    # With fp8 and no limit, ptxas may spill to make room for a third program, which the plan never starts.
    registers = {"maxnreg": 255} if problem.tensor("k_cache").dtype in FP8 else {}
    launches = (
        [Launch(list_items, device, (1,), x, num_stages=1)] if (x := listing(problem, cut.rows, plan.items)) else []
    )
    if plan.on_ampere:
        launches.append(_ampere(problem, plan, args[:6], form))
    else:
        launches.append(Launch(paged_decode, device, (programs,), args, num_stages=1, **registers))
    if not cut.split:
        return launches
    merged = MergeForm.of(form)
    merging = (batch, results, merged, cut._replace(stages=0), plan.merge_rows, plan.merge_depth)
    grid = programs, cdiv(plan.split_rows, 4 * plan.merge_rows)
    # So few registers leave it room beside the decoding kernel, unless that has prompts' tiles, which take them all.
    beside = {} if problem.packed and cut.rows == 64 else {"maxnreg": 96}
    overlap = {"launch_pdl": True, **beside} if cut.overlap else {}
    return [*launches, Launch(paged_merge, device, grid, merging, num_stages=1, **overlap)]
