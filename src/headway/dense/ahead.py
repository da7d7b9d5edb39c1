"""The launches that a forward makes likely, so that their kernels can be compiled beside its own."""

import itertools
from collections.abc import Callable

from headway.call.problem import FP8, MAX_LENGTH, Problem
from headway.call.strides import padded_strides
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.tilings import Plan
from headway.runtime.launch import Launch

# Tiles of 192 rows win at lengths that no power of two stands for.
_BATCHES, _LENGTHS = (1, 4, 16, 64, 256), (*(1 << bit for bit in range(4, 16)), 160)


def backward(call: Operands) -> list[Launch]:
    """No kernel depends on the gradients' strides. A bias may well be a constant, and its gradient is left out."""
    problem = call.problem
    if problem.dtype in FP8:
        return []
    strides = {f"d{name}": padded_strides(problem, name) for name in "qkv"} | call.strides
    strides["dout"] = padded_strides(problem, "out")
    return sequence.backward(Operands(problem, call.plan, strides, call.bias), ["dsinks"] * problem.has("sinks"))


def resized(call: Operands, plan_for: Callable[[Problem], Plan]) -> list[Launch]:
    """The forwards of the plans that win somewhere on a grid of batches and lengths.

    Queries and keys that are equally many stay so. A mask or a bias has the sizes of its own call, and no others.
    """
    problem, options, calls = call.problem, call.problem.options, {}
    if problem.masked or problem.has("bias") or options.plan:
        return []
    pairs = (
        zip(_LENGTHS, _LENGTHS, strict=True)
        if problem.q_size == problem.kv_size
        else itertools.product(_LENGTHS, repeat=2)
    )
    for batch, (rows, keys) in itertools.product(_BATCHES, pairs):
        each = problem._replace(entries=batch, sequences=batch, q_size=rows, kv_size=keys)
        if problem.packed:
            hints = options._replace(
                max_seqlen_q=options.max_seqlen_q and rows, max_seqlen_k=options.max_seqlen_k and keys
            )
            each = each._replace(entries=1, q_size=batch * rows, kv_size=batch * keys, options=hints)
        if each.entries * each.heads * max(each.q_size, each.kv_size) > MAX_LENGTH:
            continue
        if tiling := (chosen := plan_for(each)).forward:
            if tiling.stacked:  # in this layout it needs the copies, as some strides of the other do
                each = each._replace(options=options._replace(layout="bshd"))
            kind = tiling[:6], tiling.stacked, tiling.splits > 1, sequence.combining_depth(tiling, chosen.v_width)
            calls[kind] = Operands(each, chosen, {x: padded_strides(each, x) for x in call.strides})
    return [launch for each in calls.values() for launch in sequence.forward(each)]
