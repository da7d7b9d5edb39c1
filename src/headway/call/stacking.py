"""With one query, the heads that share a KV head are served as that head's rows, so its keys are read once for all.

Only strides change: the LSE `[B, H, 1]` lies in memory as `[B, Hkv, group]` does.
"""

from headway.call.problem import DESCALES, Problem

# The options that treat every row, and every head of a group, alike. So do a mask and a bias with no axis of heads.
_ALIKE = frozenset({"causal", "scale", "softcap", "kv_lengths", "out_dtype", *DESCALES})
_WITH_QUERY_HEADS = ("q", "out", "dout", "dq", "tq", "tout")


def stacks(problem: Problem) -> bool:
    """A causal mask hides nothing from a query that stands at the last key."""
    if problem.q_size != 1 or problem.heads <= problem.kv_heads or problem.packed:
        return False
    shared = {name for name in ("mask", "bias") if problem.has(name) and problem.axes(name)[1] == 1}
    return problem.given <= _ALIKE | shared


def stacked(problem: Problem) -> Problem:
    """For a problem that `stacks`."""
    options = problem.options._replace(right=None)
    return problem._replace(heads=problem.kv_heads, q_size=problem.heads // problem.kv_heads, options=options)


def stacked_strides(problem: Problem, name: str, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Those of the named tensor in the `stacked` problem."""
    if name not in _WITH_QUERY_HEADS:
        return strides
    group, (entry, first, second, column) = problem.heads // problem.kv_heads, strides
    if problem.options.layout == "bshd":
        return entry, second, group * second, column
    return entry, group * first, first, column
