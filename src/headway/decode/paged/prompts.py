"""The plan and the launches of the Hopper kernel, which serves calls that may have prompts among their sequences."""

import math
from typing import Any, NamedTuple

import torch

from headway.blocks.score_mod import steady_mods
from headway.blocks.tiles import Features
from headway.call.custom.source import mods_of
from headway.call.problem import FP8, HALVES, as_bshd
from headway.call.strides import within_reach
from headway.decode.paged import launches
from headway.decode.paged.kernels.merge import merge_pieces
from headway.decode.paged.kernels.pieces import COUNTERS, FIELDS, Queues, queue_pieces
from headway.decode.paged.plan import Cut, most_items, most_rows
from headway.decode.paged.problem import Problem
from headway.dense.launch.hopper import bounded
from headway.runtime.arguments import Pointer
from headway.runtime.card import Card
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, padded, width_of
from headway.runtime.tensors import Blank

_ROWS, _SLOTS_FOR_EACH_SM = 128, 6
# Smaller boxes take the loader longer than their keys take to arrive.
_LEAST_BOX = 16
_MOST_WORK_TILES = 2**28


class Plan(NamedTuple):
    """There are at most so many `items`, and `slots` for each KV head's splits. A `box` is so many keys."""

    cut: Cut
    box: int
    items: int
    slots: int
    programs: int


class How(NamedTuple):
    """What the kernel is compiled for. An fp8 cache's tiles wait in so many `raw_stages`, before they are widened."""

    form: launches.Form
    cut: Cut
    pipeline: Any
    raw_stages: int


def _box(problem: Problem) -> int:
    """A box lies within a page. TMA hides its rows at one end only, so a window must not fit inside it."""
    box = math.gcd(problem.page_size, 128) if problem.has("block_table") else 128
    return box if problem.options.left is None else min(box, padded(problem.options.left + 2) // 2)


def _outer(problem: Problem, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of a cache's pages, rows and heads, and their strides."""
    cache, layout = problem.tensor(name), problem.options.layout
    return as_bshd(cache.shape, layout)[:3], as_bshd(cache.steps, layout, 0)[:3]


def refusal(problem: Problem, card: Card | None) -> str | None:
    """Why the Hopper kernel cannot serve a problem that the portable one can."""
    caches, options = ("k_cache", "v_cache"), problem.options
    if card is None or card.arch != 90:
        return "it needs a Hopper GPU (sm_90)"
    if problem.dtype not in HALVES or problem.dtype_of("out") != problem.dtype:
        return "it needs q and the output both in float16 or both in bfloat16"
    if max(problem.dim, problem.v_dim) > 256:
        return "it takes heads of up to 256"
    if max(problem.dim, problem.v_dim) > 128 and _is_fp8(problem):
        return "it takes an fp8 cache with heads of up to 128"
    if problem.has("draft_mask"):
        return "it takes no draft_mask"
    if options.left is not None and (problem.has("q_offset") or options.offset is not None):
        return "it takes no q_offset beside a window's left side"
    if _box(problem) < _LEAST_BOX:
        return f"it needs a page size that is a multiple of {_LEAST_BOX}, and any window to be at least as long"
    if not all(problem.tensor(name).in_vectors for name in ("q", *caches)):
        return "it needs the heads of q and the caches to be contiguous, in whole and aligned pieces of 16 bytes"
    if 0 in problem.tensor("k_cache").shape or not all(within_reach(*_outer(problem, name)) for name in caches):
        return "TMA cannot address the caches"
    if problem.entries * problem.heads * problem.q_size > _MOST_WORK_TILES:
        return "it takes at most 2 ** 28 rows in q"
    return None


def is_worth(problem: Problem) -> bool:
    """Whether a KV head may have more rows in a sequence than the portable kernel serves at the speed of memory."""
    return most_rows(problem) > 32


def _is_fp8(problem: Problem) -> bool:
    return problem.tensor("k_cache").dtype in FP8


def _widths(problem: Problem) -> tuple[int, int]:
    width, v_width = width_of(problem.dim), width_of(problem.v_dim)
    least = min(max(width, v_width, 32), 128)
    return max(width, least), max(v_width, least)


def _tiles(problem: Problem, card: Card) -> tuple[int, int]:
    """The keys in a tile, and the stages. With small boxes the loader is slow, and needs more tiles in flight."""
    if _is_fp8(problem):
        return 64, 3
    width, v_width = _widths(problem)
    reads = problem.custom is not None and problem.custom.captured  # which takes registers
    keys = 64 if max(width, v_width) > 128 or reads or _box(problem) < 64 else 128
    room = card.shared_bytes - 2048 - 2 * _ROWS * (width + min(v_width, 128))
    return keys, min(4, room // (2 * keys * (width + v_width)))


def plan_for(problem: Problem, card: Card) -> Plan:
    (keys, stages), items = _tiles(problem, card), problem.sequences * cdiv(problem.q_size * problem.group, _ROWS)
    slots = 0 if problem.batch_invariant else _SLOTS_FOR_EACH_SM * card.sms // problem.kv_heads
    cut = Cut(_ROWS, keys, stages, split=slots > 1, overlap=True, aligned=True)
    return Plan(cut, min(_box(problem), keys), most_items(problem, _ROWS) if problem.packed else items, slots, card.sms)


def scratch_for(problem: Problem, plan: Plan) -> dict[str, Blank]:
    words = COUNTERS.value + 2 * FIELDS.value * (plan.items + plan.slots) + plan.slots // 2
    blanks = {"pieces": Blank.of((words,), torch.int32, problem.device)}
    if plan.cut.split:
        size = plan.slots * problem.kv_heads * _ROWS * (_widths(problem)[1] + 2)
        blanks["scratch"] = Blank.of((size,), torch.float32, problem.device)
    return blanks | launches.items_for(problem, plan.items)


def launches_for(problem: Problem, plan: Plan) -> list[Launch]:
    """The queueing of the pieces, the kernel itself, and the merge if there can be splits."""
    from headway.decode.paged.kernels.hopper import hopper_paged
    from headway.dense.hopper.forward.group import Pipeline

    cut, device, mods, (width, v_width) = plan.cut, problem.device, mods_of(problem), _widths(problem)
    batch, form = launches.batch_of(problem, plan.items), launches.form_of(problem, True)._replace(v_width=v_width)
    results = launches.results_of(problem, cut.split, _ROWS, plan.slots * problem.kv_heads)
    queues = Queues(Pointer("pieces", torch.int32), plan.items + plan.slots, plan.slots)
    (k, k_steps), (v, v_steps) = (
        bounded(
            name,
            torch.uint8 if _is_fp8(problem) else problem.dtype,
            _outer(problem, name)[1],
            problem.tensor(name).shape[-1],
            plan.box,
            columns,
        )
        for name, columns in (("k_cache", width), ("v_cache", v_width))
    )
    scaled = bool(mods.functions) or problem.scale < 1e-30
    native_math = not _is_fp8(problem)  # such a cache's LSE is held to float32, which an 11-bit tanh would miss
    features = Features(False, problem.options.left is not None, scaled, overlap=True, paged=True)
    features = features._replace(
        native_math=native_math, group=problem.group, lift=15 * (problem.dtype == torch.float16)
    )
    steady = problem.custom is None and len(mods.functions) == len(problem.given & steady_mods())
    anchored = steady and problem.dtype == torch.bfloat16 and not problem.batch_invariant
    how = How(form, cut, Pipeline(2, 2, cut.stages, anchored, width <= 128), 4 * _is_fp8(problem))
    args = (k, v, (k_steps, v_steps), launches.values_in(problem, "q"), batch, queues, launches.scoring_of(problem))
    # A fused product and sum could round a row differently in the loops for masked and for full tiles.
    options = {
        "maxnreg": 128 if _is_fp8(problem) else 168,
        "enable_fp_fusion": not (scaled or problem.batch_invariant),
        "launch_pdl": True,
    }
    brief, rounds = launches.MergeForm.of(form), cut._replace(stages=0)
    queueing = (launches.listing(problem, _ROWS, plan.items), batch, queues, plan.programs, brief, rounds)
    steps = [Launch(queue_pieces, device, (1,), queueing, launch_pdl=True, num_warps=8, num_stages=1)]
    steps.append(Launch(hopper_paged, device, (plan.programs,), (*args, results, how, mods, features), **options))
    if cut.split:
        merging = (batch, queues, results, brief, rounds, 2048 // max(128, v_width), 4)
        steps.append(
            Launch(merge_pieces, device, (4 * plan.programs,), merging, num_warps=8, num_stages=1, launch_pdl=True)
        )
    return steps
