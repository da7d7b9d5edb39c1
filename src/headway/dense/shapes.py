"""The tiles that each dense kernel offers for a problem on a card. There are none where it cannot serve."""

import torch

from headway.call.custom.source import needs_small_tiles
from headway.call.problem import FP8, HALVES, Problem
from headway.dense.tilings import (
    DBIAS,
    DKDV,
    DQ,
    OUT,
    PLAIN,
    chunked_widths,
    forward_widths,
    in_two_chunks,
    square,
    tiles_bias,
    widths,
)
from headway.runtime.card import Card
from headway.runtime.launch import is_known_triton
from headway.runtime.sizes import padded

# Each has the numbers of a `Shape`: rows, keys, warps, stages and perhaps residents.
Shapes = list[tuple[int, ...]]


def plain_width(problem: Problem) -> int:
    """The width of 16-bit heads that pad to one width of up to 256. It is 0 for any others."""
    width, v_width = widths(problem, "hopper")
    return width if problem.dtype.itemsize == 2 and width == v_width <= 256 else 0


# By width, for plain calls. More groups hide more of the exponentials, and narrow tiles make less code.
_PLAIN_FORWARD: dict[int, Shapes] = {32: [(192, 128, 12, 3)], 64: [(256, 64, 16, 4)], 256: [(128, 64, 8, 2)]}
_PLAIN_FORWARD |= {128: [(128, 64, 8, 4), (128, 128, 8, 2)]}
_PLAIN_FORWARD |= {width: [(192, 64, 12, 4)] for width in (80, 96)}
_PLAIN_FORWARD |= {width: [(128, 64, 8, 3)] for width in (144, 160, 192)}
# Keys and residents. One slot each for K and V leaves room for more programs, which hide more than a second would.
_SHORT = {32: [(128, 4), (64, 6)], 64: [(128, 4), (64, 5)], 128: [(128, 2), (64, 4)], 256: [(64, 2)]}
_SHORT |= {width: [(64, 4)] for width in (80, 96)} | {144: [(128, 2)], 160: [(128, 2)], 192: [(64, 2)]}
# Rows, stages and residents, where there is a slot for every tile of keys.
_KEYS_STAY = {32: (512, 4, 5), 64: (256, 2, 4), 80: (256, 2, 3), 96: (256, 2, 3), 128: (256, 1, 3)}


def forward(problem: Problem, card: Card) -> Shapes:
    widest, fp8 = max(widths(problem, "hopper")), problem.dtype in FP8
    width, v_width = forward_widths(problem)
    if not fp8 and problem.given <= PLAIN and (width == v_width <= 256 or (width, v_width) == (192, 128)):
        return _PLAIN_FORWARD[256 if v_width == 192 else width]  # whose values leave no room for a third stage
    if widest == 512:  # two groups share 64 rows, and divide the output's columns
        return [(64, 64 if fp8 else 32, 8, 2)]
    keys, stages = (128 if widest <= 128 else 64), (4 if fp8 else 3 if widest <= 64 else 2)
    if (widest == 128 and problem.has("bias")) or (widest <= 128 and needs_small_tiles(problem) and not fp8):
        keys, stages = 64, 3
    # A tile must lie within a mask's block.
    groups = (
        (2, 3)
        if widest <= (128 if fp8 else 32) and not (problem.masked or problem.has("bias") or problem.custom)
        else (2,)
    )
    return [(64 * n, keys, 4 * n, stages) for n in groups]


def lean_forward(problem: Problem, card: Card) -> Shapes:
    """At the other widths the short kernel, or the one for long block ranges, is about as quick."""
    tall: Shapes = [(192, 64, 12, 3)] if max(chunked_widths(problem)) == 128 else []
    return [(128, 64, 8, 4), *tall] if plain_width(problem) == 128 else []


def dkdv(problem: Problem, card: Card) -> Shapes:
    """Heads of 512 fit no Hopper backward."""
    widest = max(widths(problem, "hopper"))
    if widest == 512 or problem.dtype in FP8:
        return []
    if widest == 256:
        width, v_width = chunked_widths(problem)
        return [(64, 128 if width + v_width <= 320 and problem.given <= PLAIN else 64, 8, 2)]
    hungry = problem.custom is not None or (widest == 64 and problem.has("alibi_slopes"))  # for registers
    return [(128 if widest <= 64 and not hungry else 64, 128, 8, 2 if tiles_bias(problem) else 3)]


def dq(problem: Problem, card: Card) -> Shapes:
    width, v_width = chunked_widths(problem)
    keys = 128 if width <= 64 else 64 if width + v_width <= 320 else 32
    return [(128, keys, warps, stages) for _, _, warps, stages in dkdv(problem, card)]


def backward(problem: Problem, card: Card) -> Shapes:
    widest = max(chunked_widths(problem))
    if widest > 128 or problem.dtype in FP8 or problem.options.mask_block == 64:
        return []
    if tiles_bias(problem):  # with more rows, dS would leave the bias no room
        return [(64, 128, 8, 2)]
    rows, plain = dkdv(problem, card)[0][0], problem.given <= PLAIN
    # At 128 a third stage costs registers, and the room for a second tile of V. Options and masks need those more.
    deep = (plain or widest < 128) if rows == 64 else (plain and widest == 32)
    return [(rows, 128, 8, 3 if deep else 2)]


def short_forward(problem: Problem, card: Card) -> Shapes:
    """Of masks it takes only chosen blocks."""
    width = plain_width(problem) * (not problem.masked or problem.options.mask_block is not None)
    held = width and forward_widths(problem)[0]
    shapes: Shapes = [(64, keys, 4, 1, residents) for keys, residents in _SHORT.get(held, ())]
    rows, stages, residents = _KEYS_STAY.get(held, (0, 0, 0))
    return [*shapes, (rows, 64, 4, stages, residents)] if rows and problem.kv_size <= 64 * stages else shapes


def _short_backward(problem: Problem, rows: int, keys: int) -> Shapes:
    """A whole axis stays on chip. A thread has room for 64 values of dQ, or of each of dK and dV."""
    width = plain_width(problem)
    fits = not problem.packed and 0 < max(rows, keys) * width <= 8192
    return [(rows, keys, 4, {32: 4, 64: 3}.get(width, 2), 2)] if fits else []


def few_rows(problem: Problem, card: Card) -> Shapes:
    return _short_backward(problem, max(64, padded(problem.q_size)), 64) if problem.heads == problem.kv_heads else []


def few_keys(problem: Problem, card: Card) -> Shapes:
    return _short_backward(problem, 64, max(64, padded(problem.kv_size)))


def float32(gives: frozenset[str], problem: Problem, card: Card) -> Shapes:
    """A value's three pieces take six bytes of shared memory."""
    step, stages = (32, 2) if widths(problem, "hopper")[0] == 128 else (64, 3)
    return [(step, 64, 8, stages) if gives == DKDV else (128 if gives == OUT else 64, step, 8, stages)]


def slabs(problem: Problem, card: Card) -> Shapes:
    wide = max(problem.dim, problem.v_dim) > 256 and problem.dtype in HALVES
    return [(128, 128, 8, 4 if card.roomy else 3)] if wide else []


def _suits_ampere(problem: Problem, card: Card) -> bool:
    """Hopper takes them for many tiny sequences with options, which would leave its own tiles three quarters empty.

    They copy whole pieces of 16 bytes. Gluon is experimental, so they wait for a Triton that we know.
    """
    tiny = max(problem.q_size, problem.kv_size) <= 64 and problem.sequences * problem.heads >= 8 * card.sms
    wanted = card.by_warps or (card.arch == 90 and tiny and not problem.given <= PLAIN)
    fits = problem.dtype in HALVES and max(problem.dim, problem.v_dim) <= 256 and not (problem.dim | problem.v_dim) % 8
    return wanted and fits and is_known_triton()


def ampere_forward(problem: Problem, card: Card) -> Shapes:
    """A warp with 32 rows reads half as much shared memory for a product. Two programs share an SM where they fit."""
    if not _suits_ampere(problem, card):
        return []
    width, v_width = in_two_chunks(problem.dim), in_two_chunks(problem.v_dim)
    widest = max(width, v_width)
    short = (64, 64, 4, 2 if widest <= 128 else 1, 4 if widest <= 32 else 2)
    if 2 * (192 * width + 64 * v_width) > card.shared_bytes - 2048:
        return [short]
    if widest > 128:
        tall: tuple[int, ...] = (128, 64, 8, 1)
    elif not problem.given <= PLAIN:  # options take registers
        tall = (128, 64 if widest <= 32 else 32, 4, 1, 2)
    elif widest < 128:
        tall = (128, 128 if widest <= 32 else 64, 4, 1, 2)
    elif card.roomy:  # the running maximum's rescaling needs the larger tile to repay it
        tall = (128, 32, 4, 2, 2) if problem.dtype == torch.bfloat16 else (128, 64, 4, 1, 2)
    else:
        tall = (128, 32, 4, 1, 2)
    return [short, tall] if problem.q_size <= 64 else [tall, short]


def ampere_backward(problem: Problem, card: Card) -> Shapes:
    """A thread has room for 160 values of dK and dV. More keys make fewer atomic adds, and two programs fewer waits."""
    if not _suits_ampere(problem, card):
        return []
    columns, plain = in_two_chunks(problem.dim) + in_two_chunks(problem.v_dim), problem.given <= PLAIN
    if columns > 320:
        return [(64, 64, 8, 1) if card.roomy else (32, 32, 4, 1)]
    if columns > 256:
        return [(32, 64, 4, 1, 2)]
    if columns > 192:
        return [(64, 128 if card.roomy and plain else 64, 8, 1)]
    short = (64, 64, 4, 1, 3 if columns <= 64 and problem.kv_size <= 64 else 2)
    if columns > 128 or not plain:
        return [short]
    long = (64 if columns <= 64 else 32, 128, 4, 1, 2)
    return [short, long] if problem.kv_size <= 64 else [long, short]


def dbias(problem: Problem, card: Card) -> Shapes:
    """TMA stores the gradient, whose rows must then be whole pieces of 16 bytes. No user's function may follow."""
    keys = 128 if max(problem.dim, problem.v_dim) <= 64 else 64
    fits = tiles_bias(problem) and problem.axes("bias")[3] % 8 == 0 and problem.custom is None
    return [(128, keys, 8, 2)] if fits else []


def portable(gives: frozenset[str], problem: Problem, card: Card) -> Shapes:
    """Large tiles that do not spill. `wgmma` leaves more registers than `mma.sync` does."""
    widest, wgmma = max(widths(problem, "triton")), card.arch == 90
    if widest > 256:
        forward, dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)
        if problem.dtype == torch.float32:
            forward = dq
        elif card.roomy:
            forward, dq, dkdv = (64, 32, 8, 2) if wgmma else (32, 32, 8, 2), (32, 32, 8, 1), (32, 16, 8, 2)
    elif problem.dtype == torch.float32 and widest == 256:  # products run on the FMA units, from registers
        forward, dq, dkdv = (32, 16, 8, 2), (32, 16, 8, 2), (16, 32, 8, 1)
        if not card.roomy:  # leave room for a bias
            dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1)
    elif problem.dtype == torch.float32 and wgmma:
        forward, dq, dkdv = (128, 64, 8, 1), (64, 32, 4, 1), (64, 32, 8, 1)
        if widest <= 64:
            forward, dq, dkdv = (128, 128 if problem.given <= PLAIN else 64, 8, 1), (128, 64, 8, 2), (64, 128, 8, 1)
    elif problem.dtype == torch.float32:
        forward, dq = ((64, 32, 4, 2), (64, 32, 4, 1)) if widest <= 64 else ((32, 32, 4, 1), (32, 32, 4, 1))
        dkdv = (32, 32, 4, 1)
    elif widest <= 64:
        forward, dq, dkdv = (64, 64, 4, 3), (64, 64, 4, 3), (32, 32, 4, 3)
        if wgmma:
            forward, dkdv = (forward, (32, 128, 4, 3)) if widest <= 32 else ((128, 64, 8, 3), (64, 64, 4, 3))
    elif widest <= 128:
        forward, dq, dkdv = (64, 32, 4, 3), (64, 32, 4, 3), (32, 64, 8, 2)
        if wgmma:
            forward, dq, dkdv = (64, 64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 2)
    else:
        forward, dq, dkdv = (64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)
    if card.by_warps and plain_width(problem) in (64, 128) and problem.given <= PLAIN:  # each row stays in one warp
        dq, dkdv = (128, 32, 4, 3), (32, 128, 4, 3) if widest == 64 else (64 if card.roomy else 32, 128, 8, 2)
    return [_within_blocks(problem, *{OUT: forward, DKDV: dkdv, DQ: dq, DBIAS: square(problem)}[gives])]


def _within_blocks(problem: Problem, rows: int, keys: int, warps: int, stages: int) -> tuple[int, ...]:
    halved = problem.options.mask_block == 64 and max(rows, keys) > 64
    return (min(rows, 64), min(keys, 64), 4, stages) if halved else (rows, keys, warps, stages)


def hopper_tangents(problem: Problem, card: Card) -> Shapes:
    width = plain_width(problem)
    return [(128, 64, 8, 2 if width == 128 else 4)] if 0 < width <= 128 and not problem.has("bias") else []


def tangents(problem: Problem, card: Card) -> Shapes:
    """Beside the forward's, it holds a second tile of each input, and a second sum for each output."""
    widest, wgmma = max(widths(problem, "triton")), card.arch == 90
    if problem.dtype == torch.float32:
        if widest > 256 and card.arch and card.shared_bytes < 200 * 1024:
            return []
        return [(32, 16, 8, 2) if widest <= 64 else (16, 16, 8, 1)]
    if widest <= 64:
        return [(64, 64 if wgmma else 32, 4, 2)]
    if widest <= 128:
        return [_within_blocks(problem, 128, 32 if wgmma else 16, 8, 2)]
    return [(32, 16, 8, 1) if widest <= 256 else (16, 16, 8, 1)]
