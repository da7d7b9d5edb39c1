"""How options change a score or a weight. It creates no tensor, and so serves every kernel, either way round."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.device.softmax import soft_cap

# For the hash that `headway.dense.dropout` describes: two multipliers, and odd steps that spread indices over 32 bits.
FIRST, SECOND = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
ROW_STEP, KEY_STEP = tl.constexpr(0x85EBCA6B), tl.constexpr(0x9E3779B1)
# A stream's multiplier to the powers 1, 2, 4 and so on, and the bits of an index that place a weight in its stream.
POWERS, DRAW_BITS = tl.constexpr(tuple(pow(0x93D765DD, 2**i, 2**32) for i in range(6))), tl.constexpr(0x38)


class Table(NamedTuple):
    """A tensor with an entry for each sequence, head and row. An axis that is broadcast has stride 0."""

    base: Any
    sequence: Any
    head: Any
    row: Any


class Terms(NamedTuple):
    """The arguments of the options. `Features` says which of them a kernel reads. With none, this is `()`."""

    q_limit: Any  # the rows that the mask and the bias cover
    kv_limit: Any
    scale: Any
    cap: Any
    per_cap: Any
    bias: Any
    bias_key: Any  # its stride along the keys
    hiding_bias: Any
    slopes: Any
    offset: Any  # of all positions, which `Batch` has only within `low` and `high`
    sinks: Any
    seed: Any
    threshold: Any
    boost: Any  # of the weights that dropout keeps
    descales: Any  # for q, k and v, a table and whether it was given
    blocks: Any  # the mask's table for the side that a program owns, with a line for each block
    ranges: Any
    labels: Any
    bits: Any


class Place(NamedTuple):
    """A tile of one query head. Its keys are `first_key + steps`, and `rows` and `steps` each broadcast against it.

    `bias` is its values, where they came in `bias_tiles`.
    """

    work: Any
    head: Any
    rows: Any
    first_key: Any
    steps: Any
    bias: Any


@triton.jit
def entry_of(table, sequence, head, row):
    return table.base + sequence * table.sequence + head * table.head + row * table.row


@triton.jit
def descale(terms, work, kv_head, WHICH: tl.constexpr):
    table, given = terms.descales[WHICH]
    return tl.load(entry_of(table, work.sequence, kv_head, 0), (given != 0) & (work.q.length > 0), 1.0)


@triton.jit
def _add_bias(s, at, terms, EDGE: tl.constexpr, F: tl.constexpr):
    if F.bias_tiles:
        bias = at.bias.to(tl.float32)
    else:
        keys, inside = at.first_key + at.steps, at.rows < at.work.q.length
        if EDGE:
            inside &= keys < at.work.kv.length
        line = entry_of(terms.bias, at.work.sequence, at.head, at.rows)
        bias = tl.load(line + (keys if F.bias_by_key else keys * terms.bias_key), inside, 0.0).to(tl.float32)
    s = tl.fma(s, terms.scale, bias) if F.bias_scales else s + bias
    return tl.where(bias <= terms.hiding_bias, float("-inf"), s) if F.short_bias else s


@triton.jit
def modify(s, at, terms, EDGE: tl.constexpr, F: tl.constexpr):
    """Cap and bias scaled scores. Also gives the cap's derivative. Only a tile on the `EDGE` may have hidden keys."""
    gain = 1.0
    if F.capped:
        if F.native_tanh:
            tanh = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [s * terms.per_cap], tl.float32, True, 1
            )
            s = tanh * terms.cap
        else:
            s = soft_cap(s, terms.cap, terms.per_cap)
            tanh = s * terms.per_cap
        gain = 1 - tanh * tanh
    if F.alibi:  # measured from the tile, distances are exact in float32 wherever they are short
        slope = tl.load(entry_of(terms.slopes, at.work.sequence, at.head, 0)).to(tl.float32)
        s -= slope * tl.abs((at.rows + at.work.offset - at.first_key).to(tl.float32) - at.steps.to(tl.float32))
    if F.bias:
        s = _add_bias(s, at, terms, EDGE, F)
    return s, gain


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
def kept(at, terms):
    """Which of a tile's weights dropout keeps. Tiles start on multiples of their size, so each thread of a tensor
    core's layout holds a few streams, and has one product by a constant to do for each weight."""
    seed = tl.load(terms.seed)
    salt = _mix(_mix((seed >> 32).to(tl.uint32)) ^ seed.to(tl.uint32))
    salt = _mix(_mix(salt ^ tl.cast(at.work.sequence, tl.uint32) * KEY_STEP) ^ tl.cast(at.head, tl.uint32) * KEY_STEP)
    rows, keys = (
        at.rows.to(tl.uint32),
        (at.first_key & -(at.steps.shape[0] * at.steps.shape[1]) | at.steps).to(tl.uint32),
    )
    streams = _mix(_mix(salt ^ (rows | DRAW_BITS) * ROW_STEP) ^ (keys | DRAW_BITS) * KEY_STEP) | 1
    if at.rows.shape[0] == 1:
        draws = streams * _leap(keys, 0) * _leap(rows, 3)
    else:
        draws = streams * _leap(rows, 3) * _leap(keys, 0)
    return draws >= terms.threshold.to(tl.uint32) << 8


@triton.jit
def drop(p, at, terms, F: tl.constexpr):
    """The weights that meet V. Their sums still need `terms.boost`."""
    if F.dropout:
        p = tl.where(kept(at, terms), p, 0.0)
    return p


@triton.jit
def drop_and_boost(x, at, terms, F: tl.constexpr):
    """Dropout as the backward applies it, to the weights and to their gradients. One choice serves both."""
    if F.dropout:
        x *= tl.where(kept(at, terms), terms.boost, 0.0)
    return x


@triton.jit
def score_gradient(p, dp, delta, at, terms, F: tl.constexpr):
    """dS, by the scores as they were modified."""
    return p * (drop_and_boost(dp, at, terms, F) - delta)
