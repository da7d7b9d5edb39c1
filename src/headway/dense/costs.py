"""A model of a kernel's time, from the problem's shape and the card's SMs. It is in microseconds of an H100.

Only ratios between a problem's own tilings matter, so the same figures serve other cards. They are a least-squares fit
to the logarithms of every candidate's time on 250 random shapes. `headway bench random --plans` shows how well they
choose.
"""

import math
from typing import NamedTuple

import torch

from headway.dense.problem import Problem
from headway.dense.tilings import Tiling
from headway.device.card import Card
from headway.device.sizes import cdiv


class Rates(NamedTuple):
    """What a busy SM takes for a `block` of 64 x 64 scores, and for a `strip` of 64 rows or keys besides its blocks.

    `launch` is the kernel's start and end. `crowd` is about how many warpgroups it takes to keep an SM busy.
    """

    block: float
    strip: float
    launch: float
    crowd: float


# By kernel and width, and then by rows and keys.
RATES: dict[tuple[str, int], dict[tuple[int, int], Rates]] = {}
RATES |= {k: {t: Rates(*r) for t, r in v.items()} for k, v in {('hopper_backward', 32): {(128, 128): (0.35, 0.553, 12.6, 0.941)}, ('hopper_backward', 64): {(128, 128): (0.478, 0.801, 12.4, 1.01)}, ('hopper_backward', 128): {(64, 128): (0.772, 2.02, 9.15, 1.33)}, ('hopper_backward', 256): {(64, 64): (1.24, 2.84, 8.05, 2.13)}, ('hopper_dkdv', 32): {(128, 128): (0.305, 0.38, 9.89, 0.88)}, ('hopper_dkdv', 64): {(128, 128): (0.398, 0.369, 9.59, 0.876)}, ('hopper_dkdv', 128): {(64, 128): (0.677, 0.882, 8.4, 1.03)}, ('hopper_dkdv', 256): {(64, 64): (1.16, 2.46, 8.02, 1.77)}, ('hopper_dq', 32): {(128, 128): (0.165, 0.737, 3.22, 1.74)}, ('hopper_dq', 64): {(128, 128): (0.206, 0.968, 3.19, 1.76)}, ('hopper_dq', 128): {(128, 64): (0.358, 1.34, 3.06, 1.42)}, ('hopper_dq', 256): {(128, 32): (0.73, 1.77, 3.01, 1.74)}, ('hopper_forward', 32): {(128, 128): (0.193, 0.79, 11.1, 1.21), (192, 128): (0.164, 0.953, 13.5, 1.42), (256, 64): (0.165, 0.721, 12.2, 2.26)}, ('hopper_forward', 64): {(128, 128): (0.183, 0.663, 11.5, 1.93), (192, 64): (0.205, 0.772, 11.6, 1.78), (256, 64): (0.21, 0.988, 12.0, 1.85)}, ('hopper_forward', 128): {(128, 64): (0.226, 0.749, 8.84, 1.91), (128, 128): (0.256, 0.922, 11.4, 1.54)}, ('hopper_forward', 256): {(128, 64): (0.502, 1.53, 10.5, 1.13)}, ('hopper_short_q_backward', 32): {(64, 64): (0.268, 0.892, 9.82, 0.942), (256, 64): (0.551, 0.163, 10.6, 0.581)}, ('hopper_short_q_backward', 64): {(64, 64): (0.482, 1.31, 6.44, 3.53), (128, 64): (0.187, 0.265, 10.1, 3.57)}, ('hopper_short_q_backward', 128): {(64, 64): (1.37, 2.09, 6.99, 0.96)}, ('hopper_short_forward', 32): {(64, 64): (0.232, 0.152, 6.57, 2.47), (64, 128): (0.217, 0.206, 7.12, 1.5), (256, 128): (0.217, 0.154, 7.57, 1.14)}, ('hopper_short_forward', 64): {(64, 64): (0.276, 0.147, 6.64, 2.47), (64, 128): (0.251, 0.257, 6.99, 1.67)}, ('hopper_short_forward', 128): {(64, 64): (0.408, 0.694, 6.09, 1.77), (64, 128): (0.368, 0.963, 6.0, 1.52)}, ('hopper_short_forward', 256): {(64, 64): (0.623, 1.33, 6.23, 1.59)}}.items()}
_FLOAT32 = 12.0
# Bytes that each SM moves in a microsecond, what a kernel that joins parts takes besides, and for each part.
K = dict(bytes=21_000.0, join=2.0, part=0.1, joined=1.0, sums=10.0, tail=0.5, causal=0.2, norm=4.0, blend=0.5, long=0.5)


def _rates(tiling: Tiling, width: int) -> Rates:
    """A tile that was not measured takes the figures of the nearest that was."""
    width = max(32, width)
    RATES.setdefault((tiling.kernel, width), RATES.get(('hopper_short_q_backward', width)))
    if not tiling.on_hopper:
        products = {"portable_forward": 2, "portable_dq": 3, "portable_dkdv": 5}[tiling.kernel]
        return Rates(products * (0.09 + width / 1200), 0.5 + width / 128, 6.0, 1.0)
    tiles = RATES[tiling.kernel, min(width, 256)]
    rates = tiles[min(tiles, key=lambda tile: (abs(tile[1] - tiling.keys), abs(tile[0] - tiling.rows)))]
    return rates._replace(block=rates.block * 2.8) if width > 256 else rates


def _typical(problem: Problem, size: int, hint: int | None) -> int:
    """The length of a sequence that weighs in the total time."""
    if not problem.packed:
        return size
    return min(size, hint) if hint else cdiv(size, max(1, problem.sequences))


def _reaches(problem: Problem, own: int, other: int, block: int, by_keys: bool) -> list[float]:
    """How much of the `other` axis some tiles along the `own` one visit."""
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


def _blend(*times: float) -> float:
    """The largest, and more where they are close and cannot wholly overlap."""
    return math.pow(sum(time ** K["norm"] for time in times), 1 / K["norm"])


def duration(problem: Problem, card: Card, tiling: Tiling, width: int, v_width: int) -> float:
    """The tiling's kernel, and the one that joins its parts."""
    options, forward, by_keys = problem.options, tiling.kernel.endswith("forward"), tiling.by_keys
    rows = _typical(problem, problem.q_size, options.max_seqlen_q)
    keys = _typical(problem, problem.kv_size, options.max_seqlen_k)
    own, other = (keys, rows) if by_keys else (rows, keys)
    block, step = (tiling.keys, tiling.rows) if by_keys else (tiling.rows, tiling.keys)
    heads, group = (problem.kv_heads, problem.heads // problem.kv_heads) if by_keys else (problem.heads, 1)
    items = max(1, problem.sequences * heads * cdiv(own, block) * tiling.splits)

    # Lengths on the device are unknown. They are taken to lie between a half and the whole.
    ragged = problem.packed or problem.has("q_lengths", "kv_lengths")
    share, parts = 0.75 if ragged else 1, tiling.splits // tiling.teams
    steps = [math.ceil(reach / step) for reach in _reaches(problem, own, other, block, by_keys)]
    usual = max(sum(steps) / len(steps) * share + 0.125 * ragged, 1) / parts * group / tiling.teams
    most = cdiv(max(steps), parts) * group / tiling.teams

    # The last tile's strips may be empty, and then cost less.
    rates, short = _rates(tiling, max(width, v_width)), tiling.short
    strips = block / 64
    if not by_keys and tiling.kernel != "hopper_short_q_backward":
        strips = max(1, cdiv(own, 64)) / max(1, cdiv(own, block))
    block_time = rates.block * (_FLOAT32 if problem.dtype == torch.float32 else 1) * step / 64
    rounds = cdiv(items, card.sms)
    together = min(rounds, tiling.residents)
    groups = together if short else strips
    pace = strips * math.hypot(groups, rates.crowd) / groups
    usual, most = (pace * (rates.strip + count * block_time) for count in (usual, most))
    if items <= card.sms * tiling.residents:  # all start at once, and those on an SM even each other out
        time = rounds * (usual + (most - usual) / together ** K["blend"])
    elif ragged or len(set(steps)) > 1:  # the longest start first if their place is known
        straggler = (K["tail"] if ragged else K["causal"]) * usual * together
        time = max(most * together ** K["long"], items / card.sms * usual + straggler)
    else:
        time = rounds * (usual + most) / 2

    bandwidth, columns = K["bytes"] * card.sms, (problem.dim + problem.v_dim) * problem.dtype.itemsize
    of_rows, of_keys = (problem.sequences * n * columns for n in (problem.heads * rows, problem.kv_heads * keys))
    moved = of_rows * (1 if forward else 2) + of_keys * (share + (not forward and not tiling.kernel.endswith("dq")))
    if tiling.kernel.endswith("dq"):
        moved -= of_rows / 2
    time = rates.launch + _blend(time, moved / bandwidth)
    if tiling.kernel == "hopper_backward":  # it clears dQ's sums, reads them back and rounds them
        time += K["sums"] * problem.sequences * problem.heads * rows * width / bandwidth
    if tiling.splits == 1:
        return time
    values = problem.sequences * heads * own * (width + v_width if by_keys else v_width if forward else width)
    return time + K["join"] + tiling.splits * K["part"] + values * (8 * tiling.splits * K["joined"] + K.get("fixed", 0)) / bandwidth
