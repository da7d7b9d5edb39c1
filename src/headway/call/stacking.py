"""The heads that share a KV head, served end to end as that head's rows.

Few queries then fill a tile, and the keys are read once for all of them. The LSE `[B, H, Lq]` lies in memory as
`[B, Hkv, group * Lq]` does. With one query so does any tensor, and only strides change.
"""

from headway.call.problem import DESCALES, MAX_LENGTH, Problem

# The options that treat every head of a group alike. So do a mask and a bias with no axis of heads or rows.
_ALIKE = frozenset({"causal", "window", "q_offset", "scale", "softcap", "kv_lengths", "out_dtype", *DESCALES})
_WITH_QUERY_HEADS = ("q", "out", "dout", "dq", "tq", "tout")


def may_stack(problem: Problem) -> bool:
    """Whether its forward can be served so."""
    if problem.heads <= problem.kv_heads or problem.packed:
        return False
    shared = {name for name in ("mask", "bias") if problem.has(name) and problem.axes(name)[1:3] == (1, 1)}
    return problem.given <= _ALIKE | shared and 0 < problem.heads // problem.kv_heads * problem.q_size <= MAX_LENGTH


def always_stacks(problem: Problem) -> bool:
    """Whether every pass is, at no cost. A causal mask hides nothing from a query that stands at the last key."""
    return problem.q_size == 1 and may_stack(problem) and not problem.given & {"window", "q_offset"}


def stacked(problem: Problem) -> Problem:
    """For a problem that `may_stack`."""
    options, rows = problem.options, problem.heads // problem.kv_heads * problem.q_size
    if always_stacks(problem):
        return problem._replace(heads=problem.kv_heads, q_size=rows, options=options._replace(right=None))
    if problem.lacks_offset:
        options = options._replace(offset=problem.kv_size - problem.q_size)
    return problem._replace(heads=problem.kv_heads, q_size=rows, options=options, period=problem.q_size)


def in_order(problem: Problem, strides: tuple[int, ...]) -> bool:
    """Whether each head's rows follow those of the head before it, in a tensor with query heads."""
    row, head = strides[1:3] if problem.options.layout == "bshd" else strides[2:0:-1]
    return problem.q_size == 1 or head == problem.q_size * row


def stacked_strides(problem: Problem, name: str, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Those of the named tensor in the `stacked` problem. One with query heads must be `in_order`."""
    if name not in _WITH_QUERY_HEADS:
        return strides
    order = 1 if problem.options.layout == "bshd" else -1
    head = strides[1:3][::order][1]
    return strides[0], *(head // problem.q_size, problem.heads // problem.kv_heads * head)[::order], strides[3]
