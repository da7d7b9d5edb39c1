"""From a call of `attention` to the launch that a trace follows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headway.blocks.masking import BLOCK
from headway.call.arguments import INDICES, MASK_TABLES, Extras, Options
from headway.call.mask_tables import tile_tables
from headway.call.problem import FP8, Problem, describe
from headway.call.stacking import in_order, stacked, stacked_strides
from headway.call.strides import addressable
from headway.dense.kernels import KERNELS, shapes_for
from headway.dense.launch.operands import Operands
from headway.dense.launch.scores import BiasLayout
from headway.dense.plan.planner import plan, whole_tiling
from headway.dense.sequence import preprocess
from headway.dense.tilings import DKDV, DQ, OUT, Plan, Shape, Tiling, widths
from headway.runtime.card import Card
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv
from headway.tracing.blocks import FLOATS
from headway.tracing.machine import arguments

_MOST_TILE = 2**16
_ONE_KERNEL = "This plan has no dQ kernel: it adds dQ up in its dkdv pass."


@dataclass(frozen=True)
class DenseCall:
    """`tensors` are q, k and v as they were given, and `extras` the other tensors that hold values, on the CPU.

    `tile` is None where the tiles are the plan's own.
    """

    problem: Problem
    card: Card
    plan: Plan
    pass_name: str
    tile: tuple[int, int] | None
    tensors: dict[str, Tensor]
    extras: dict[str, Tensor]
    notes: tuple[str, ...]

    @property
    def tiling(self) -> Tiling:
        assert self.plan.forward is not None
        return {"dkdv": self.plan.backward[0], "dq": self.plan.backward[-1]}.get(self.pass_name, self.plan.forward)

    def strides(self, name: str) -> tuple[int, ...]:
        """What headway allocates is contiguous, and so `dout` is taken to be."""
        given = self.tensors.get(name)
        return (torch.empty(self.problem.shape_of(name), device="meta") if given is None else given).stride()

    def launch(self, part: int = 0) -> Launch:
        names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
        bias = self.problem.extra("bias")
        layout = None if bias is None else BiasLayout(torch.empty(bias[0], device="meta").stride(), aligned=True)
        call = Operands(self.problem, self.plan, {name: self.strides(name) for name in names}, layout)
        if self.pass_name != "delta":
            return KERNELS[self.tiling.kernel].launches(call, self.tiling)[part]
        delta = preprocess(call, has_dlse=False)
        if self.tile is None:
            return delta
        args = arguments(delta) | {"ROWS": self.tile[0]}
        return Launch(delta.kernel, delta.device, (cdiv(args["count"], self.tile[0]),), tuple(args.values()))

    def __str__(self) -> str:
        p, options = self.problem, self.problem.options
        words = [
            f"batch {p.entries}",
            f"heads {p.heads}" + (f" on {p.kv_heads} KV heads" if p.kv_heads != p.heads else ""),
            f"{p.q_size} rows x {p.kv_size} keys",
            f"head size {p.dim}" + (f" and {p.v_dim}" if p.v_dim != p.dim else ""),
            str(p.dtype).removeprefix("torch."),
            options.layout,
            f"scale {p.scale:.4g}",
        ]
        if (options.left, options.right) != (None, None):
            band = (options.left, options.right)
            words.append("causal" if band == (None, 0) else f"window {band}")
        if options.offset is not None:
            words.append(f"q_offset {options.offset}")
        words += [f"{name} {value:.4g}" for name in ("softcap", "dropout") if (value := getattr(options, name))]
        given = dict.fromkeys("mask" if name in MASK_TABLES else name for name, _ in p.extras)
        return "attention: " + ", ".join(words + [f"with {name}" for name in given])


def portable_plan(problem: Problem, card: Card, rows: int, keys: int) -> Plan:
    """The portable kernels with any tile. They are never compiled, so warps and stages mean nothing."""
    names = {kernel.gives: kernel.name for kernel in KERNELS.values() if kernel.rank == 0}
    forward, dkdv, dq = (whole_tiling(problem, card, Shape(names[x], rows, keys, 4, 1)) for x in (OUT, DKDV, DQ))
    return Plan("triton", (), forward, (dkdv, dq), *widths(problem, "triton"))


def _with_values(problem: Problem, extras: Extras) -> dict[str, Tensor]:
    """Those that decide which tiles are visited must hold values. A mask of plain bools gets its tables."""
    values = {}
    for name, x in extras._asdict().items():
        if x is not None and not x.is_meta:
            values[name] = x.detach().cpu().contiguous()
        elif x is not None and name in (*INDICES, *MASK_TABLES):
            raise ValueError(
                f"{'mask' if name in MASK_TABLES else name} must hold values, and so cannot be a meta tensor"
            )
    if "mask" in values:
        tables = tile_tables(values["mask"].view(problem.axes("mask")), *problem.limits, by_keys=True)
        values |= {name: x for name, x in zip(MASK_TABLES, tables, strict=True) if x is not None}
    return values


def _checked_tile(tile: Any, pass_name: str) -> tuple[int, int]:
    sides = tuple(tile) if isinstance(tile, tuple | list) else (tile,)
    if pass_name == "delta" and len(sides) == 1:
        sides *= 2
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= _MOST_TILE for side in sides):
        raise ValueError(f"tile must give queries and keys, each from 1 to {_MOST_TILE}, got {tile!r}")
    return sides[0], sides[1]


def _with_backend(problem: Problem, backend: str) -> Problem:
    return problem._replace(options=problem.options._replace(backend=backend, plan=None))


def _with_portable_backward(problem: Problem, card: Card) -> Plan:
    problem = _with_backend(problem, "triton")
    shapes = [x for x in shapes_for(problem, card, "triton") if KERNELS[x.kernel].gives in (DKDV, DQ)]
    chosen = plan(problem, card)
    if len(chosen.backward) == 2:
        return chosen
    pinned = "+".join(f"{x.kernel}:{x.rows}x{x.keys}/1" for x in shapes)
    return plan(problem._replace(options=problem.options._replace(plan=pinned)), card)


def _own_plan(problem: Problem, card: Card, pass_name: str, notes: list[str]) -> Plan:
    advice = "Name a tile to trace the tile logic all the same."
    chosen = plan(problem, card)
    if chosen.backend == "reference":
        raise ValueError(f"no kernel serves this call: {dict(chosen.passed_over)['triton']}. {advice}")
    if pass_name in ("dkdv", "dq") and KERNELS[chosen.backward[0].kernel].short:
        notes.append("One kernel finds all three gradients. It keeps the short side on chip, and streams the other.")
    elif pass_name in ("dkdv", "dq") and KERNELS[chosen.backward[0].kernel].in_slabs:
        notes.append("This plan's backward passes P and dS through memory. This is the portable kernel in its place.")
        return _with_portable_backward(problem, card)
    elif pass_name == "dq" and len(chosen.backward) == 1:
        if problem.options.backend == "hopper":
            raise ValueError(f"{_ONE_KERNEL} Trace that pass, or the backend 'triton'.")
        notes.append(f"{_ONE_KERNEL} This is the portable back end's.")
        return _with_portable_backward(problem, card)
    return chosen


def _tiled_plan(problem: Problem, card: Card, tile: tuple[int, int]) -> Plan:
    if problem.options.backend == "hopper":
        raise ValueError("tile is for the portable kernels: the backend 'hopper' has only its own tiles")
    if problem.options.plan:
        raise ValueError("tile and plan each choose the tiles: give one of them")
    if problem.dtype not in FLOATS:
        raise ValueError("q must have a dtype of at most 32 bits")
    block = problem.options.mask_block or BLOCK.value
    if problem.masked and any(block % side for side in tile):
        raise ValueError(f"with a mask, each side of the tile must divide {block}, got {tile}")
    return portable_plan(problem, card, *tile)


def prepare(
    tensors: dict[str, Tensor], extras: Extras, options: Options, pass_name: str, tile: Any, card: Card
) -> DenseCall:
    q, k, v = tensors.values()
    beside_q = Extras(*(x.to("meta") if q.is_meta and isinstance(x, Tensor) else x for x in extras))
    problem = describe(q, k, v, beside_q, options)
    if options.backend == "reference":
        raise ValueError("backend 'reference' runs no kernel, so there is nothing to trace")
    if 0 in (problem.entries, problem.heads, problem.q_size, problem.kv_size):
        raise ValueError("q or k is empty, so no kernel runs and there is nothing to trace")
    # The limits on length hold for any tile.
    plan(_with_backend(problem, "triton")._replace(dim=16, v_dim=16, dtype=torch.float16), card)

    notes: list[str] = []
    tile = None if tile is None else _checked_tile(tile, pass_name)
    chosen = _own_plan(problem, card, pass_name, notes) if tile is None else _tiled_plan(problem, card, tile)
    if chosen.stacked or (pass_name == "forward" and chosen.forward is not None and chosen.forward.stacked):
        notes.append("The plan serves each KV head's query heads as that head's rows, and so does this trace.")
        if not in_order(problem, q.stride()):
            notes.append("Offsets are in a copy of q that has each head's rows together, as a real call makes.")
            q = q.contiguous() if options.layout == "bhsd" else q.transpose(1, 2).contiguous().transpose(1, 2)
        strides, problem = stacked_strides(problem, "q", q.stride()), stacked(problem)
        tensors = tensors | {"q": q.as_strided(problem.shape_of("q"), strides)}
    if problem.dtype in FP8 and pass_name != "forward":
        notes.append("There is no backward for fp8. This is what the tile logic would do.")
    for name, x in tensors.items():
        if not addressable(problem, name, x.stride()):
            notes.append(f"Offsets are in {name} as given, with strides {x.stride()}. A real call first copies it.")
    return DenseCall(problem, card, chosen, pass_name, tile, tensors, _with_values(problem, extras), tuple(notes))
