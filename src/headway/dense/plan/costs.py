"""A model of a kernel's time, from the problem's shape and the card. It is in microseconds of an H100.

Only ratios between a problem's own tilings matter, so the same figures serve other cards. The constants were fitted
with `rates`, and `headway bench random --plans` shows how well they choose.
"""

import math
from typing import NamedTuple

import torch

from headway.call.problem import Problem
from headway.dense.kernels import KERNELS
from headway.dense.plan.rates import Rates, rates_of
from headway.dense.tilings import DQ, OUT, Tiling
from headway.runtime.card import Card
from headway.runtime.sizes import cdiv

_FLOAT32, _BYTES_FOR_EACH_SM = 5, 23_100
# Lengths on the device are unknown. They are taken to lie between a half and the whole.
_MEAN_LENGTH = 0.75
# The rates were fitted to even splits, and so include some idling on ragged lengths that rounds do not have.
_IN_ROUNDS = 0.98
# Clearing a forward's counter of work tiles is a launch of its own.
_COUNTER = 1.5
# A small kernel that begins while the one before it ends, as the paged call's first does.
_SMALL_KERNEL = 2.0
# Each split of a remainder is a program of its own, which must set up its rings and wait for its first tiles.
_OWN_START = 2.0
# The share of a work tile's time by which the last SM ends after the mean, where only the device knows the lengths.
_RAGGED_END = 0.65


class _Work(NamedTuple):
    """A kernel's `work_tiles`, each of so many `strips`, which meet a `usual` number of blocks and at `most` another.

    They are `ragged` if only the device knows their lengths, and `sloped` if their place sets that.
    """

    work_tiles: int
    strips: float
    usual: float
    most: float
    ragged: bool
    sloped: bool


def _lengths(problem: Problem) -> tuple[int, int]:
    """The rows and keys of a sequence that weighs in the total time."""
    if not problem.packed:
        return problem.q_size, problem.kv_size
    rows = _weighty(problem, problem.q_size, problem.options.max_seqlen_q)
    return rows, _weighty(problem, problem.kv_size, problem.options.max_seqlen_k)


def _weighty(problem: Problem, total: int, hint: int | None) -> int:
    """That of packed sequences lies between their mean and the longest, which counts for its share of the tokens."""
    mean, longest = cdiv(total, max(1, problem.sequences)), min(total, hint or 0)
    return max(mean, math.isqrt(mean * longest), longest * longest // max(1, total))


def _sequences(problem: Problem) -> int:
    """How many sequences of `_lengths` would hold the call's rows."""
    return round(problem.q_size / max(1, _lengths(problem)[0])) if problem.packed else problem.sequences


def _share_seen(problem: Problem) -> float:
    return _MEAN_LENGTH if problem.has("q_lengths", "kv_lengths") else 1


def _reaches(problem: Problem, own: int, other: int, block: int, by_keys: bool) -> list[float]:
    """How much of the `other` axis some tiles along the `own` one visit."""
    own, block = (problem.period,) * 2 if problem.period else (own, block)
    options, (rows, keys) = problem.options, (other, own) if by_keys else (own, other)
    if options.left is None and options.right is None:
        return [other]
    offset = keys - rows if options.offset is None else options.offset
    low = -math.inf if options.left is None else offset - options.left
    high = math.inf if options.right is None else offset + options.right
    low, high = (-high, -low) if by_keys else (low, high)
    last = max(1, cdiv(own, block)) - 1
    firsts = {round(last * i / 8) * block for i in range(9)}
    return [max(0.0, min(other, first + block + high) - max(0.0, first + low)) for first in firsts]


def is_ragged(problem: Problem, by_keys: bool) -> bool:
    """Whether lengths make work tiles differ. In one sequence, only that of the side which they own does."""
    own = problem.has("kv_lengths" if by_keys else "q_lengths")
    return problem.packed or own or (problem.has("q_lengths", "kv_lengths") and problem.sequences > 1)


def _mixes(tiling: Tiling, card: Card, tiles: int, work_tiles: int) -> bool:
    """Whether every SM gets its share of the heads' last tiles, which may be partly empty."""
    in_turn = tiling.programs < tiling.work_tiles and not tiling.dynamic_schedule
    return work_tiles > card.sms and not (in_turn and math.gcd(tiles, card.sms) > 1)


def _work(problem: Problem, card: Card, tiling: Tiling) -> _Work:
    by_keys, order = tiling.by_keys, -1 if tiling.by_keys else 1
    (own, other), (block, step) = _lengths(problem)[::order], (tiling.rows, tiling.keys)[::order]
    heads, group = (problem.kv_heads, problem.heads // problem.kv_heads) if by_keys else (problem.heads, 1)
    tiles, ragged = max(1, cdiv(own, block)), is_ragged(problem, by_keys)
    steps = [math.ceil(reach / step) for reach in _reaches(problem, own, other, block, by_keys)]
    usual, splits = sum(steps) / len(steps), tiling.splits // tiling.teams
    usual = max(1, usual * _share_seen(problem) + 0.125 * ragged)  # which ends part way through a tile
    longest = math.ceil(max(steps) * (1 if ragged else _share_seen(problem)))
    usual, most = (n * group / tiling.teams * step / 64 for n in (usual / splits, cdiv(longest, splits)))
    strips = block / 64
    work_tiles = max(1, _sequences(problem) * heads) * tiles * tiling.splits
    if KERNELS[tiling.kernel].gives in (OUT, DQ) and not card.by_warps:  # which pass over empty strips
        strips = min(strips, max(1, cdiv(own, 64)) / (tiles if _mixes(tiling, card, tiles, work_tiles) else 1))
    return _Work(work_tiles, strips, usual, most, ragged, len(set(steps)) > 1)


def _tile_times(work: _Work, groups: float, rates: Rates) -> list[float]:
    """Of a usual work tile and of the longest, with so many warpgroups on the SM."""
    pace = work.strips * math.hypot(groups, rates.crowd) / groups
    return [pace * (rates.strip + blocks * rates.block) for blocks in (work.usual, work.most)]


def _with_remainder(problem: Problem, card: Card, tiling: Tiling, rates: Rates) -> float:
    """The splits first fill the SMs that the whole tiles' last wave leaves idle."""
    whole, split = tiling.parts
    of_whole, of_split = _work(problem, card, whole), _work(problem, card, split)
    usual, most = _tile_times(of_whole, of_whole.strips, rates)
    piece = _tile_times(of_split, of_split.strips, rates)[0] + _OWN_START
    if of_whole.ragged:
        mean = whole.work_tiles / card.sms * usual
        return max(most, mean + _RAGGED_END * usual, mean + (split.work_tiles / card.sms + _RAGGED_END) * piece)
    waves = cdiv(whole.work_tiles, card.sms)
    left = split.work_tiles - (waves * card.sms - whole.work_tiles) * (usual / piece)
    return waves * usual + math.ceil(max(0.0, left) / card.sms) * piece


def _computing(work: _Work, card: Card, tiling: Tiling, rates: Rates) -> float:
    waves = cdiv(work.work_tiles, card.sms)
    together = min(waves, tiling.residents)
    usual, most = _tile_times(work, together if KERNELS[tiling.kernel].short else work.strips, rates)
    if tiling.rounds > 1:  # the first splits are larger than the mean, and the last much smaller
        most, late = most * tiling.rounds / 2, 0.65 * tiling.rounds / 2 ** (tiling.rounds - 1)
    elif waves <= tiling.residents:  # all start at once, and those on an SM even each other out
        return waves * (usual + (most - usual) / math.pow(together, 0.58))
    elif not (work.ragged or work.sloped):
        return (waves + 0.35 * (-waves % together)) * (usual + most) / 2  # the last are not spread evenly
    else:  # it is less if the longest can be started first
        late = _RAGGED_END if work.ragged else 0.27
    straggler = late * usual * min(together, 2.5)
    return max(most * math.pow(together, 0.84), work.work_tiles / card.sms * usual + straggler)


def _bytes(problem: Problem, tiling: Tiling) -> float:
    """What the kernel must read and write. Q with the output counts as one pass over the rows, and K with V as one."""
    (rows, keys), read = _lengths(problem), _share_seen(problem)
    of_rows, of_keys = {OUT: (1, read), DQ: (1.5, read)}.get(KERNELS[tiling.kernel].gives, (2, read + 1))
    values = of_rows * problem.heads * rows + of_keys * problem.kv_heads * keys
    return _sequences(problem) * values * (problem.dim + problem.v_dim) * problem.dtype.itemsize


def _streamed_again(problem: Problem, card: Card, tiling: Tiling, work: _Work, width: int) -> float:
    """The bytes that a backward moves because the rows of its groups of heads outgrow L2.

    Programs that run together each stream Q, dO and the sums of dQ for a team of heads, and under a sloped mask they
    fall out of step. Half of the rows are then in use under a causal mask, and all under a window. The share that
    misses is taken as a quarter of those bytes over L2's, which fits the times of ragged calls. Where one head has
    more causal tiles than the card has SMs, those that run together are of like length, and stay nearly in step.
    Splitting the rows of a team spares the kernel for `mma.sync` nothing.
    """
    (rows, keys), team = _lengths(problem), problem.heads // problem.kv_heads // tiling.teams
    tiles, windowed = max(1, cdiv(keys, tiling.keys)), problem.options.left is not None
    if not KERNELS[tiling.kernel].sums_dq or team == 1 or not work.sloped or tiling.pairs:
        return 0.0
    if tiles > card.sms and not windowed:
        return 0.0
    heads = team * min(work.work_tiles // tiling.splits, card.sms) / tiles
    parts = tiling.splits // tiling.teams if tiling.on_hopper else 1
    in_use = 8 * width * heads * rows / parts * (1 if windowed else 0.5)
    return min(1, in_use / card.l2_bytes / 4) * work.work_tiles * work.usual * 64 * 12 * width


def outgrows_l2(problem: Problem, card: Card, tiling: Tiling) -> bool:
    """Whether splits may be worth their memory even on a card that is full without them."""
    return _streamed_again(problem, card, tiling, _work(problem, card, tiling), problem.dim) > 0


def _stacking(problem: Problem, tiling: Tiling, bandwidth: float) -> float:
    """Copying q to the order of stacked heads, and an output that is not split back from it."""
    if problem.period <= 1 or (problem.options.layout == "bhsd" and not problem.transposed):
        return 0.0
    row_bytes = [
        problem.shape_of(x)[-1] * problem.dtype_of(x).itemsize for x in ("q", "out")[: 1 + (tiling.splits == 1)]
    ]
    return sum(_SMALL_KERNEL + 2 * problem.entries * problem.heads * problem.q_size * n / bandwidth for n in row_bytes)


def duration(problem: Problem, card: Card, tiling: Tiling, width: int, v_width: int) -> float:
    """The tiling's kernel, and those that it needs before and after."""
    kernel, work, (rows, keys) = KERNELS[tiling.kernel], _work(problem, card, tiling), _lengths(problem)
    held = (tiling.width, tiling.v_width) if tiling.on_hopper else (width, v_width)
    rates = rates_of(kernel, max(held), tiling.rows, tiling.keys)
    block = rates.block * (_FLOAT32 if problem.dtype == torch.float32 else 1)
    block *= 1 if tiling.anchored else rates.rescaling
    block *= rates.padded if problem.dim < held[0] else 1
    rates = rates._replace(block=block)
    bandwidth = _BYTES_FOR_EACH_SM * card.sms
    computing = (
        _with_remainder(problem, card, tiling, rates) if tiling.remainder else _computing(work, card, tiling, rates)
    )
    besides = rates.launch + _stacking(problem, tiling, bandwidth)
    if tiling.dynamic_schedule and kernel.gives == OUT:
        besides += _COUNTER
    if kernel.sums_dq:
        besides += 17 * _sequences(problem) * problem.heads * rows * held[0] / bandwidth  # for the sums of dQ
    if tiling.splits > 1:
        columns = v_width if kernel.gives == OUT else width
        values = problem.kv_heads * keys * (width + v_width) if tiling.by_keys else problem.heads * rows * columns
        joined = _sequences(problem) * values * tiling.share_split * (4.4 + 5.8 * tiling.splits)
        besides += 0.5 + 0.16 * tiling.splits + joined / bandwidth
    # The larger of the two, and more where they are close and cannot wholly overlap.
    moving = max(_bytes(problem, tiling), _streamed_again(problem, card, tiling, work, width)) / bandwidth
    both = math.pow(math.pow(computing, 3.25) + math.pow(moving, 3.25), 1 / 3.25)
    return besides + both * (_IN_ROUNDS if tiling.rounds > 1 and work.ragged else 1)
