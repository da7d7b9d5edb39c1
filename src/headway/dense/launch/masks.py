"""The launches that turn a mask of plain bools into tables, ahead of a pass."""

import math

import torch

from headway.blocks.masking import COLUMNS
from headway.call.mask_tables import BLOCK, blocks
from headway.call.problem import Problem
from headway.dense.common.mask_tiles import list_blocks, pack_blocks
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch


def _distinct(problem: Problem, strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The mask's four sizes and strides. An axis along which it repeats has size 1, and stride 0."""
    pairs = list(zip(problem.axes("mask"), (0,) * (4 - len(strides)) + strides, strict=True))
    return [size if stride else 1 for size, stride in pairs], [stride * (size > 1) for size, stride in pairs]


def _in_blocks(shape: list[int]) -> list[int]:
    return [*shape[:2], *map(blocks, shape[2:])]


def scratch(problem: Problem, strides: tuple[int, ...], backward: bool) -> dict[str, int]:
    """The words in each table."""
    count = math.prod(_in_blocks(_distinct(problem, strides)[0]))
    batch_heads, (rows, keys) = math.prod(problem.axes("mask")[:2]), map(blocks, problem.limits)
    sizes = {"mask_slots": count, "mask_bits": count * BLOCK * 4}
    sizes["mask_by_rows"] = batch_heads * rows * (keys + 1) * COLUMNS.value
    return sizes | ({"mask_by_keys": batch_heads * keys * (rows + 1) * COLUMNS.value} if backward else {})


def launches(problem: Problem, strides: tuple[int, ...], backward: bool, overlap: bool) -> list[Launch]:
    shape, steps = _distinct(problem, strides)
    own, whole = _in_blocks(shape), _in_blocks([*problem.axes("mask")[:2], *problem.limits])
    slots, bits, by_rows = (Pointer(f"mask_{name}", torch.int32) for name in ("slots", "bits", "by_rows"))
    packing = (Pointer("mask", torch.uint8, 1), bits, slots, tuple(shape), tuple(map(Long, steps)), overlap)
    by_keys = Pointer("mask_by_keys" if backward else None, torch.int32)
    slot_steps = tuple(math.prod(own[axis + 1 :]) * (own[axis] > 1) for axis in range(4))
    lines = whole[0] * whole[1] * (whole[2] + whole[3] * backward)
    listing = (slots, by_rows, by_keys, tuple(whole), slot_steps, overlap)
    return [
        Launch(pack_blocks, problem.device, (math.prod(own),), packing, num_warps=8, launch_pdl=overlap),
        Launch(list_blocks, problem.device, (lines,), listing, num_warps=1, launch_pdl=overlap),
    ]
