"""From a call of `attention` to the launch that a trace follows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from headway.dense.launches import Launches
from headway.dense.plan import MAX_DIM, Plan, Tiling, plan, tiling
from headway.dense.problem import DTYPES, Indices, Options, Problem, describe
from headway.dense.strides import addressable
from headway.device.card import Card
from headway.device.launch import Launch
from headway.tracing.blocks import FLOATS
from headway.tracing.machine import arguments, kernel_name
from headway.tracing.model import cdiv

# A program of the delta preprocess takes at least one whole row.
_MOST_DIM = 4096
_MOST_TILE = 2**16
_ONE_KERNEL = "The Hopper backward has no dQ kernel: it adds dQ up in its dkdv pass."


@dataclass(frozen=True)
class DenseCall:
    """`tensors` are q, k and v as they were given, and `indices` the integer tensors, on the CPU.

    `tile` is None where the tiles are the plan's own.
    """

    problem: Problem
    card: Card
    plan: Plan
    pass_name: str
    tile: tuple[int, int] | None
    tensors: dict[str, Tensor]
    indices: dict[str, Tensor]
    notes: tuple[str, ...]

    @property
    def tiling(self) -> Tiling:
        assert self.plan.forward is not None
        return {"dkdv": self.plan.backward[0], "dq": self.plan.backward[-1]}.get(self.pass_name, self.plan.forward)

    def strides(self, name: str) -> tuple[int, ...]:
        """What headway allocates is contiguous, and so `dout` is taken to be."""
        given = self.tensors.get(name)
        return (torch.empty(self.problem.shape_of(name), device="meta") if given is None else given).stride()

    def launch(self) -> Launch:
        names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
        launches = Launches(self.problem, self.plan, {name: self.strides(name) for name in names})
        if self.pass_name == "forward":
            return launches.forward()
        steps = {kernel_name(launch): launch for launch in launches.backward(has_dlse=False)}
        if self.pass_name != "delta":
            return steps[self.tiling.kernel]
        delta = steps["delta_rows"]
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
        return "attention: " + ", ".join(words + [f"with {name}" for name in self.indices])


def portable_plan(problem: Problem, card: Card, rows: int, keys: int) -> Plan:
    """The portable kernels with any tile. They are never compiled, so warps and stages mean nothing."""
    forward, dkdv, dq = (
        tiling(problem, card, f"portable_{name}", rows, keys, 4, 1, by_keys=name == "dkdv")
        for name in ("forward", "dkdv", "dq")
    )
    widths = (max(16, next_power_of_2(dim)) for dim in (problem.dim, problem.v_dim))
    return Plan("triton", (), forward, (dkdv, dq), *widths)


def _problem(tensors: dict[str, Tensor], indices: Indices, options: Options) -> Problem:
    """Tile logic is the same for fp8, so such tensors are checked as float16 ones would be."""
    q, k, v = tensors.values()
    if q.is_meta:
        indices = Indices(*(x.to("meta") if isinstance(x, Tensor) else x for x in indices))
    if not all(x.dtype == q.dtype and x.dtype in FLOATS.keys() - DTYPES for x in (q, k, v)):
        return describe(q, k, v, indices, options)
    q, k, v = (torch.empty((), dtype=torch.float16, device=x.device).expand(x.shape) for x in (q, k, v))
    return describe(q, k, v, indices, options)._replace(dtype=tensors["q"].dtype)


def _checked_tile(tile: Any, pass_name: str) -> tuple[int, int]:
    sides = tuple(tile) if isinstance(tile, tuple | list) else (tile,)
    if pass_name == "delta" and len(sides) == 1:
        sides *= 2
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= _MOST_TILE for side in sides):
        raise ValueError(f"tile must give queries and keys, each from 1 to {_MOST_TILE}, got {tile!r}")
    return sides[0], sides[1]


def _with_backend(problem: Problem, backend: str) -> Problem:
    return problem._replace(options=problem.options._replace(backend=backend))


def _own_plan(problem: Problem, card: Card, pass_name: str, notes: list[str]) -> Plan:
    advice = "Name a tile to trace the tile logic all the same."
    if problem.dtype not in DTYPES:
        raise ValueError(f"no kernel takes dtype {problem.dtype}. {advice}")
    chosen = plan(problem, card)
    if chosen.backend == "reference":
        raise ValueError(f"no kernel serves this call: {dict(chosen.passed_over)['triton']}. {advice}")
    if pass_name == "dq" and len(chosen.backward) == 1:
        if problem.options.backend is not None:
            raise ValueError(f"{_ONE_KERNEL} Trace that pass, or the backend 'triton'.")
        notes.append(f"{_ONE_KERNEL} This is the portable back end's.")
        return plan(_with_backend(problem, "triton"), card)
    return chosen


def _tiled_plan(problem: Problem, card: Card, tile: tuple[int, int]) -> Plan:
    if problem.options.backend == "hopper":
        raise ValueError("tile is for the portable kernels: the backend 'hopper' has only its own tiles")
    if problem.dtype not in FLOATS or max(problem.dim, problem.v_dim) > _MOST_DIM:
        raise ValueError(f"q must have a dtype of at most 32 bits, and head sizes must be at most {_MOST_DIM}")
    return portable_plan(problem, card, *tile)


def prepare(
    tensors: dict[str, Tensor],
    indices: Indices,
    values: dict[str, Tensor],
    options: Options,
    pass_name: str,
    tile: Any,
    card: Card,
) -> DenseCall:
    """`values` are the `indices` on the CPU."""
    problem = _problem(tensors, indices, options)
    if options.backend == "reference":
        raise ValueError("backend 'reference' runs no kernel, so there is nothing to trace")
    if 0 in (problem.entries, problem.heads, problem.q_size, problem.kv_size):
        raise ValueError("q or k is empty, so no kernel runs and there is nothing to trace")
    # The limits on length hold for any tile.
    plan(_with_backend(problem, "triton")._replace(dim=16, v_dim=16, dtype=torch.float16), card)

    notes: list[str] = []
    tile = None if tile is None else _checked_tile(tile, pass_name)
    chosen = _own_plan(problem, card, pass_name, notes) if tile is None else _tiled_plan(problem, card, tile)
    if problem.dtype not in DTYPES or max(problem.dim, problem.v_dim) > MAX_DIM:
        notes.append("No kernel takes this dtype and head size. This is what the tile logic does with them.")
    for name, x in tensors.items():
        if not addressable(problem, name, x.stride()):
            notes.append(f"Offsets are in {name} as given, with strides {x.stride()}. A real call first copies it.")
    return DenseCall(problem, card, chosen, pass_name, tile, tensors, values, tuple(notes))
