"""The plan and the launches of the Hopper kernel, which serves calls that may have prompts among their sequences."""

import math
from typing import Any, NamedTuple

import torch

from headway.call.custom.source import mods_of, needs_small_tiles
from headway.call.problem import FP8, HALVES, as_bshd
from headway.call.strides import within_reach
from headway.decode.paged import launches
from headway.decode.paged.kernels.merge import merge_pieces
from headway.decode.paged.kernels.pieces import COUNTERS, PIECE_FIELDS, Queues, queue_pieces
from headway.decode.paged.plan import Cut, most_items
from headway.decode.paged.problem import Problem
from headway.dense.launch.hopper import bounded
from headway.dense.tilings import widths
from headway.runtime.arguments import Pointer
from headway.runtime.card import Card
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, padded
from headway.runtime.tensors import Blank

_SLOTS_FOR_EACH_SM = 6
# Smaller boxes take the loader longer than their keys take to arrive.
_LEAST_BOX = 16
_MOST_WORK_TILES = 2**28


class How(NamedTuple):
    """What the kernel is compiled for. An fp8 cache's tiles wait in so many `raw_stages` to be converted.

    A head of q is held in `width` columns. Keys that are `boxed` come by TMA, and in many boxes from the same places in
    K and V if those are `alike`. The loader has so many warps as `loaders`. `warps` and `registers` are those of each
    partition but the first, which has the rest.
    """

    form: launches.Form
    cut: Cut
    pipeline: Any
    raw_stages: int
    width: int
    boxed: bool
    alike: bool
    loaders: int
    warps: tuple[int, ...]
    registers: tuple[int, ...]


class Partition(NamedTuple):
    warps: int
    registers: int


def _box(problem: Problem) -> int:
    """The keys that TMA fetches at a time, or 0 if they are gathered.

    A box lies within a page. TMA hides its rows at one end only, so a window must not fit inside it.
    """
    options, box = problem.options, math.gcd(problem.page_size, 128) if problem.has("block_table") else 128
    if options.left is not None:
        placed = problem.has("q_offset") or options.offset is not None
        box = 0 if placed else min(box, padded(options.left + 2) // 2)
    reached = all(within_reach(*_outer(problem, name)) for name in ("k_cache", "v_cache"))
    return box if reached and box >= _LEAST_BOX else 0


def _outer(problem: Problem, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of a cache's pages, rows and heads, and their strides."""
    cache, layout = problem.tensor(name), problem.options.layout
    return as_bshd(cache.shape, layout)[:3], as_bshd(cache.steps, layout, 0)[:3]


def refusal(problem: Problem, card: Card | None) -> str | None:
    """Why the Hopper kernel cannot serve a problem that the portable one can."""
    caches, options = ("k_cache", "v_cache"), problem.options
    if card is None or card.arch != 90:
        return "it needs a Hopper GPU (sm_90)"
    if problem.dtype in FP8:
        if problem.tensor("k_cache").dtype != problem.dtype or problem.dtype_of("out") not in HALVES:
            return "an fp8 q needs a cache of its own dtype, and a 16-bit output"
        if not options.output_only:
            return "its fp8 products are too coarse for the LSE, which this call returns"
    elif problem.dtype not in HALVES or problem.dtype_of("out") != problem.dtype:
        return "it needs q and the output both in float16 or both in bfloat16"
    if max(problem.dim, problem.v_dim) > 256:
        return "it takes heads of up to 256"
    if max(problem.dim, problem.v_dim) > 128 and problem.tensor("k_cache").dtype != problem.dtype:
        return "under 16-bit queries it takes an fp8 cache with heads of up to 128"
    if problem.has("draft_mask"):
        return "it takes no draft_mask"
    if not all(problem.tensor(name).in_vectors for name in ("q", *caches)):
        return "it needs the heads of q and the caches to be contiguous, in whole and aligned pieces of 16 bytes"
    if 0 in problem.tensor("k_cache").shape:
        return "it needs a cache that is not empty"
    if problem.entries * problem.heads * problem.q_size > _MOST_WORK_TILES:
        return "it takes at most 2 ** 28 rows in q"
    return None


def _is_fp8(problem: Problem) -> bool:
    return problem.tensor("k_cache").dtype in FP8


def _is_light(problem: Problem) -> bool:
    """Whether the average sequence has at most 128 rows, so that memory is likely to bound the call."""
    return not problem.batch_invariant and problem.entries * problem.q_size * problem.group <= 128 * problem.sequences


def _groups(problem: Problem, card: Card) -> int:
    """Narrow heads wait for their exponentials, and a third group fills the gaps, if there are rows for two waves.

    It leaves room for three more warps, which can neither gather keys nor widen both K and V.
    """
    narrow = max(problem.dim, problem.v_dim) <= 64 and not mods_of(problem).functions
    if not (narrow and _box(problem) and problem.tensor("k_cache").dtype == problem.dtype):
        return 2
    enough = problem.batch_invariant or problem.entries * problem.q_size * problem.heads >= 2 * 192 * card.sms
    return 3 if enough and not (_box(problem) >= 64 and _is_light(problem)) else 2


def _tiles(problem: Problem, card: Card, groups: int) -> tuple[int, int, int]:
    """The keys in a tile, the stages, and the raw ones. Smaller tiles leave room for more stages, which a loader of
    small boxes needs, and so does a call that is bound by memory."""
    width, v_width = widths(problem, "hopper")
    narrow = max(width, v_width) <= 128 and not needs_small_tiles(problem)
    if groups == 3:
        return 64, 6, 6 * _is_fp8(problem)
    if problem.dtype in FP8:
        stages = (4, 4) if max(width, v_width) <= 64 else (3, 2) if max(width, v_width) <= 128 else (2, 2)
        return 128 if narrow else 64, *stages
    if _is_fp8(problem):
        return 64, 3, 4
    starved = _box(problem) < 64 or (max(width, v_width) > 64 and _is_light(problem))
    keys = 128 if narrow and not starved else 64
    room = card.shared_bytes - 2048 - 2 * 128 * (width + min(v_width, 128))
    return keys, min(4, room // (2 * keys * (width + v_width))), 0


def _partitions(problem: Problem, groups: int, many_boxes: bool) -> tuple[Partition, list[Partition]]:
    """The loader, and then the groups and any converter.

    Each of the loader's warps runs all its instructions, which for many boxes crowd out the groups'.
    """
    loaders = 1 if many_boxes else 4
    if groups == 3:
        return Partition(1, 56), [Partition(4, 152)] * 3 + [Partition(2, 56)] * _is_fp8(problem)
    if not _is_fp8(problem):
        return Partition(loaders, 56), [Partition(4, 224)] * 2
    width, v_width = widths(problem, "hopper")
    loader, group, converter = (56, 208, 40) if v_width > 128 else (64, 192, 64)
    if problem.dtype in FP8 and max(width, v_width) <= 64 and not mods_of(problem).functions:
        loader, group = 112, 168
    return Partition(loaders, loader), [Partition(4, group)] * 2 + [Partition(4, converter)]


def sized_by(problem: Problem, card: Card) -> tuple[int, ...]:
    """All that a call's sizes decide about the kernel."""
    groups = _groups(problem, card)
    return groups, *_tiles(problem, card, groups)


def _slots(problem: Problem, card: Card) -> int:
    """For each KV head's splits."""
    return 0 if problem.batch_invariant else _SLOTS_FOR_EACH_SM * card.sms // problem.kv_heads


def _tensor(problem: Problem, name: str, box: int, columns: int) -> tuple[Any, Any]:
    """With its steps, if it has a descriptor. What is to be converted goes as bytes."""
    cache = problem.tensor(name)
    if not box:
        return launches.values_in(problem, name), ()
    direct = cache.dtype == problem.dtype and not (problem.dtype in FP8 and name == "v_cache")
    return bounded(
        name, cache.dtype if direct else torch.uint8, _outer(problem, name)[1], cache.shape[-1], box, columns
    )


def steps_for(problem: Problem, card: Card) -> launches.Steps:
    """The queueing of the pieces, the kernel itself, and the merge if there can be splits."""
    from headway.decode.paged.kernels.hopper import hopper_paged
    from headway.dense.hopper.forward.group import Pipeline

    device, (width, v_width) = problem.device, widths(problem, "hopper")
    groups, keys, stages, raw_stages = sized_by(problem, card)
    rows = 64 * groups
    items = (
        most_items(problem, rows) if problem.packed else problem.sequences * cdiv(problem.q_size * problem.group, rows)
    )
    slots = _slots(problem, card)
    cut = Cut(rows, keys, 0, split=slots > 1, overlap=True, aligned=True)
    batch, form = launches.batch_of(problem, items), launches.form_of(problem, True)._replace(v_width=v_width)
    results = launches.results_of(problem, cut.split, rows, slots * problem.kv_heads)
    queues, brief = Queues(Pointer("pieces", torch.int32), items + slots, slots), launches.MergeForm.of(form)
    words = COUNTERS.value + 2 * PIECE_FIELDS.value * (items + slots) + slots // 2 + card.sms
    scratch = launches.items_for(problem, items) | {"pieces": Blank.of((words,), torch.int32, device)}

    box = min(_box(problem), keys)
    (k, k_steps), (v, v_steps) = _tensor(problem, "k_cache", box, width), _tensor(problem, "v_cache", box, v_width)
    # Under 16-bit queries an fp8 cache's LSE is held to float32, which an 11-bit tanh would miss.
    features = launches.features_of(problem)._replace(overlap=True, group=problem.group)
    direct = problem.tensor("k_cache").dtype == problem.dtype
    features = features._replace(native_math=direct, gathered=direct and not box)
    anchored = launches.is_steady(problem)
    if problem.dtype == torch.float16 or _is_fp8(problem):  # anchored weights need room to grow
        features = features._replace(lift=8 if anchored else 15)
    hold_q = width <= 128 and problem.dtype not in FP8
    many = 0 < 4 * box < keys
    loader, others = _partitions(problem, groups, many)
    # The loader comes first, where it need not hold the kernel's many arguments. But that partition has four warps.
    warps, registers = zip(*(others if loader.warps == 4 else [*others[1:], loader]), strict=True)
    loading = box > 0, many and k_steps == v_steps, loader.warps
    how = How(
        form, cut, Pipeline(groups, groups, stages, anchored, hold_q), raw_stages, width, *loading, warps, registers
    )
    tensors = k, v, (k_steps, v_steps), launches.values_in(problem, "q")
    args = (*tensors, batch, queues, launches.scoring_of(problem), results, how, mods_of(problem), features)
    # A thread of each warpgroup starts with an equal share of 512 registers.
    options = {"maxnreg": 512 // cdiv(4 + sum(warps), 4) // 8 * 8, "enable_fp_fusion": launches.fuses(problem)}
    small = {"num_warps": 8, "num_stages": 1, "launch_pdl": True}
    steps = [Launch(queue_pieces, device, (1,), (batch, queues, card.sms, brief, cut), **small)]
    steps.append(Launch(hopper_paged, device, (card.sms,), args, launch_pdl=True, **options))
    if cut.split:
        scratch["scratch"] = Blank.of((slots * problem.kv_heads * rows * (v_width + 2),), torch.float32, device)
        merging = (batch, queues, results, brief, cut, 2048 // max(128, v_width), 4)
        steps.append(Launch(merge_pieces, device, (4 * card.sms,), merging, **small))
    return launches.Steps(steps, scratch)
