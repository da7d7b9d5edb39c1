"""Turn a problem and its plan into kernel launches."""

import math
from typing import Any, NamedTuple

import torch

from headway.decode.latent.formats import BLOCK
from headway.decode.latent.kernels.append import append_tokens
from headway.decode.latent.kernels.arguments import (
    Batch,
    Cache,
    Items,
    List,
    Lists,
    Queries,
    Results,
    Rows,
    TokenResults,
)
from headway.decode.latent.kernels.portable import decode_portable
from headway.decode.latent.kernels.portable_merge import merge_portable
from headway.decode.latent.plan import Cut, Plan, page_and_row
from headway.decode.latent.problem import Appending, Listed, Problem
from headway.decode.latent.storage import Part, Storage
from headway.decode.paged.kernels.arguments import Table
from headway.decode.paged.kernels.items import FIELDS, list_items
from headway.dense.launch.hopper import bounded
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv

_NO_STAND_IN = Rows(Pointer(None, torch.uint8), 0, 0, 0)


class Form(NamedTuple):
    """What a decoding kernel is compiled for. `page_size` is 1 but under a table or a list.

    A `block` of values shares a scale, if that is not 0. Without a `stand_in`, each tile is checked for missing keys.
    """

    format: str
    addressing: str
    page_size: int
    latent: int
    rope: int
    native_fp8: bool
    block: int
    stand_in: bool


class Ending(NamedTuple):
    """How the kernels store their results: as `TokenResults`, if `by_token`."""

    by_token: bool
    sinks: bool
    keys_only: bool


def _rows(part: Part, dtype: torch.dtype | None = None) -> Rows:
    """Its offset and strides are known to be multiples of 16 bytes only if all of them are."""
    multiple = 16 // part.dtype.itemsize if part.aligned else 1
    pointer = Pointer(part.name, dtype or part.dtype, 16 if part.aligned else part.dtype.itemsize)
    return Rows(pointer, *(Long(n, multiple) for n in (part.offset, *part.strides, 0)[:3]))


def _cache(storage: Storage, split: int, stand_in: Rows = _NO_STAND_IN) -> Cache:
    dtype = None if storage.format == "plain" else torch.uint8
    latent, rope = (_rows(part, dtype) for part in storage.parts(split))
    if storage.scales is None:
        scales = Rows(Pointer(f"{storage.name}_scale" if dtype else None, torch.float32, 4), 0, 0, 0)
    else:
        scales = _rows(storage.scales if storage.token else storage.scales._replace(alignment=1), torch.uint8)
    return Cache(latent, rope, scales, storage.pages if storage.page_size else 0, stand_in)


def _programs(problem: Problem, plan: Plan) -> int:
    return plan.runs * -(-problem.rows // plan.cut.rows)


def scratch_size(problem: Problem, plan: Plan) -> int:
    """In values of q's dtype: the slots' output rows, each program's stand-in for a key, and two float32 a row."""
    return plan.slots * problem.rows * (problem.latent + 4) + _programs(problem, plan) * problem.rope


def items_size(problem: Problem) -> int:
    """In int32: a packed call's list of items."""
    return 0 if problem.bounds is None else problem.batch * FIELDS.value


def _queries(problem: Problem) -> Queries:
    # An axis of one element has stride 0 here, so this is the stride of whichever axis the rows run along.
    parts = (part._replace(strides=(part.strides[0], part.strides[2] or part.strides[1])) for part in problem.q)
    latent, rope = (_rows(part, torch.uint8 if problem.fp8_q else None) for part in parts)
    scales = problem.scale / math.log(2), (Pointer("q_descale", torch.float32, 4),) * problem.descaled
    return Queries(latent, rope, problem.queries, problem.heads, int(problem.causal), *scales)


def _sequences(problem: Problem, cut: Cut) -> Batch:
    assert problem.lengths is not None
    # Whatever the lengths hold, neither a key's number nor the batch's count of tiles may overflow.
    capacity = min(problem.capacity, 1 << 30, (1 << 30) // problem.batch * cut.keys)
    sizes = problem.lengths.shape[0], capacity, capacity + problem.queries
    lengths, places = Pointer("kv_lengths", problem.lengths.dtype, 4), problem.places
    if places is None:
        return Batch(lengths, Pointer(None, torch.int32), Long(0), Long(0), *sizes)
    stride = places.strides[0]
    entries = (sizes[0] - 1) * stride + math.prod(places.shape[1:])
    return Batch(lengths, Pointer("places", places.dtype, 4), Long(stride), Long(entries), *sizes)


def _list(listed: Listed) -> List:
    prefix, _, indices, given = listed
    counts = Pointer(None, torch.int32, 4) if given is None else Pointer(f"{prefix}counts", given.dtype, 4)
    slots = Pointer(f"{prefix}indices", torch.int32, 4)
    return List(slots, Long(indices.strides[0]), indices.shape[1], counts, int(given is not None))


def _batch(problem: Problem, cut: Cut) -> Batch | Items | Lists:
    if problem.lists:
        extra = _cache(problem.storages[1], problem.latent) if len(problem.lists) > 1 else ()
        return Lists(problem.batch, tuple(map(_list, problem.lists)), extra)
    sequences = _sequences(problem, cut)
    if problem.bounds is None:
        return sequences
    return Items(problem.batch, Pointer("items", torch.int32), problem.queries, int(problem.causal), sequences)


def _form(problem: Problem, plan: Plan, storage: Storage) -> Form:
    page_size = max(1, storage.page_size) if problem.addressing in ("table", "list") else 1
    block = storage.token.block if storage.token else BLOCK * (storage.format == "mxfp4")
    stand_in = problem.rope > 0 and not storage.token and not problem.lists and not plan.cut.boxes
    sizes = page_size, problem.latent, problem.rope
    return Form(storage.format, problem.addressing, *sizes, plan.native_fp8, block, stand_in)


def _boxes(problem: Problem, cut: Cut) -> tuple[Any, ...]:
    """TMA's descriptors of the cache's two parts, as 16-bit words, and the steps that they share."""
    if cut.boxes is None:
        return (), (), ()
    dtype, each = (torch.float16, 2) if cut.in_fp8 else (problem.dtype, 1)
    (latents, steps), (ropes, _) = (
        bounded(part.name, dtype, (*page_and_row(part, each), 0), (part.offset + width) // each, cut.keys, columns)
        for part, width, columns in zip(
            problem.storage.parts(512), (512, problem.rope), (128 * each, 64 // each), strict=True
        )
    )
    return latents, ropes, steps


def _listing(problem: Problem) -> tuple[Launch, ...]:
    """Of a packed call's items. Each token counts as one row there."""
    if problem.bounds is None:
        return ()
    bounds = Table(Pointer("cu_seqlens_q", problem.bounds.dtype, problem.bounds.dtype.itemsize), Long(1), Long(0))
    sizes = problem.bounds.shape[0] - 1, problem.tokens, 1, problem.queries, problem.batch
    args = (bounds, Pointer("items", torch.int32), *sizes)
    return (Launch(list_items, problem.device, (1,), args, num_stages=1),)


def decode_launches(problem: Problem, plan: Plan) -> tuple[Launch, ...]:
    """The listing of a packed call's items, the decoding kernel, and the merge."""
    storage, cut, device, sinks = problem.storage, plan.cut, problem.device, problem.sinks
    queries, batch = _queries(problem), _batch(problem, cut)
    programs, outputs = _programs(problem, plan), plan.slots * problem.rows * problem.latent
    stand_in = Rows(Pointer("parts", problem.dtype), Long(outputs, 8), Long(problem.rope, 8), 0)
    results: Results | TokenResults = Results(
        Pointer("out", problem.dtype),
        Pointer("lse", torch.float32),
        Pointer("parts", problem.dtype),
        Long(outputs + programs * problem.rope, 8),
        plan.slots - plan.runs,
    )
    ending = Ending(sinks is not None or cut.unit != "sequence", sinks is not None, problem.keys_only)
    if ending.by_token:
        logits = Pointer(None, torch.float32) if sinks is None else Pointer("sinks", sinks.dtype, sinks.dtype.itemsize)
        results = TokenResults(*results[:5], logits, problem.line, Long(problem.tokens * problem.heads))
    form, extra, *_ = *(_form(problem, plan, each) for each in problem.storages), None
    grid, args = (programs,), (queries, _cache(storage, problem.latent, stand_in), batch, results, plan.runs, form, cut)
    if plan.kernel == "portable":
        merge_grid = plan.runs, min(problem.rows, 8 * programs // plan.runs)
        merging = queries, batch, results, plan.runs, problem.latent, cut, ending
        merge = Launch(merge_portable, device, merge_grid, merging, num_stages=1)
        return *_listing(problem), Launch(decode_portable, device, grid, (*args, ending, extra), num_stages=2), merge
    # Gluon is imported only here, where `can_build` guards against a Triton that lacks it.
    from headway.decode.latent.kernels.merge import merge_hopper
    from headway.decode.latent.kernels.narrow import decode_narrow
    from headway.decode.latent.kernels.wide import decode_wide

    kernel, last = (
        (decode_narrow, (plan.pipeline,)) if plan.kernel == "narrow" else (decode_wide, (ending, *_boxes(problem, cut)))
    )
    joining = queries, batch, results, plan.runs, cut._replace(rows=0, in_fp8=False, boxes=None), ending, plan.room
    registers = 80 if ending.by_token else 56  # with 56, a program of the merge fits beside one of the narrow kernel
    merge_grid = plan.runs + plan.spare, cdiv(problem.rows, 16)
    merge = Launch(merge_hopper, device, merge_grid, joining, num_warps=8, maxnreg=registers, launch_pdl=True)
    return *_listing(problem), Launch(kernel, device, grid, (*args, *last), num_warps=4, maxnreg=plan.registers), merge


def append_launch(problem: Appending) -> Launch:
    storage = problem.storage
    latent, rope = (_rows(part) for part in problem.new)
    slots = Pointer("slots", problem.slots.dtype, 4)
    cache = _cache(storage, problem.latent)
    args = (cache, latent, rope, slots, storage.page_size)
    return Launch(
        append_tokens,
        problem.device,
        (problem.tokens,),
        (*args, problem.latent, problem.rope, storage.format),
        num_warps=2,
        debug=True,  # or Triton leaves the assertion out
        sanitize_overflow=False,
    )
