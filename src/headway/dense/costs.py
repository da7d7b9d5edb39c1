"""A model of a kernel's time, from the problem's shape and the card's SMs. It is in microseconds of an H100.

Only ratios between a problem's own tilings matter, so the same figures serve other cards.
"""

import math

import torch

from headway.dense.problem import Problem
from headway.dense.tilings import Tiling
from headway.device.card import Card
from headway.device.sizes import cdiv

# Scores that one SM gets through in a microsecond, by the head's width. These are the Hopper kernels' measured rates on
# long problems, and the last of each is extrapolated.
_FORWARD_RATE = {32: 19_500, 64: 16_300, 128: 12_300, 256: 5_600, 512: 2_000}
_BACKWARD_RATE = {32: 10_300, 64: 6_600, 128: 3_900, 256: 1_150, 512: 400}
_THREE_GROUPS = 1.2
# Other kernels' shares of those rates. The portable forward's and the Hopper kernels' were measured on an H100.
_SHARES = {"hopper_dkdv": 1.38, "hopper_dq": 1.9, "portable_forward": 0.7, "portable_dkdv": 0.6, "portable_dq": 1.5}
_FLOAT32 = 0.08
# What an item of 128 rows or keys takes besides its steps, and what a kernel takes to begin.
_FORWARD_ITEM, _BACKWARD_ITEM, _LAUNCH, _HOPPER_LAUNCH = 2.5, 2.0, 4.0, 2.0
_BYTES_FOR_EACH_SM = 23_000


def _typical(problem: Problem, size: int, hint: int | None) -> int:
    """The length of a sequence that weighs in the total time."""
    if not problem.packed:
        return size
    return min(size, hint) if hint else cdiv(size, max(1, problem.sequences))


def _reach(problem: Problem, own: int, other: int, block: int, by_keys: bool) -> tuple[float, float]:
    """How much of the `other` axis a tile of the `own` one visits: on average, and at most."""
    options, (rows, keys) = problem.options, (other, own) if by_keys else (own, other)
    offset = keys - rows if options.offset is None else options.offset
    low = -math.inf if options.left is None else offset - options.left
    high = math.inf if options.right is None else offset + options.right
    low, high = (-high, -low) if by_keys else (low, high)
    firsts = [max(0, own - block) * i / 8 for i in range(9)]
    reaches = [max(0.0, min(other, first + block + high) - max(0.0, first + low)) for first in firsts]
    return sum(reaches) / len(reaches), max(reaches)


def duration(problem: Problem, card: Card, tiling: Tiling, width: int, v_width: int) -> float:
    """The tiling's kernel, and the one that joins its parts."""
    options, forward, by_keys, splits = (
        problem.options,
        tiling.kernel.endswith("forward"),
        tiling.by_keys,
        tiling.splits,
    )
    rows, keys = (
        _typical(problem, *x) for x in ((problem.q_size, options.max_seqlen_q), (problem.kv_size, options.max_seqlen_k))
    )
    own, other, block, step = (
        (keys, rows, tiling.keys, tiling.rows) if by_keys else (rows, keys, tiling.rows, tiling.keys)
    )
    heads, group = (problem.kv_heads, problem.heads // problem.kv_heads) if by_keys else (problem.heads, 1)
    tiles = problem.sequences * heads * cdiv(own, block)

    rate: float = (_FORWARD_RATE if forward else _BACKWARD_RATE)[max(32, width, v_width)]
    rate *= _SHARES.get(tiling.kernel, _THREE_GROUPS if tiling.rows == 192 else 1)
    rate *= _FLOAT32 if problem.dtype == torch.float32 else 1
    overhead = (_FORWARD_ITEM if forward else _BACKWARD_ITEM) * block / 128
    if tiling.kernel == "portable_forward":  # programs that share an SM hide most of it, the more the smaller they are
        overhead *= min(1.0, width * step / 6000)
        rate *= 1 - width / 340 if step == 32 and width <= 64 else 1  # such narrow tiles rescale more often
    mean, most = _reach(problem, own, other, block, by_keys)
    # Lengths on the device are unknown. They are taken to lie between a half and the whole.
    ragged = problem.packed or problem.has("q_lengths" if by_keys else "kv_lengths")
    usual, longest = (
        overhead + math.ceil(reach / step / splits) * group * block * step / rate
        for reach in (mean * (0.75 if ragged else 1), most)
    )
    if usual == longest:
        time = cdiv(tiles * splits, card.sms) * longest
    else:  # the longest start first if their place is known, and else the last to start runs on alone
        time = max(longest, tiles * splits * usual / card.sms + ragged * (tiles * splits > card.sms) * usual / 2)

    bandwidth = _BYTES_FOR_EACH_SM * card.sms
    streamed = problem.sequences * (problem.heads if by_keys else problem.kv_heads) * most * (0.75 if ragged else 1)
    reading = streamed * (problem.dim + problem.v_dim) * problem.dtype.itemsize / bandwidth
    # The larger of the two, and more where they are close and cannot wholly overlap.
    time = math.pow(time**4 + reading**4, 0.25)
    time += _HOPPER_LAUNCH * tiling.on_hopper
    if tiling.kernel == "hopper_backward":  # it clears dQ's sums, reads them back and rounds them
        time += 10 * problem.sequences * problem.heads * rows * width / bandwidth
    if splits == 1:
        return time
    columns = width + v_width if by_keys else v_width if forward else width
    return time + _LAUNCH + splits / 8 + 2 * 4 * splits * problem.sequences * heads * own * columns / bandwidth
