"""Run one program of a portable dense kernel, and watch its numbers."""

import dataclasses
import math

import torch
from torch import Tensor

from headway.call.problem import FP8
from headway.dense import reference
from headway.tracing.dense_call import DenseCall, portable_plan
from headway.tracing.machine import Call, Machine, arguments
from headway.tracing.model import Program, Tile
from headway.tracing.numbers import Error, Step, Values

_WATCHED = ("nth_tile", "hide_by_bits", "softmax_step", "weights", "add_product")
_RESULTS = {"forward": ("out", "lse"), "delta": ("delta",), "dkdv": ("dk", "dv"), "dq": ("dq",)}
_MOST_SCORES, _MOST_INPUTS, _MOST_PRODUCTS, _MOST_STEPS, _MOST_KEPT = 2**23, 2**22, 2**30, 512, 2**19


def as_portable(call: DenseCall) -> DenseCall:
    """Gluon does not run here. The portable kernel with the same tile gives each program the same rows or keys."""
    tile = (call.tiling.rows, call.tiling.keys)
    note = "Values come from the portable kernel, with the tile of the plan's own kernel, unsplit."
    plan = portable_plan(call.problem, call.card, *tile)
    return dataclasses.replace(call, plan=plan, tile=tile, notes=(*call.notes, note))


def _check_small(call: DenseCall, program: Program) -> None:
    p = call.problem
    scores, dim = p.entries * p.heads * p.q_size * p.kv_size, max(p.dim, p.v_dim)
    rows, keys = (arguments(call.launch())["ROWS"], dim) if call.pass_name == "delta" else call.tiling[1:3]
    for what, size, most in (
        ("scores", scores, _MOST_SCORES),
        ("values in a tensor", p.entries * p.heads * max(p.q_size, p.kv_size, rows, keys) * dim, _MOST_INPUTS),
        ("products of two values", scores * dim, _MOST_PRODUCTS),
        ("tiles for this program", len(program.tiles), _MOST_STEPS),
        ("values in this program's tiles", len(program.tiles) * rows * keys, _MOST_KEPT),
    ):
        if size > most:
            raise ValueError(f"values need small inputs: these have {size:,} {what}, and the most is {most:,}")


def _inputs(call: DenseCall) -> dict[str, Tensor]:
    """Contiguous, in float32, and rounded to the call's dtype."""
    generator, inputs = torch.Generator().manual_seed(0), {}
    for name in ("q", "k", "v", "dout"):
        x = call.tensors.get(name)
        if x is None or x.is_meta:
            x = torch.randn(call.problem.shape_of(name), generator=generator).to(call.problem.dtype)
        inputs[name] = x.detach().cpu().float().contiguous()
    return inputs


def _truth(call: DenseCall, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    problem = call.problem._replace(dtype=torch.float64, device=torch.device("cpu"))
    truth = {name: x.double() for name, x in inputs.items()} | call.extras
    truth |= {name: torch.zeros(problem.shape_of(name), dtype=torch.float64) for name in ("out", "dq", "dk", "dv")}
    truth["lse"] = torch.zeros(problem.lse_shape, dtype=torch.float64)
    reference.forward(problem, truth)
    if call.pass_name in ("dkdv", "dq"):
        reference.backward(problem, truth)
    delta = (truth["out"] * truth["dout"]).sum(-1)
    return truth | {"delta": delta.transpose(1, 2).contiguous() if problem.options.layout == "bshd" else delta}


def _step(call: DenseCall, tile: Tile, calls: list[Call]) -> Step:
    """The last product of a step takes its P or its dS, by when the kernel has found all else."""
    last = {each.name: each for each in calls}
    numbers, scope = {}, last["add_product"].scope
    if masking := last.get("hide_by_bits"):
        numbers["mask"] = masking.result.data != -math.inf
    if call.pass_name == "forward":
        _, row_max, rescale = last["softmax_step"].result
        maximum = row_max.data * (1 if scope["F"].scaled else call.problem.scale)
        numbers |= {"maximum": maximum, "rescale": rescale.data, "sum": scope["row_sum"][0].data}
    else:
        ds = last["add_product"].args[1]
        numbers |= {"P": last["weights"].result.data, "delta": scope["delta"].data, "dS": ds.data}
    rows, keys = tile.q[1] - tile.q[0], tile.k[1] - tile.k[0]
    for name, x in numbers.items():
        numbers[name] = x[:rows] if x.ndim == 1 else (x.T if call.pass_name == "dkdv" else x)[:rows, :keys]
    return Step(tile, numbers)


def run_program(call: DenseCall, program: Program) -> Values:
    """A backward program starts from the reference's output and LSE, rounded as the forward would leave them."""
    _check_small(call, program)
    needed = [name for name, _ in call.problem.extras] + ["dropout_seed"] * bool(call.problem.options.dropout)
    if lacking := [name for name in needed if name not in call.extras]:
        raise ValueError(f"values need a tensor for {lacking[0]}, and not a meta one")
    inputs = _inputs(call)
    truth = _truth(call, inputs)
    buffers = inputs | {name: truth[name].float() for name in ("lse", "dq", "dk", "dv")}
    buffers["out"] = truth["out"].to(call.problem.dtype_of("out")).float()
    if call.problem.dtype in FP8:  # the kernels read bytes
        buffers |= {name: x.to(call.problem.dtype).view(torch.uint8) for name, x in inputs.items()}
    buffers["delta"] = torch.zeros_like(buffers["lse"])
    call = dataclasses.replace(call, tensors={})  # these buffers are contiguous, whatever was given
    machine = Machine(buffers | call.extras, _WATCHED)
    if call.pass_name in ("dkdv", "dq"):
        machine.run(dataclasses.replace(call, pass_name="delta", tile=(buffers["lse"].numel(), 1)).launch(), 0)
    for name in _RESULTS[call.pass_name]:
        buffers[name].fill_(math.nan)
    accesses = machine.run(call.launch(), program.id)

    stored = {name: offsets for access in accesses if access.stores for name, offsets in access.offsets.items()}
    results, errors = {name: buffers[name].view(-1)[stored[name]] for name in _RESULTS[call.pass_name]}, {}
    for name, result in results.items():
        true = truth[name].view(-1)[stored[name]]
        error = torch.where(result == true, 0, result - true).abs().max()
        errors[name] = Error(float(error), float(true.nan_to_num(0, 0, 0).abs().max()))
    if call.pass_name == "delta":
        return Values(program, [Step(program.tiles[0], results)], None, errors)
    starts = [i for i, each in enumerate(machine.calls) if each.name == "nth_tile"] + [len(machine.calls)]
    bounds = zip(program.tiles, starts[:-1], starts[1:], strict=True)
    steps = [_step(call, tile, machine.calls[start:end]) for tile, start, end in bounds]
    return Values(program, steps, results.get("lse"), errors)
