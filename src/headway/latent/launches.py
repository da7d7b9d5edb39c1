"""Turn a problem and its plan into kernel launches."""

import math
from typing import Any, NamedTuple

import torch

from headway.device.arguments import Long, Pointer
from headway.device.launch import Launch
from headway.latent.kernels.append import append_tokens
from headway.latent.kernels.arguments import Batch, Cache, CachePart, Queries, QueryPart, Results
from headway.latent.kernels.merge import merge_hopper
from headway.latent.kernels.narrow import decode_narrow
from headway.latent.kernels.portable import decode_portable
from headway.latent.kernels.portable_merge import merge_portable
from headway.latent.kernels.wide import decode_wide
from headway.latent.plan import Plan
from headway.latent.problem import Appending, Part, Problem, Storage


class Form(NamedTuple):
    """What a decoding kernel is compiled for. `page_size` is 1 but under a table."""

    format: str
    addressing: str
    page_size: int
    latent: int
    rope: int


class Knobs(NamedTuple):
    early: bool = True
    prefetch: int = 128
    double: bool = False
    direct: bool = True
    regs: int = 0
    guess: bool = True
    pdl: bool = True
    maxnreg: int = 0


def _typed(part: Part, strides: int, dtype: torch.dtype | None = None) -> list[Any]:
    """A part's pointer, offset and strides, known to be multiples of 16 bytes only if all of them are."""
    multiple = 16 // part.dtype.itemsize if part.aligned else 1
    pointer = Pointer(part.name, dtype or part.dtype, 16 if part.aligned else part.dtype.itemsize)
    return [pointer, *(Long(n, multiple) for n in (part.offset, *part.strides, 0)[: 1 + strides])]


def cache_argument(storage: Storage, split: int) -> Cache:
    dtype = None if storage.format == "plain" else torch.uint8
    latent, rope = (CachePart(*_typed(part, 2, dtype)) for part in storage.parts(split))
    if storage.scales is None:
        scales = CachePart(Pointer("cache_scale" if dtype else None, torch.float32, 4), 0, 0, 0)
    else:
        scales = CachePart(*_typed(storage.scales._replace(alignment=1), 2, torch.uint8))
    return Cache(latent, rope, scales, storage.pages)


def scratch_size(problem: Problem, plan: Plan) -> int:
    """In float32 values: an output row and an LSE for each row of each slot."""
    return plan.slots * problem.rows * (problem.latent + 1)


def decode_launches(problem: Problem, plan: Plan, X: Knobs = Knobs()) -> tuple[Launch, Launch]:
    """The decoding kernel and the merge. Their buffers are named as `mla_decode`'s arguments and results are."""
    storage, places, cut = problem.storage, problem.places, plan.cut
    latent, rope = (QueryPart(*_typed(part, 3)) for part in problem.q)
    queries = Queries(latent, rope, problem.queries, problem.heads, int(problem.causal), problem.scale / math.log(2))
    # Whatever the lengths hold, neither a key's number nor the batch's count of tiles may overflow.
    capacity = min(problem.capacity, 1 << 30, (1 << 30) // problem.batch * cut.keys)
    batch = Batch(
        Pointer("kv_lengths", problem.lengths.dtype, 4),
        Pointer("places" if places else None, places.dtype if places else torch.int32, 4),
        Long(places.strides[0] if places else 0),
        places.shape[-1] if places else 0,
        problem.batch,
        capacity,
    )
    results = Results(
        Pointer("out", problem.dtype),
        Pointer("lse", torch.float32),
        Pointer("parts", torch.float32),
        Long(plan.slots * problem.rows * problem.latent),
        plan.slots - plan.runs,
    )
    page_size = max(1, storage.page_size) if problem.addressing == "table" else 1
    form = Form(storage.format, problem.addressing, page_size, problem.latent, problem.rope)
    row_tiles = -(-problem.rows // cut.rows)
    grid = (plan.runs * row_tiles,)
    args = (queries, cache_argument(storage, problem.latent), batch, results, plan.runs, form, cut)
    if plan.kernel == "portable":
        decode = Launch(decode_portable, problem.device, grid, args, num_warps=plan.warps, num_stages=plan.stages)
        args = (queries, batch, results, problem.latent, cut)
        return decode, Launch(
            merge_portable,
            problem.device,
            (plan.runs, min(problem.rows, 8 * row_tiles)),
            args,
            num_warps=4,
            num_stages=1,
        )
    narrow = plan.kernel == "narrow"
    X = X._replace(regs=X.regs or ((152 if cut.rows == 16 else 232) if narrow else 96))
    maxnreg = X.maxnreg or (168 if narrow and cut.rows == 32 else 128)
    kernel = decode_narrow if narrow else decode_wide
    decode = Launch(kernel, problem.device, grid, (*args, X), num_warps=plan.warps, maxnreg=maxnreg)
    args = (queries, batch, results, cut._replace(rows=0))
    return decode, Launch(
        merge_hopper, problem.device, (plan.runs, 4 * row_tiles), args, num_warps=8, launch_pdl=X.pdl, maxnreg=64
    )


def append_launch(problem: Appending) -> Launch:
    storage = problem.storage
    latent, rope = (CachePart(*_typed(part, 2)) for part in problem.new)
    slots = Pointer("slots", problem.slots.dtype, 4)
    args = (cache_argument(storage, problem.latent), latent, rope, slots, storage.page_size)
    return Launch(
        append_tokens,
        problem.device,
        (problem.tokens,),
        (*args, problem.latent, problem.rope, storage.format),
        num_warps=2,
    )
