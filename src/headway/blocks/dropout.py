"""Dropout of the weights. `at` is a tile's `Place`, so this serves every kernel, whichever way round its tiles are."""

import triton
import triton.language as tl

# For the hash that `headway.call.dropout` describes: two multipliers, and odd steps that spread indices over 32 bits.
FIRST, SECOND = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
ROW_STEP, KEY_STEP = tl.constexpr(0x85EBCA6B), tl.constexpr(0x9E3779B1)
# A stream's multiplier to the powers 1, 2, 4 and so on, and the bits of an index that place a weight in its stream.
POWERS, DRAW_BITS = tl.constexpr(tuple(pow(0x93D765DD, 2**i, 2**32) for i in range(6))), tl.constexpr(0x38)


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * FIRST
    x = (x ^ x >> 15) * SECOND
    return x ^ x >> 16


@triton.jit
def _leap(indices, LOWEST: tl.constexpr):
    """The multiplier's power for the indices' `DRAW_BITS`."""
    power = (indices * 0 + 1).to(tl.uint32)
    for i in tl.static_range(3):
        power = tl.where(indices & 8 << i != 0, power * POWERS[LOWEST + i], power)
    return power


@triton.jit
def kept(at, score_args):
    """Which of a tile's weights dropout keeps. Tiles start on multiples of their size, so each thread of a tensor
    core's layout holds a few streams, and has one product by a constant to do for each weight."""
    seed = tl.load(score_args.seed)
    salt = _mix(_mix((seed >> 32).to(tl.uint32)) ^ seed.to(tl.uint32))
    salt = _mix(_mix(salt ^ tl.cast(at.work.sequence, tl.uint32) * KEY_STEP) ^ tl.cast(at.head, tl.uint32) * KEY_STEP)
    rows = at.rows.to(tl.uint32)
    keys = (at.first_key & -(at.steps.shape[0] * at.steps.shape[1]) | at.steps).to(tl.uint32)
    streams = _mix(_mix(salt ^ (rows | DRAW_BITS) * ROW_STEP) ^ (keys | DRAW_BITS) * KEY_STEP) | 1
    if at.rows.shape[0] == 1:
        draws = streams * _leap(keys, 0) * _leap(rows, 3)
    else:
        draws = streams * _leap(rows, 3) * _leap(keys, 0)
    return draws >= score_args.threshold.to(tl.uint32) << 8


@triton.jit
def drop(p, at, score_args, F: tl.constexpr):
    """The weights that meet V. Their sums still need `score_args.boost`."""
    if F.dropout:
        p = tl.where(kept(at, score_args), p, 0.0)
    return p


@triton.jit
def drop_and_boost(x, at, score_args, F: tl.constexpr):
    """Dropout as the backward applies it, to the weights and to their gradients. One choice serves both."""
    if F.dropout:
        x *= tl.where(kept(at, score_args), score_args.boost, 0.0)
    return x


@triton.jit
def score_gradient(p, dp, delta, at, score_args, F: tl.constexpr):
    """dS, by the scores as they were modified."""
    return p * (drop_and_boost(dp, at, score_args, F) - delta)
