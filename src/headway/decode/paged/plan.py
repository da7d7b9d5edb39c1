"""From a problem and a card to tiles and a grid. The split itself is made on the device."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from headway.call.problem import HALVES
from headway.decode.paged.problem import Problem
from headway.runtime.card import Card, card_refusal
from headway.runtime.launch import is_known_triton
from headway.runtime.sizes import cdiv, even_runs, width_of

# Kernels count a sequence's keys, a KV head's rows and the programs in 32 bits.
MOST = 2**30


class Cut(NamedTuple):
    """A tile is `rows` by `keys`, and `stages` is the pipeline's depth. With `split`, programs share sequences.

    They then read `lanes` lengths at a time, to find their shares: more than once only if there are `many`.
    From sm_90 on, each launch may `overlap` the one before. A `quartered` score is four sums.
    `aligned` tiles begin at multiples of `keys`, so that a row meets the same tiles beside any other rows.
    With `halves`, an item that fills at most half of the rows is *light*, and its tiles have twice the keys.
    A kernel that `lists` finds a packed call's items itself, which spares a launch before it.
    """

    rows: int
    keys: int
    stages: int
    split: bool = False
    lanes: int = 32
    many: bool = False
    overlap: bool = False
    quartered: bool = False
    aligned: bool = False
    halves: bool = False
    lists: bool = False


class Plan(NamedTuple):
    """Each of the `strips` has at most so many `items`, and `runs` programs. An SM holds `resident` at once.

    A split has `split_rows` rows. A merging program reads `merge_rows` of them, from `merge_depth` splits at once.
    The kernel is the portable one, or `on_ampere` the one for `mma.sync`.
    """

    cut: Cut
    resident: int
    strips: int
    items: int
    runs: int
    split_rows: int
    merge_rows: int
    merge_depth: int
    native_fp8: bool
    on_ampere: bool = False


def refusal(problem: Problem, card: Card | None) -> str | None:
    """Why no kernel can serve the problem, or None."""
    if max(problem.capacity, problem.pages, problem.sequences, problem.entries * problem.heads * problem.q_size) > MOST:
        return "it takes at most 2 ** 30 keys in a sequence, pages in the cache, and rows in q"
    # A bfloat16 q is widened by its bits, which even the interpreter can do.
    q = [problem.dtype] * (problem.dtype != torch.bfloat16)
    return card_refusal(card, problem.device, (*q, problem.tensor("k_cache").dtype, problem.dtype_of("out")))


def most_rows(problem: Problem) -> int:
    """How many rows a KV head is likely to have in one sequence. With no hint, every sequence has at least a query."""
    if problem.batch_invariant:  # one tile for all calls, which must suit prompts
        return MOST
    if not problem.packed:
        return problem.q_size * problem.group
    hint = problem.options.max_seqlen_q
    return max(1, problem.q_size - problem.sequences + 1 if hint is None else hint) * problem.group


def has_prompts(problem: Problem) -> bool:
    """Whether a KV head may have more rows in a sequence than the portable kernel serves at the speed of memory."""
    return most_rows(problem) > 32


def most_items(problem: Problem, rows: int) -> int:
    """Of a packed call, whatever its bounds. The tokens before the first and after the last make items too."""
    tokens, part_filled = problem.q_size, min(problem.q_size, problem.sequences + 2)
    return min((tokens * problem.group + (rows - 1) * part_filled) // rows, tokens * cdiv(problem.group, rows))


def _tiles(problem: Problem, card: Card) -> tuple[Cut, int]:
    """The tiles, and how many programs an SM holds. Two keep enough bytes in flight, and hide each other's waits."""
    count, k, v = most_rows(problem), problem.tensor("k_cache"), problem.tensor("v_cache")
    width, v_width = width_of(problem.dim), width_of(problem.v_dim)
    exact = problem.dtype == torch.float32
    # The sums take a thread at most 64 registers. Float32 products use no tensor cores, and take many more.
    rows = 16 if exact else min(width_of(count), 64, 8192 // max(width, v_width))
    wgmma = rows == 64 and card.arch == 90
    key_bytes = (width + v_width) * (4 if exact else k.dtype.itemsize)
    tile_bytes = 32 << 10 if card.roomy else 16 << 10
    most = min(128, tile_bytes // key_bytes, (4096 if wgmma else 2048) // rows)
    keys = max(16, 1 << most.bit_length() - 1)

    def shared_bytes(buffers: int, quartered: bool) -> int:
        """Tiles of K and V, q, the weights, page ids and K's quarters. The driver keeps 1 KB more for each program."""
        operands = (rows * (width + keys * (not wgmma)) + quartered * keys * width) * (4 if exact else 2)
        return (buffers + wgmma) * keys * key_bytes + operands + 8 * keys + 1024

    quartered = exact and width >= 64 and shared_bytes(1, True) + 1024 <= card.shared_bytes
    if not (k.in_vectors and v.in_vectors):  # each value takes a register for its address
        return Cut(16, 16, 1, quartered=quartered), 2
    buffers = 2 if shared_bytes(2, quartered) + 1024 <= card.shared_bytes else 1
    # Triton divides the stages equally between the page ids and the tiles that they lead to.
    stages = 1 + buffers * (2 if problem.has("block_table") else 1)
    resident = 2 if 2 * shared_bytes(buffers, quartered) <= card.shared_bytes + 1024 else 1
    return Cut(rows, keys, stages, quartered=quartered), resident


def _by_warps(problem: Problem, card: Card) -> tuple[Cut, int] | None:
    """The same for the kernel for `mma.sync`, if that serves. Hopper takes it only for decodes.

    Narrow heads have too many scores for every warp to weigh them all, as it does for decodes.
    """
    tensors, width = [problem.tensor(name) for name in ("q", "k_cache", "v_cache")], width_of(problem.dim)
    decodes = most_rows(problem) <= 16 and width >= 128 and (card.by_warps or card.arch == 90)
    if not (is_known_triton() and (decodes or (card.by_warps and has_prompts(problem)))):
        return None
    if problem.dtype not in HALVES or not all(x.dtype == problem.dtype and x.in_vectors for x in tensors):
        return None
    if problem.has("draft_mask", "q_descale", "k_descale", "v_descale"):
        return None
    if width != width_of(problem.v_dim) or not 32 <= width <= 256:
        return None
    if decodes:  # each warp needs eight keys
        keys = max(32, (8192 if card.roomy else 4096) // width)
        resident = 2 if card.roomy or width < 256 else 1
        return Cut(16, keys, 3 if card.shared_bytes > 200 << 10 else 2), resident
    if width <= 64:
        return Cut(128, 64, 2, halves=True), 2
    if width == 128 and 64 < most_rows(problem) <= 128:  # as two tiles, drafts would read their keys twice
        return Cut(128, 64 if card.roomy else 32, 3), 1
    if width == 128:  # the tiles are the largest of which two programs fit
        return Cut(64, 64 if card.roomy else 32, 2), 2
    return Cut(64, 16, 2), 2 if card.roomy else 1


def _is_swamped(problem: Problem, cut: Cut, slots: int) -> bool:
    """Whether the longest prompt alone gives each program several times the work of the longest item."""
    queries = min(problem.q_size, problem.options.max_seqlen_q or 0) if problem.packed else problem.q_size
    left = problem.options.left
    keys = min(queries // 2, problem.capacity if left is None else left)
    return queries * problem.heads // cut.rows * keys >= 4 * slots * problem.capacity


def _splits(programs: int, slots: int, longest: int) -> bool:
    """Whether to pay for a merge, where whole sequences of up to `longest` tiles would make so many `programs`.

    It takes about as long as a few tiles. Short sequences that fill the card gain less than that from sharing.
    """
    fills = programs >= 0.9 * slots * -(-programs // slots)
    return longest > (16 if fills else 2)


def plan_for(problem: Problem, card: Card) -> Plan:
    of_ampere = _by_warps(problem, card)
    cut, resident = of_ampere or _tiles(problem, card)
    count, slots, longest = problem.q_size * problem.group, card.sms * resident, cdiv(problem.capacity, cut.keys)
    strips, items = problem.kv_heads * cdiv(count, cut.rows), problem.sequences
    if problem.packed:
        strips, items = problem.kv_heads, most_items(problem, cut.rows)
    if items * longest * strips <= 8 * slots:  # so few tiles gain more from having half the splits
        slots = card.sms
    runs = 1 if problem.batch_invariant else min(slots // strips, items * longest)
    split = runs > 1 and items * longest <= MOST and _splits(items * strips, slots, longest)
    split = split and not (of_ampere and _is_swamped(problem, cut, slots))
    runs = even_runs(runs, items) if split else items
    # A merging thread reads up to 32 values at once: from many splits of a row if sequences are few, else from several
    # rows. More pieces of narrow heads would spill.
    pieces = 4096 // max(128, width_of(problem.v_dim))
    depth = min(pieces, 32 if runs > 8 * items else 8 if most_rows(problem) <= 4 else 4)
    merging = min(cut.rows, count), min(cut.rows, pieces // depth), depth
    cut = cut._replace(split=split, overlap=card.arch >= 90, aligned=problem.batch_invariant or bool(of_ampere))
    # Each program then reads all the bounds, which repays only where there are few programs and few items.
    cut = cut._replace(lists=problem.packed and split and not has_prompts(problem))
    if split and items > cut.lanes:  # else the lengths fit one warp, and their sums need no barrier
        cut = cut._replace(lanes=128, many=True)
    return Plan(cut, resident, strips, items, runs, *merging, card.arch >= 89, of_ampere is not None)


def other_sizes(problem: Problem) -> Iterator[Problem]:
    """Between them, these need every kernel that any batch, number of queries and width of table can."""
    for batch, queries, capacity in itertools.product((1, 2, 8, 33, 2048), [2**n for n in range(9)], (1, 2**20)):
        sizes = (1, batch * queries) if problem.packed else (batch, queries)
        options = problem.options._replace(max_seqlen_q=queries)
        yield problem._replace(entries=sizes[0], q_size=sizes[1], sequences=batch, kv_size=capacity, options=options)
