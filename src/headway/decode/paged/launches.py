"""Turn a problem and its plan into kernel launches."""

from typing import Any, NamedTuple

import torch

from headway.blocks import views
from headway.blocks.score_mod import mod_args, steady_mods
from headway.blocks.tiles import Features
from headway.call.arguments import FAR
from headway.call.custom.source import arguments_of, mods_of
from headway.call.problem import FP8
from headway.decode.paged.kernels.arguments import Batch, Drafts, Results, Scoring, Table, Values
from headway.decode.paged.kernels.decode import paged_decode
from headway.decode.paged.kernels.items import FIELDS, list_batch
from headway.decode.paged.kernels.merge import paged_merge
from headway.decode.paged.operands import Format, format_of, table_of, values_of
from headway.decode.paged.plan import Cut, Plan, has_prompts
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


class Steps(NamedTuple):
    launches: list[Launch]
    scratch: dict[str, Blank]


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
    listed = Pointer("items", torch.int32), _table(problem, "cu_seqlens_q", by_sequence=True), problem.sequences
    optional = _table(problem, "block_table"), listed if problem.packed else (), _drafts(problem)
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


def features_of(problem: Problem) -> Features:
    """For a kernel in Gluon."""
    scaled, lift = bool(mods_of(problem).functions) or problem.scale < 1e-30, 15 * (problem.dtype == torch.float16)
    return Features(False, problem.options.left is not None, scaled, paged=True, lift=lift)


def fuses(problem: Problem) -> bool:
    """Whether it may fuse a product and a sum, which could round a row differently in each of its loops."""
    return not (features_of(problem).scaled or problem.batch_invariant)


def is_steady(problem: Problem) -> bool:
    """Whether its softmax may be anchored."""
    steady = problem.custom is None and len(mods_of(problem).functions) == len(problem.given & steady_mods())
    return steady and not problem.batch_invariant


class How(NamedTuple):
    """What the kernel for `mma.sync` is compiled for."""

    form: Form
    cut: Cut
    anchored: bool


def _main(problem: Problem, plan: Plan, args: tuple[Any, ...], form: Form) -> Launch:
    device, grid, mods = problem.device, (plan.strips * plan.runs,), mods_of(problem)
    if plan.on_ampere:
        from headway.decode.paged.kernels.ampere import ampere_paged

        anchored = is_steady(problem) and problem.dtype == torch.bfloat16 and has_prompts(problem)
        args += (How(form, plan.cut, anchored), mods, features_of(problem))
        options = {"maxnreg": 255, "enable_fp_fusion": fuses(problem), "launch_pdl": plan.cut.overlap}
        warps = 4 if plan.cut.halves else max(4, plan.cut.rows // 16)
        return Launch(ampere_paged, device, grid, args, num_warps=warps, **options)
    args += (form, plan.cut, mods, Features(packed=False, left=True, scaled=True, paged=True))
    # With fp8 and no limit, ptxas may spill to make room for a third program, which the plan never starts.
    registers = {"maxnreg": 255} if problem.tensor("k_cache").dtype in FP8 else {}
    return Launch(paged_decode, device, grid, args, num_stages=1, launch_pdl=plan.cut.overlap, **registers)


def steps_for(problem: Problem, plan: Plan) -> Steps:
    """The decoding kernel, after any listing of a packed call's items, and the merge if there can be splits."""
    device, cut, programs = problem.device, plan.cut, plan.strips * plan.runs
    batch, form, scratch = (
        batch_of(problem, plan.items),
        form_of(problem, plan.native_fp8),
        items_for(problem, plan.items),
    )
    results = results_of(problem, cut.split, plan.split_rows, 2 * programs)
    values = (values_in(problem, name) for name in ("q", "k_cache", "v_cache"))
    launches = [_main(problem, plan, (*values, batch, scoring_of(problem), results), form)]
    if problem.packed and not cut.lists:
        listing = batch, cut.rows, cut.overlap
        launches.insert(0, Launch(list_batch, device, (1,), listing, num_stages=1, launch_pdl=cut.overlap))
    if cut.split:
        size = 2 * programs * plan.split_rows * (width_of(problem.v_dim) + 2)  # two splits for each program
        scratch["scratch"] = Blank.of((size,), torch.float32, device)
        merging = (batch, results, MergeForm.of(form), cut._replace(stages=0), plan.merge_rows, plan.merge_depth)
        grid = programs, cdiv(plan.split_rows, 4 * plan.merge_rows)
        # So few registers leave it room beside the decoding kernel, unless that has prompts' tiles, and takes them all.
        beside = {"maxnreg": 96} if cut.overlap and not (problem.packed and cut.rows == 64) else {}
        launches.append(Launch(paged_merge, device, grid, merging, num_stages=1, launch_pdl=cut.overlap, **beside))
    return Steps(launches, scratch)
