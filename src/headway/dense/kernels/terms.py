"""How options change a score or a weight. It creates no tensor, and so serves every kernel, either way round."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.device.softmax import soft_cap

# For the hash that `headway.dense.dropout` describes: two multipliers, and odd steps that spread indices over 32 bits.
FIRST, SECOND = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
ROW_STEP, KEY_STEP = tl.constexpr(0x85EBCA6B), tl.constexpr(0x9E3779B1)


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
    """A tile of one query head. Its keys are `first_key + steps`, and `rows` and `steps` each broadcast against it."""

    work: Any
    head: Any
    rows: Any
    first_key: Any
    steps: Any


@triton.jit
def entry_of(table, sequence, head, row):
    return table.base + sequence * table.sequence + head * table.head + row * table.row


@triton.jit
def descale(terms, work, kv_head, WHICH: tl.constexpr):
    table, given = terms.descales[WHICH]
    return tl.load(entry_of(table, work.sequence, kv_head, 0), (given != 0) & (work.q.length > 0), 1.0)


@triton.jit
def _add_bias(s, at, terms, EDGE: tl.constexpr, F: tl.constexpr):
    keys, inside = at.first_key + at.steps, at.rows < at.work.q.length
    if EDGE:
        inside &= keys < at.work.kv.length
    line = entry_of(terms.bias, at.work.sequence, at.head, at.rows)
    bias = tl.load(line + (keys if F.bias_by_key else keys * terms.bias_key), inside, 0.0).to(tl.float32)
    return tl.where(bias <= terms.hiding_bias, float("-inf"), s + bias)


@triton.jit
def modify(s, at, terms, EDGE: tl.constexpr, F: tl.constexpr):
    """Cap and bias scaled scores. Also gives the cap's derivative. Only a tile on the `EDGE` may have hidden keys."""
    gain = 1.0
    if F.capped:
        s = soft_cap(s, terms.cap, terms.per_cap)
        gain = 1 - (s * terms.per_cap) * (s * terms.per_cap)
    if F.alibi:  # measured from the tile, distances are exact in float32 wherever they are short
        slope = tl.load(entry_of(terms.slopes, at.work.sequence, at.head, 0)).to(tl.float32)
        s -= slope * tl.abs((at.rows + at.work.offset - at.first_key).to(tl.float32) - at.steps.to(tl.float32))
    if F.bias:
        s = _add_bias(s, at, terms, EDGE, F)
    return s, gain


@triton.jit
def _stir(x):
    x = (x ^ x >> 16) * FIRST
    return (x ^ x >> 15) * SECOND


@triton.jit
def _mix(x):
    x = _stir(x)
    return x ^ x >> 16


@triton.jit
def kept(at, terms):
    """Which of a tile's weights dropout keeps."""
    seed = tl.load(terms.seed)
    salt = _mix(_mix((seed >> 32).to(tl.uint32)) ^ seed.to(tl.uint32))
    salt = _mix(_mix(salt ^ tl.cast(at.work.sequence, tl.uint32) * KEY_STEP) ^ tl.cast(at.head, tl.uint32) * KEY_STEP)
    of_row, of_key = _mix(salt ^ at.rows.to(tl.uint32) * ROW_STEP), (at.first_key + at.steps).to(tl.uint32) * KEY_STEP
    return _stir(of_row ^ of_key) >= terms.threshold.to(tl.uint32) << 8


@triton.jit
def drop(p, at, terms, F: tl.constexpr):
    """The weights that meet V. Their sums still need `terms.boost`."""
    if F.dropout:
        p = tl.where(kept(at, terms), p, 0.0)
    return p


@triton.jit
def score_gradient(p, dp, delta, at, terms, F: tl.constexpr):
    """dS, by the scores as they were modified."""
    if F.dropout:
        dp = drop(dp * terms.boost, at, terms, F)
    return p * (dp - delta)
