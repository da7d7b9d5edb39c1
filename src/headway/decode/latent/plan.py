"""From a problem and a card to a kernel, its tiles and its grid. The split itself is made on the device."""

import dataclasses
import math
from typing import NamedTuple

import torch

from headway.decode.latent.problem import Appending, Problem
from headway.decode.latent.storage import Part, Storage
from headway.runtime.card import Card
from headway.runtime.sizes import even_runs

KERNELS = ("hopper", "triton")
HOPPER_WIDTHS, PORTABLE_ROWS, WIDE_ROWS = (512, 64), 16, 64
NO_BFLOAT16 = "Triton's interpreter cannot compute in bfloat16"


class Cut(NamedTuple):
    """A tile is `rows` query rows by `keys` keys.

    With `splits` 0, the runs share the batch's tiles equally, and a program reads `lanes` lengths at a time: more than
    once only if there are `many`. Otherwise each sequence has `splits` runs to itself, of at least `least_tiles` tiles.
    What counts as a sequence is the `unit`: a "sequence", an "item" of a packed call, or a token with its "lists".
    The wide kernel takes q as fp8 if it is `in_fp8`. For any other plan, such a q is widened first. It loads by TMA
    if its tiles are `boxes`. Their keys are then read by one program "alone", are "shared" by several tiles of rows,
    or, for items, may be "either".
    """

    rows: int
    keys: int
    lanes: int = 64
    many: bool = False
    splits: int = 0
    least_tiles: int = 0
    unit: str = "sequence"
    in_fp8: bool = False
    boxes: str | None = None


class Pipeline(NamedTuple):
    """The narrow kernel's rings, of key tiles and of segments, and the registers of a scoring and a summing thread.

    With `once`, the scorers leave the values that they unpack in shared memory.
    """

    stages: int
    segments: int
    score_registers: int
    value_registers: int
    once: bool = False


class Plan(NamedTuple):
    """`kernel` is "narrow" or "wide" (Hopper), or "portable". `registers` is the mean over a program's threads.

    They may leave `room` on the SM for a program of the merge. That launch then begins with `spare` programs.
    """

    kernel: str
    cut: Cut
    runs: int
    registers: int = 255
    pipeline: Pipeline | None = None
    native_fp8: bool = False
    room: bool = False
    spare: int = 0

    @property
    def slots(self) -> int:
        """A run leaves at most two splits: it may end one sequence, and begin another."""
        return self.runs if self.cut.splits else 2 * self.runs


def _power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def _no_card(device: torch.device) -> str:
    return f"the tensors are on {device}, and it needs an NVIDIA GPU or TRITON_INTERPRET=1"


def _strided(storage: Storage, split: int) -> str | None:
    parts = [part for part in (*storage.parts(split), storage.scales) if part]
    if not all(part.unit_stride for part in parts):
        return f"the last axis of {storage.name} and of {storage.name}_scale must be contiguous"
    if storage.token and not all(part.begins_on(4) for part in parts):
        return f"every row of {storage.name} must begin on a multiple of 4 bytes"
    return None


def _beyond_hopper(problem: Problem) -> str | None:
    """What the call has that only the portable kernel takes."""
    if len(problem.lists) > 1:
        return "extra"
    if problem.bounds and problem.batch_invariant:  # a token alone may take another kernel
        return "cu_seqlens_q with batch_invariant"
    format = problem.storage.format
    return f"cache in the {format} format" if problem.storage.token and format != "fp8_blocks" else None


def _unread(problem: Problem, storage: Storage, backend: str) -> str | None:
    """Why the back end cannot read this cache, or None."""
    widths, parts = f"got v_dim {problem.latent} and a rotary width of {problem.rope}", storage.parts(problem.latent)
    if backend == "hopper" and (problem.latent, problem.rope or 64) != HOPPER_WIDTHS:
        return f"it needs v_dim 512, and a rotary width of 64 or none, {widths}"
    least = 32 if storage.format == "mxfp4" else 16
    sizes = (problem.latent, 512), (problem.rope or least, 128)
    if not all(_power_of_two(n) and least <= n <= most for n, most in sizes):
        return f"it needs powers of two from {least}, up to 512 for v_dim and 128 for any rotary width, {widths}"
    if storage.token and problem.latent != 512:
        return f"it needs v_dim 512 in the {storage.format} format, {widths}"
    if backend == "hopper" and not all(part.aligned for part in parts):
        return "every row of cache must be contiguous, and begin on a multiple of 16 bytes"
    if any(stride >> 32 for part in (*parts, storage.scales) if part for stride in part.strides):
        return f"the strides of {storage.name} and of {storage.name}_scale must be under 2 ** 32 elements"
    return _strided(storage, problem.latent)


def refusal(problem: Problem, card: Card | None, backend: str) -> str | None:
    """Why a kernel back end cannot serve the problem, or None."""
    if backend == "hopper" and (name := _beyond_hopper(problem)):
        return f"it takes no {name}"
    if card is None:
        return _no_card(problem.device)
    if backend == "hopper" and card.arch != 90:
        return "it needs a Hopper GPU (sm_90)"
    if 0 < card.arch < 80:
        return f"it needs sm_80 or later, and this GPU is sm_{card.arch}"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"q must be bfloat16 or float16, got {problem.dtype}"
    if card.arch == 0 and problem.dtype == torch.bfloat16:
        return NO_BFLOAT16
    if problem.lists and max(problem.capacity, problem.batch * (problem.capacity // 16 + 2)) >> 30:
        return "indices must have under 2 ** 30 entries for a token, and about 2 ** 34 in all"
    return next(filter(None, (_unread(problem, storage, backend) for storage in problem.storages)), None)


def in_items(problem: Problem, backend: str) -> Problem:
    """A packed call as the kernel sees it: a batch of items, each with as many of a sequence's tokens as fill a tile.

    There is room for the most items that any bounds give. The tokens outside all sequences make items too.
    """
    if problem.bounds is None or problem.batch_invariant:
        return problem
    hint = problem.tokens if problem.max_queries is None else problem.max_queries
    each, segments = (
        max(1, min((WIDE_ROWS if backend == "hopper" else PORTABLE_ROWS) // problem.heads, hint)),
        problem.bounds.shape[0] + 1,
    )
    items = min(problem.tokens, (problem.tokens + segments * (each - 1)) // each)
    return dataclasses.replace(problem, batch=items, queries=each)


def page_and_row(part: Part, each: int) -> tuple[int, int]:
    """The strides of a cache's pages and rows, in words of `each` values. In a packed cache they are the same."""
    return part.strides[0] // each, part.strides[-1] // each


def _has_boxes(problem: Problem) -> bool:
    """Whether each tile lies within one page, and one pair of coordinates finds it in both parts of the cache."""
    storage = problem.storage
    if problem.lists or (problem.addressing == "table" and storage.page_size % 64) or storage.pages == 0:
        return False
    (page, row), (rope_page, rope_row) = (page_and_row(part, 1) for part in storage.parts(problem.latent))
    if row == 0 or rope_row == 0 or page * rope_row != rope_page * row:
        return False
    return (storage.pages * page + (storage.page_size + 64) * row) // math.gcd(page, row) < 1 << 30


def _wide_cut(problem: Problem, unit: str) -> Cut:
    in_fp8 = problem.fp8_q and problem.output_only and problem.rope > 0  # the products are too coarse for the LSE
    cut = Cut(WIDE_ROWS, 64, unit=unit, in_fp8=in_fp8)
    if not (in_fp8 or problem.storage.format == "plain") or not _has_boxes(problem):
        return cut
    if in_fp8:  # whose ring is long enough for all cases
        return cut._replace(boxes="either")
    return cut._replace(boxes="shared" if problem.rows > WIDE_ROWS else "alone" if unit == "sequence" else "either")


def _kernel(problem: Problem, card: Card, backend: str) -> Plan:
    """The kernel and its tiles, with as many runs as the card holds programs."""
    quantised = problem.storage.format != "plain"
    unit = "lists" if problem.lists else "item" if problem.bounds else "sequence"
    if backend == "triton":
        # A second program on an SM hides the first one's waits, where shared memory holds both.
        resident = 2 if card.roomy else 1
        # Scaled tokens pass through shared memory three times, which for 32 keys takes up to 101 KB.
        tight = card.shared_bytes < resident * (102 << 10) and any(storage.token for storage in problem.storages)
        cut = Cut(PORTABLE_ROWS, 16 if tight else 32, unit=unit)
        return Plan("portable", cut, card.sms * resident, native_fp8=card.arch >= 89)
    if problem.rows > 32 or unit != "sequence" or problem.sinks or problem.storage.token or not problem.rope:
        return Plan("wide", _wide_cut(problem, unit), card.sms, 128)
    if problem.rows > 16:
        return Plan("narrow", Cut(32, 64), card.sms, 96, Pipeline(4 if quantised else 2, 1, 80, 128))
    if problem.storage.format == "mxfp4":
        return Plan("narrow", Cut(16, 64), card.sms, 80, Pipeline(3, 1, 88, 72, once=True), room=True)
    return Plan("narrow", Cut(16, 64), card.sms, 80, Pipeline(4 if quantised else 2, 2, 80, 80), room=True)


def _with_runs(plan: Plan, cut: Cut, runs: int, card: Card) -> Plan:
    """An idle SM holds four programs of the merge, and is given three before a busy one gets any. Sharing its loads,
    they would end last. So where idle SMs are few, those three are spare."""
    idle = card.sms - runs
    return plan._replace(cut=cut, runs=runs, spare=3 * idle if plan.room and 0 < idle < runs else 0)


def plan_decode(problem: Problem, card: Card, backend: str) -> Plan:
    """The tiles depend on neither the batch nor the lengths, which `batch_invariant` relies on."""
    plan = _kernel(problem, card, backend)
    cut = plan.cut
    if problem.batch_invariant:
        # At most 512 KB of splits for each sequence (up to 256 rows), and none for fewer than 512 keys.
        splits = max(2, min(16, 512 // problem.rows))
        return _with_runs(plan, cut._replace(splits=splits, least_tiles=512 // cut.keys), problem.batch * splits, card)
    if problem.batch > cut.lanes:
        cut = cut._replace(lanes=256, many=True)
    row_tiles = -(-problem.rows // cut.rows)
    most_tiles = problem.batch * max(1, -(-problem.capacity // cut.keys))
    return _with_runs(plan, cut, even_runs(max(1, min(plan.runs // row_tiles, most_tiles)), problem.batch), card)


def append_refusal(problem: Appending, card: Card | None) -> str | None:
    """Why the kernel cannot append these tokens, or None."""
    storage = problem.storage
    if card is None:
        return _no_card(problem.device)
    dtypes = (problem.dtype, storage.views[0].dtype)
    if torch.float64 in dtypes:
        return "it takes no float64"
    if card.arch == 0 and torch.bfloat16 in dtypes:
        return NO_BFLOAT16
    return _strided(storage, problem.latent)
