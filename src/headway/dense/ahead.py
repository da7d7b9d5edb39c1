"""The launches that a forward makes likely, so that their kernels can be compiled beside its own."""

import itertools

from headway.call.problem import FP8, MAX_LENGTH
from headway.call.strides import padded_strides
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.plan.planner import with_each_forward
from headway.runtime.card import Card
from headway.runtime.launch import Launch

# Between them these sizes are offered every tile, and every way to split it.
_BATCHES, _LENGTHS = (1, 16, 256), (1, *(5 << bit for bit in range(2, 16, 2)))


def backward(call: Operands) -> list[Launch]:
    """No kernel depends on the gradients' strides. A bias may well be a constant, and its gradient is left out."""
    problem = call.problem
    if problem.dtype in FP8:
        return []
    strides = {f"d{name}": padded_strides(problem, name) for name in "qkv"} | call.strides
    strides["dout"] = padded_strides(problem, "out")
    return sequence.backward(Operands(problem, call.plan, strides, call.bias), ["dsinks"] * problem.has("sinks"))


def resized(call: Operands, card: Card | None) -> list[Launch]:
    """The forwards that the planner could choose at other batches and lengths.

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
        for chosen in with_each_forward(each, card):
            tiling = chosen.forward
            assert tiling is not None
            # In this layout stacked heads need the copies, as some strides of the other do.
            laid = each._replace(options=each.options._replace(layout="bshd")) if tiling.stacked else each
            joined = tiling.splits > 1 and (tiling.remainder > 0, sequence.combining_depth(tiling, chosen.v_width))
            calls[tiling[:6], tiling.stacked, chosen.stacked, joined] = laid, chosen
    operands = (Operands(x, chosen, {n: padded_strides(x, n) for n in call.strides}) for x, chosen in calls.values())
    return [launch for each in operands for launch in sequence.forward(each)]
