"""From a problem and a card to kernels and tiles, by a model of their time. Nothing here measures or compiles."""

import functools
import math
import re

import torch

from headway.call.arguments import BACKENDS
from headway.call.custom.program import parse
from headway.call.custom.source import needs_small_tiles
from headway.call.problem import FP8, HALVES, MAX_LENGTH, MAX_ROWS, Problem
from headway.call.stacking import always_stacks, may_stack, stacked
from headway.dense.kernels import KERNELS, Kernel, portable_bias_tiling, shapes_for
from headway.dense.plan.costs import duration, is_ragged, outgrows_l2
from headway.dense.plan.memory import splits_fit
from headway.dense.tilings import (
    DBIAS,
    DKDV,
    DQ,
    GRADIENTS,
    OUT,
    STACKED,
    Plan,
    Shape,
    Tiling,
    chunked_widths,
    forward_widths,
    in_two_chunks,
    over_bias,
    over_heads,
    tiles_bias,
    widths,
)
from headway.runtime.card import Card
from headway.runtime.sizes import cdiv

_MAX_SPLITS, _FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_IN_REMAINDER = 64, 4, 6, 16
# The model is rough, and a split or a second kernel costs memory or more to compile. So it must win by this factor.
_DOUBT = 1.02
# Stacked heads may compile two more kernels, and their copies' time is an estimate. Beyond so many queries, the empty
# part of each head's last tile is too small a share to repay those.
_STACKING_DOUBT, _FEW_QUERIES = 1.1, 512
# A tile of keys that visits at most so many rows is soon done, and would wait for the next one to load.
_SHORT_RANGE = 512
# SMs differ a little in speed. Beyond so many equal work tiles to each, that costs more than a dynamic schedule does.
_MANY_WAVES = 8
# A long packed sequence may come last. With so many heads together, there is work for the other SMs until it is done.
_PACKED_TAIL = 8


def _refusal(backend: str, problem: Problem, card: Card | None) -> str | None:
    """Why `backend` cannot serve the problem, if it cannot."""
    if backend == "reference":
        return None
    if card is None:
        hint = " (or TRITON_INTERPRET=1)" if backend == "triton" else ""
        return f"it needs an NVIDIA GPU{hint}, and q is on {problem.device}"
    where = f"this GPU is sm_{card.arch}" if card.arch else "this is Triton's interpreter"
    if backend == "hopper" and card.arch != 90:
        return f"it needs sm_90, and {where}"
    if 0 < card.arch < 80:
        return f"it needs sm_80 or later, and {where}"
    if problem.dtype == torch.float64:
        return f"it has no kernel for {problem.dtype}"
    if card.arch == 0 and problem.dtype == torch.bfloat16:
        return "Triton's interpreter cannot multiply bfloat16"
    dim = max(problem.dim, problem.v_dim)
    if backend == "hopper" and problem.dtype == torch.float32 and dim > 128:
        return "it has no kernel for float32 heads of over 128"
    if backend == "hopper" and problem.dtype in FP8 and not problem.options.output_only:
        return "its fp8 products are too coarse for the LSE, which this call returns"
    if backend == "hopper" and problem.dtype not in FP8 and problem.dtype_of("out") != problem.dtype:
        return "its output has q's dtype"
    if problem.dtype == torch.float32 and dim > 256 and card.arch > 0 and not card.roomy:
        return f"float32 heads of size {dim} do not fit this GPU's shared memory"
    spare = 128 * (problem.sequences + 2) * problem.packed  # each packed sequence may end in a partial tile
    q_size, kv_size = problem.q_size + spare, problem.kv_size + spare
    rows = problem.entries * max(problem.heads * q_size, problem.kv_heads * kv_size)
    if max(q_size, kv_size) > MAX_LENGTH or rows > MAX_ROWS:
        return f"it takes lengths up to {MAX_LENGTH}, and {MAX_ROWS} rows over all heads"
    return None


def _anchors(problem: Problem, kernel: Kernel) -> bool:
    """A user's function is steady if it ignores the positions."""
    steady = problem.custom is not None and not (parse(problem.custom.text)[0].positional or needs_small_tiles(problem))
    given = problem.given - {"score_mod"} if steady else problem.given
    if kernel.anchors is None or not given <= kernel.anchors or problem.has("mask", "mask_bits"):
        return False
    if problem.deterministic or (problem.max_score and not (kernel.keeps_maxima and problem.dtype == torch.bfloat16)):
        return False
    return problem.dtype in (HALVES if kernel.on_hopper else (torch.bfloat16,))  # the others cannot raise an anchor


def _folds(problem: Problem, kernel: Kernel, width: int, v_width: int) -> bool:
    """At other widths it gains nothing. At 64 it takes the room of the next tile of keys, which short ranges miss.

    A pinned plan compiles the same kernels at any length.
    """
    if kernel.folds is None or not problem.given <= kernel.folds or width != v_width:
        return False
    long = bool(problem.options.plan) or problem.q_size * problem.heads // problem.kv_heads > _SHORT_RANGE
    return width == 32 or (kernel.sums_dq and (width == 128 or (width == 64 and long)))


def _columns(problem: Problem, kernel: Kernel, shape: Shape) -> tuple[int, int]:
    """In which a Gluon kernel holds a head of q, and one of v. A backward of 64 keys divides its work by gradient."""
    if kernel.on_ampere:
        return in_two_chunks(problem.dim), in_two_chunks(problem.v_dim)
    if kernel.gives == OUT and (kernel.persistent or kernel.short):
        return forward_widths(problem)
    in_chunks = kernel.persistent and kernel.gives <= GRADIENTS and not (kernel.by_keys and shape.keys == 64)
    return chunked_widths(problem) if in_chunks else widths(problem, "hopper")


def whole_tiling(problem: Problem, card: Card, shape: Shape) -> Tiling:
    kernel = KERNELS[shape.kernel]
    if kernel.gives == DBIAS:
        each = over_bias(problem, shape)._replace(on_hopper=kernel.on_hopper, bias_tiles=kernel.on_hopper)
        return each._replace(programs=min(each.programs, card.sms), persistent=True) if kernel.persistent else each
    each = over_heads(problem, shape, kernel.by_keys)
    # Under a causal mask tiles differ in length. The tail has enough of them to outlast the longest, but its heads
    # must share L2, of which the backward needs more.
    tail = max(1, min(each.batch_heads, cdiv((2 if kernel.by_keys else 3) * card.sms, max(1, each.tiles))))
    width, v_width = _columns(problem, kernel, shape)
    each = each._replace(
        width=width,
        v_width=v_width,
        tail=min(each.batch_heads, _PACKED_TAIL) if problem.packed else 1 if problem.options.right is None else tail,
        anchored=_anchors(problem, kernel),
        by_keys=kernel.by_keys,
        bias_tiles=kernel.persistent and tiles_bias(problem),
        folded=_folds(problem, kernel, width, v_width),
        on_hopper=kernel.on_hopper,
        persistent=kernel.persistent,
        stacked=problem.period > 0,
    )
    return _split(problem, card, each, 1, 1)


def _split(problem: Problem, card: Card, whole: Tiling, splits: int, rounds: int, remainder: int = 0) -> Tiling:
    """The tiling with so many splits of each tile, or of those of a `remainder`, and the schedule that suits them."""
    kernel, options = KERNELS[whole.kernel], problem.options
    remainder *= splits > 1 and remainder < whole.tiles
    work_tiles = whole.batch_heads * (whole.tiles - remainder if remainder else whole.tiles * splits)
    teams = math.gcd(splits, problem.heads // problem.kv_heads) if whole.by_keys else 1
    uneven = rounds > 1 or options.left is not None or options.right is not None or problem.ragged
    waves = _MANY_WAVES if kernel.gives >= OUT and not uneven else 1  # the backward's counters cost nothing
    programs = min(work_tiles, card.sms) if kernel.persistent else work_tiles
    dynamic = kernel.persistent and work_tiles > card.sms * waves
    tiling = whole._replace(programs=programs, dynamic_schedule=dynamic, splits=splits, teams=teams, rounds=rounds)
    pairs = _pairs(problem, card, tiling)
    paired_heads = (tiling.batch_heads - tiling.tail) * (dynamic and pairs > 0)
    return tiling._replace(pairs=pairs, paired_heads=paired_heads, remainder=remainder)


def _pairs(problem: Problem, card: Card, tiling: Tiling) -> int:
    """Of a causal backward's tiles in each head, where the rows that all programs stream would crowd L2."""
    options, kernel = problem.options, KERNELS[tiling.kernel]
    if not (kernel.by_keys and kernel.persistent) or tiling.splits > 1 or options.right is None or problem.ragged:
        return 0
    row_bytes = 2 * (tiling.width + tiling.v_width) + 4 * tiling.width * kernel.sums_dq
    if card.sms * tiling.keys * problem.heads // problem.kv_heads * row_bytes < card.l2_bytes / 2:
        return 0
    reach = problem.q_size if options.left is None else min(problem.q_size, options.left + 1)
    return min(tiling.tiles, cdiv(reach, tiling.keys)) // 2


def _shapes(problem: Problem, card: Card, backend: str) -> list[Shape]:
    """Those that are weighed, and that `plan=` may name. The kernel for the bias's gradient has no rival."""
    return [shape for shape in shapes_for(problem, card, backend) if KERNELS[shape.kernel].gives != DBIAS]


def _takes_a_remainder(problem: Problem, whole: Tiling) -> bool:
    """Its rows must be the first of each head, in the results too."""
    return whole.persistent and not (problem.packed or whole.stacked)


def _remainders(problem: Problem, card: Card, whole: Tiling, most: int) -> list[tuple[int, int, int]]:
    """Ways to split only what whole waves leave over, in at `most` so many parts.

    Lengths leave the SMs half a tile apart, which half a wave of tiles fills. Under a band, the short tiles do that.
    """
    sloped = problem.options.left is not None or problem.options.right is not None
    if sloped or whole.work_tiles < card.sms or not _takes_a_remainder(problem, whole):
        return []
    left_over = whole.tiles - whole.work_tiles // card.sms * card.sms // whole.batch_heads
    remainder = cdiv(card.sms // 2, whole.batch_heads) if is_ragged(problem, whole.by_keys) else left_over
    if not 0 < remainder < whole.tiles:
        return []
    counts = {2, 3, 4, min(_MOST_IN_REMAINDER, card.sms // (remainder * whole.batch_heads))}
    return [(n, 1, remainder) for n in sorted(counts) if 1 < n <= most]


def _with_splits(problem: Problem, card: Card, shape: Shape) -> list[Tiling]:
    """The tiling whole, and in splits that each have a step or more, and leave the card a few waves of programs."""
    whole, room = whole_tiling(problem, card, shape), card.sms * shape.residents
    if not KERNELS[shape.kernel].splits:
        return [whole]
    group, steps = 1, problem.kv_size // shape.keys
    if whole.by_keys:
        group, steps = problem.heads // problem.kv_heads, cdiv(problem.q_size, shape.rows)
    counts = sorted({2, 3, 4, 6, 8, 16, 32, group, room // max(1, whole.work_tiles)})
    most = 12 * room // max(1, whole.work_tiles)
    ways = [(n, 1) for n in counts if 1 < n <= min(_MAX_SPLITS, most, steps * math.gcd(n, group))]
    if max(1, most) < group <= _MAX_SPLITS and outgrows_l2(problem, card, whole):  # where one head at a time fits
        ways.append((group, 1))
    if (
        whole.on_hopper and not whole.by_keys and problem.dtype != torch.float32
    ):  # the room for the portable kernels is not known
        # No split of the first round may outlast a program's fair share, and those of the last need a few steps.
        each = cdiv(room, 2 * max(1, whole.work_tiles))
        rounds = min(_MOST_ROUNDS, min(_MAX_SPLITS, 2 * most) // each, (steps // each).bit_length() - 2)
        ways += [(each * rounds, rounds)] * (rounds >= _FEWEST_ROUNDS)
    return [whole] + [_split(problem, card, whole, *way) for way in (*ways, *_remainders(problem, card, whole, steps))]


def _offers(problem: Problem, card: Card, backend: str, stack: bool) -> list[tuple[Problem, Shape]]:
    """Every shape with the problem that it serves: the call's own, and for a forward perhaps the stacked one too."""
    offers = [(problem, shape) for shape in _shapes(problem, card, backend)]
    if stack and may_stack(problem):
        problem = stacked(problem)
        offers += [(problem, shape) for shape in _shapes(problem, card, backend) if KERNELS[shape.kernel].gives == OUT]
    return offers


def _pinned(problem: Problem, card: Card, backend: str) -> list[Tiling]:
    """A name holds whatever the lengths, so one with stacked heads also serves a call that has none to stack."""
    if not problem.options.plan:
        return []
    offers, pinned = _offers(problem, card, backend, True), []
    known = {f"{x.kernel}:{x.rows}x{x.keys}{STACKED * (form.period > 0)}": (form, x) for form, x in offers}
    for name in problem.options.plan.split("+"):
        kernel = KERNELS.get(name.partition(":")[0])
        own = name.replace(f"{STACKED}/", "/") if kernel and kernel.gives == OUT and not may_stack(problem) else name
        match = re.fullmatch(r"(.*)/([0-9]{1,4})(?:x([1-8])|@([0-9]{1,9}))?", own)
        rounds = int((match and match[3]) or 1)
        if match is None or match[1] not in known or not 1 <= int(match[2]) * rounds <= _MAX_SPLITS:
            choices = ", ".join(f"{each}/N" for each in known)
            raise ValueError(f"plan names {name!r}. With N from 1 to {_MAX_SPLITS}, this call can take: {choices}")
        form, shape = known[match[1]]
        whole = whole_tiling(form, card, shape)
        if KERNELS[whole.kernel].in_slabs and int(match[2]) * rounds > 1:
            raise ValueError(f"plan names {name!r}, but that kernel takes no splits")
        if rounds > 1 and whole.by_keys:
            raise ValueError(f"plan names {name!r}, but only a kernel that splits the keys takes rounds")
        if match[4] and not _takes_a_remainder(form, whole):
            raise ValueError(
                f"plan names {name!r}, but a remainder needs a persistent kernel, neither packed nor stacked"
            )
        pinned.append(tiling := _split(form, card, whole, int(match[2]) * rounds, rounds, int(match[4] or 0)))
        if tiling.work_tiles * tiling.block > MAX_ROWS:
            raise ValueError(f"plan names {name!r}, whose parts would have more than {MAX_ROWS} rows")
    results = [result for tiling in pinned for result in KERNELS[tiling.kernel].gives]
    if len(set(results)) != len(results):
        raise ValueError(f"plan names two kernels for one job: {problem.options.plan!r}")
    return pinned


def _cost(problem: Problem, card: Card, backend: str, tiling: Tiling) -> float:
    return duration(problem, card, tiling, *widths(problem, backend)) * (_DOUBT if tiling.splits > 1 else 1)


def _weighed(problem: Problem, card: Card, backend: str, gives: frozenset[str]) -> list[Tiling]:
    """The tilings of the kernels that give just that. One that is made for the card has no rivals."""
    fitting = [shape for shape in _shapes(problem, card, backend) if KERNELS[shape.kernel].gives == gives]
    rank = max((KERNELS[shape.kernel].rank for shape in fitting), default=0)
    fitting = [shape for shape in fitting if KERNELS[shape.kernel].rank == rank][: 1 if rank == 2 else None]
    every = [tiling for shape in fitting for tiling in _with_splits(problem, card, shape)]
    return [tiling for tiling in every if splits_fit(problem, tiling, *widths(problem, backend))]


def _choose(problem: Problem, card: Card, backend: str, gives: frozenset[str]) -> tuple[Tiling, ...]:
    """The quickest, if there is any."""
    every = _weighed(problem, card, backend, gives)
    return (min(every, key=functools.partial(_cost, problem, card, backend)),) if every else ()


def _forward(problem: Problem, card: Card, backend: str) -> Tiling:
    """One query's heads stack with no copy."""
    (own,) = _choose(problem, card, backend, OUT)
    if problem.q_size > _FEW_QUERIES or not may_stack(problem):
        return own
    (other,) = _choose(form := stacked(problem), card, backend, OUT)
    repays = _cost(form, card, backend, other) * _STACKING_DOUBT < _cost(problem, card, backend, own)
    return other if repays or problem.q_size == 1 else own


@functools.lru_cache(1024)
def _quickest(problem: Problem, card: Card, backend: str) -> tuple[Tiling, ...]:
    """The forward's tiling, and then the backward's."""
    choose, cost = functools.partial(_choose, problem, card, backend), functools.partial(_cost, problem, card, backend)
    pinned = _pinned(problem, card, backend)
    out, dkdv, dq = (tuple(x for x in pinned if KERNELS[x.kernel].gives >= gives) for gives in (OUT, DKDV, DQ))
    backward = tuple(dict.fromkeys((dkdv or choose(DKDV)) + (dq or choose(DQ))))
    single = () if dkdv or dq else choose(GRADIENTS)
    if single and (KERNELS[single[0].kernel].rank == 2 or cost(*single) <= sum(map(cost, backward)) * _DOUBT):
        backward = single
    return (out or (_forward(problem, card, backend),)) + backward


def _rounded(problem: Problem) -> Problem:
    """A cache that grows brings a new length with every token, and weighing the tilings takes a millisecond."""
    unit = 64 if problem.kv_size <= 512 else 128
    keys, extras = cdiv(problem.kv_size, unit) * unit, dict(problem.extras)
    for name in extras.keys() & {"bias", "mask"}:
        shape, dtype, device = extras[name]
        if shape[-1:] == (problem.kv_size,) != (1,):
            extras[name] = (*shape[:-1], keys), dtype, device
    return problem._replace(kv_size=keys, extras=tuple(extras.items()))


def _bias_tiling(problem: Problem, card: Card, whole: Tiling) -> Tiling:
    """Only the portable kernel can share a tile's sequences. Hopper's must leave the card nearly idle to lose to it."""
    shared = portable_bias_tiling(problem, card.sms)
    return shared if not whole.on_hopper or (shared.splits > 1 and whole.programs <= card.sms // 8) else whole


def _kernels(problem: Problem, card: Card, backend: str, passed_over: tuple[tuple[str, str], ...]) -> Plan:
    def exact(tiling: Tiling) -> Tiling:
        form = stacked(problem) if tiling.stacked else problem
        whole = whole_tiling(form, card, Shape(*tiling[:6]))
        return _split(form, card, whole, tiling.splits, tiling.rounds, tiling.remainder)

    forward, *backward = map(exact, _quickest(_rounded(problem), card, backend))
    of_bias = None
    if problem.has("bias"):
        shape = next(x for x in shapes_for(problem, card, backend) if KERNELS[x.kernel].gives == DBIAS)
        of_bias = _bias_tiling(problem, card, whole_tiling(problem, card, shape))
    chosen = Plan(backend, passed_over, forward, tuple(backward), *widths(problem, backend), of_bias)
    return chosen._replace(native_fp8=card.arch >= 89, overlap=card.arch >= 90)


@functools.lru_cache(1024)
def plan(problem: Problem, card: Card | None) -> Plan:
    """The plan of the named back end, or else of the fastest that can serve. `card` is None where there is no GPU."""
    named, refusals = problem.options.backend, {backend: _refusal(backend, problem, card) for backend in BACKENDS}
    if named is not None and refusals[named]:
        raise ValueError(f"backend={named!r} cannot serve this call: {refusals[named]}")
    chosen = named or next(backend for backend in BACKENDS if not refusals[backend])
    otherwise = f"backend={named!r} was named" if named else f"{chosen} is faster"
    passed_over = tuple((backend, refusals[backend] or otherwise) for backend in BACKENDS if backend != chosen)
    if card is not None and chosen != "reference":
        if always_stacks(problem):
            return _kernels(stacked(problem), card, chosen, passed_over)._replace(stacked=True)
        return _kernels(problem, card, chosen, passed_over)
    if problem.options.plan:
        raise ValueError(f"plan names kernels, and this call runs the reference: {dict(passed_over)['triton']}")
    return Plan(chosen, passed_over)


def tangent_plan(problem: Problem, card: Card | None, chosen: Plan) -> Plan:
    """For a forward with tangents, from the plan that was `chosen` for one without. It has one kernel."""
    own = stacked(problem) if chosen.stacked else problem
    if card is None or chosen.backend == "reference":
        return chosen
    if not (shapes := shapes_for(own, card, chosen.backend, tangents=True)):
        reason = "float32 heads of over 256 and their tangents do not fit this GPU's shared memory"
        if problem.options.backend is not None:
            raise ValueError(f"backend={problem.options.backend!r} cannot serve this call: {reason}")
        return Plan("reference", (("triton", reason),))
    tiling = whole_tiling(own, card, shapes[0])
    backend = "hopper" if tiling.on_hopper else "triton"
    return Plan(backend, (), tiling, (), *widths(own, backend), overlap=card.arch >= 90, stacked=chosen.stacked)


def with_each_forward(problem: Problem, card: Card | None) -> list[Plan]:
    """The plan, once for each forward that it was chosen among."""
    if card is None or (chosen := plan(problem, card)).forward is None:
        return []
    own = stacked(problem) if chosen.stacked else problem
    forms = [own, stacked(own)] if own.q_size <= _FEW_QUERIES and may_stack(own) else [own]
    return [chosen._replace(forward=x) for form in forms for x in _weighed(form, card, chosen.backend, OUT)]


def with_candidates(chosen: Plan, problem: Problem, card: Card | None) -> Plan:
    if card is None or chosen.backend == "reference":
        return chosen
    problem = stacked(problem) if chosen.stacked else problem
    offers = _offers(problem, card, chosen.backend, problem.q_size <= _FEW_QUERIES)
    every = (_with_splits(form, card, shape) for form, shape in offers)
    return chosen._replace(candidates=tuple(tiling.name for splits in every for tiling in splits))
