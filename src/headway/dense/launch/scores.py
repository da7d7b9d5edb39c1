"""From a problem's options to what the kernels take for them: `Features` to compile for, and `ScoreArgs` to read."""

from typing import Any, NamedTuple

import torch

from headway.blocks.masking import COLUMNS, HULL_COLUMNS
from headway.blocks.score_mod import Bias, mod_args
from headway.blocks.tiles import Features, ScoreArgs
from headway.blocks.views import E4M3, E5M2, NATIVE_E4M3, Table
from headway.call import dropout
from headway.call.custom.program import parse
from headway.call.custom.source import arguments_of, has_gain, mods_of
from headway.call.mask_tables import blocks
from headway.call.problem import DESCALES, Problem
from headway.runtime.arguments import Long, Pointer


class BiasLayout(NamedTuple):
    """A bias is read in place, with any strides. Its address may be `aligned` to 16 bytes."""

    strides: tuple[int, ...]
    aligned: bool


def features(problem: Problem, bias: BiasLayout | None, native_fp8: bool) -> Features:
    options, ranges = problem.options, problem.has("mask_ranges")
    formats = {torch.float8_e5m2: E5M2.value, torch.float8_e4m3fn: (NATIVE_E4M3 if native_fp8 else E4M3).value}
    fp8, mods = formats.get(problem.dtype, 0), mods_of(problem)
    return Features(
        packed=problem.packed,
        left=options.left is not None,
        scaled=bool(mods.functions or fp8) or problem.dtype == torch.float32 or problem.scale < 1e-30,
        ranges=ranges,
        listed=problem.masked and not ranges,
        chosen=options.mask_block or 0,
        bias=bias is not None,
        bias_scales=bias is not None and len(mods.functions) == 1 and not fp8,
        bias_by_key=bias is not None and bias_strides(problem, bias)[3] == 1,
        short_bias=pointer(problem, "bias").dtype == torch.float16 or problem.custom is not None,
        positional=mods.positional,
        sinks=problem.has("sinks"),
        dropout=options.dropout > 0,
        fp8=fp8,
        periodic=problem.period > 0 and (options.left, options.right) != (None, None),
        custom_gain=has_gain(problem),
        wild_gain=problem.custom is not None and parse(problem.custom.text)[0].has_wild_gain,
    )


def on_hopper(problem: Problem, portable: Features, bias: BiasLayout | None) -> Features:
    """Its fp8 products need no scaling of their own. A kernel with room for a `bias` takes it by TMA, if that can."""
    scaled = bool(mods_of(problem).functions) or problem.scale < 1e-30
    tiles = bias is not None and _in_vectors(problem, bias) and bias_strides(problem, bias)[2] > 0
    return portable._replace(scaled=scaled, native_math=True, bias_tiles=tiles)


def pointer(problem: Problem, name: str, like: str | None = None) -> Pointer:
    """To the extra of that name, or to a buffer `like` one. It is null if the call has no such extra."""
    x = problem.extra(like or name)
    return Pointer(None, torch.float32, 4) if x is None else Pointer(name, x[1], x[1].itemsize)


def _table(base: Pointer, sequences: int = 1, heads: int = 1, rows: int = 1, row: int = 1) -> Table:
    """For a contiguous tensor, with `row` values in each row."""
    return Table(base, Long(heads * rows * row * (sequences > 1)), Long(rows * row * (heads > 1)), Long(row))


def _by_head(problem: Problem, name: str) -> Table:
    return _table(pointer(problem, name), *problem.axes(name, 2))


def bias_strides(problem: Problem, bias: BiasLayout) -> list[int]:
    strides = (0,) * (4 - len(bias.strides)) + bias.strides
    return [stride * (size > 1) for size, stride in zip(problem.axes("bias"), strides, strict=True)]


def _in_vectors(problem: Problem, bias: BiasLayout) -> bool:
    """Whether its rows are contiguous, and begin on multiples of 16 bytes."""
    *outer, key = bias_strides(problem, bias)
    return bias.aligned and key == 1 and not any(x * pointer(problem, "bias").dtype.itemsize % 16 for x in outer)


def _bias(problem: Problem, bias: BiasLayout | None) -> Bias:
    base = pointer(problem, "bias")
    if bias is None:
        return Bias(_table(base), Long(0), 0.0)
    *outer, key = bias_strides(problem, bias)
    unit = 16 // base.dtype.itemsize
    if _in_vectors(problem, bias):
        base = Pointer("bias", base.dtype)
    else:
        unit = 1
    return Bias(Table(base, *(Long(stride, unit) for stride in outer)), Long(key), problem.hiding_bias)


def _mask(problem: Problem, by_keys: bool) -> tuple[Table, Table, Table, Pointer]:
    """A mask of plain bools has become tables of tiles, which cover the problem's `limits`."""
    options, side = problem.options, "mask_by_keys" if by_keys else "mask_by_rows"
    batch_heads, lengths = problem.axes("mask")[:2], problem.limits
    if (tables := problem.extra(side)) is not None:
        batch_heads, lengths = tables[0][:2], (options.mask_rows or 0, options.mask_keys or 0)
    own, other = (blocks(n) for n in lengths[:: -1 if by_keys else 1])
    ranges = problem.has("mask_ranges")
    line = HULL_COLUMNS.value if ranges else COLUMNS.value * (other + 1)
    if tables is not None and options.mask_block:
        line = tables[0][3]
    return (
        _table(
            Pointer(side if problem.masked else None, torch.int32, 4),
            batch_heads[0],
            batch_heads[1],
            own if tables is None else tables[0][2],
            line,
        ),
        _table(pointer(problem, "mask_ranges"), problem.axes("mask_ranges", 3)[0], 1, lengths[0], 2),
        _table(pointer(problem, "mask_labels"), problem.axes("mask_labels", 2)[0], 1, lengths[1]),
        Pointer("mask_bits" if problem.has("mask", "mask_bits") else None, torch.int32, 4),
    )


def score_args(problem: Problem, given: Features, bias: BiasLayout | None, *, by_keys: bool) -> tuple[Any, ...]:
    """For a kernel whose programs own rows, or keys."""
    if given == Features(given.packed, given.left, given.scaled) and not mods_of(problem).functions:
        return ()
    options = problem.options
    return ScoreArgs(
        *problem.limits,
        mod_args(
            problem, lambda x: _bias(problem, bias) if x == "bias" else _by_head(problem, x), arguments_of(problem)
        ),
        Long(options.offset or 0),
        pointer(problem, "sinks"),
        pointer(problem, "dropout_seed" if given.dropout else ""),
        dropout.threshold(options.dropout),
        1 / (1 - options.dropout),
        tuple((_by_head(problem, name), int(problem.has(name))) for name in DESCALES),
        *_mask(problem, by_keys),
        problem.period if given.periodic else (),
    )
