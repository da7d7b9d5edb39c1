"""The operators of dense attention with a user's score function, or with each row's largest score as a third result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, LEARNED, Extras, schema_of
from headway.call.custom.calls import SCHEMA, ScoreMod, call_with, named, with_program
from headway.call.custom.program import parse
from headway.call.problem import Problem, describe
from headway.dense import ops, passes
from headway.dense.launch.portable import sums_dtype, units_of
from headway.runtime.operator import define_operator, save, saved
from headway.runtime.tensors import materialised
from headway.runtime.vmap import define_vmap


def _described(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Problem, Extras, list[Tensor]]:
    (extras, options), captured = ops.split(rest[:-2]), [*map(materialised, rest[-1])]
    return with_program(describe(q, k, v, extras, options), rest[-2], captured), extras, captured


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, extras, captured = _described(q, k, v, *rest[:-3], *rest[-2:])
    if rest[-3]:  # the fp8 tensor cores are too coarse for it
        problem = problem._replace(max_score=True, options=problem.options._replace(output_only=False))
    largest = _room_for_max(problem, q, rest[-3])
    more = named(captured) | ({"max_score": largest} if rest[-3] else {})
    return *passes.forward(problem, q, k, v, extras, more=more), largest


def _room_for_max(problem: Problem, q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(problem.lse_shape if wanted else 0, dtype=problem.lse_dtype)


def _fake_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = ops.traced_problem(q, *rest[:-3])
    return *problem.fake_results(q), _room_for_max(problem, q, rest[-3])


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    """The gradients of q, k, v, the bias, the sinks and the captured tensors. One that is not `wanted` is empty."""
    dlse, wanted, (problem, extras, captured) = rest[0], rest[1], _described(q, k, v, *rest[2:])
    room, own = ops.room_for(extras, wanted[: len(LEARNED)]), wanted[len(LEARNED) :]
    dtype = problem.lse_dtype if passes.plan_for(problem).backend == "reference" else sums_dtype(problem)
    slots = sorted(slot for slot in (parse(rest[-2])[0].learned if captured else ()) if own[slot])
    sums = {slot: lse.new_zeros(captured[slot].shape, dtype=dtype) for slot in slots}
    peaks = lse.new_zeros(len(slots), dtype=torch.int32)
    buffers = named(captured) | {f"captured_sums{slot}": x for slot, x in sums.items()} | {"peaks": peaks}
    gradients = passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, (None, None, None, *room), buffers)
    if dtype == torch.int64:
        sums = {
            slot: sums[slot] / units_of(problem) * x for slot, x in zip(slots, peaks.view(torch.float32), strict=True)
        }
    room += [
        None if not want else sums[slot].to(x.dtype) if slot in sums else x.new_zeros(x.shape)
        for slot, (x, want) in enumerate(zip(captured, own, strict=True))
    ]
    return [*gradients, *(lse.new_empty(0) if x is None else x for x in room)]


def _fake_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    pairs = zip(
        (q, k, v, *ops.learned_of(ops.split(rest[2:-2])[0]), *rest[-1]), (True, True, True, *rest[1]), strict=True
    )
    return [x.new_empty(x.shape) if want else lse.new_empty(0) for x, want in pairs]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor, Tensor]) -> None:
    extras, ctx.options = ops.split(inputs[3:-3])
    ops.check_differentiable(inputs[0], extras)
    save(ctx, *inputs[:3], *output[:2], *extras, *inputs[-1])
    ctx.text, ctx.wanted = inputs[-2], [*ops.learned_of(ctx.needs[3:]), *ctx.needs[-1]]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    q, k, v, out, lse, *given = saved(ctx)
    dout, count = torch.zeros_like(out) if dout is None else dout, len(Extras._fields)
    settings = *given[:count], *ctx.options, ctx.text, given[count:]
    dq, dk, dv, *others = _backward_operator.registered(dout, q, k, v, out, lse, dlse, ctx.wanted, *settings)
    others = [x if want else None for x, want in zip(others, ctx.wanted, strict=True)]
    return dq, dk, dv, *ops.by_field(others[: len(LEARNED)]), None, None, others[len(LEARNED) :]


def _refuse(*_: Any) -> None:
    raise NotImplementedError(f"{ops.CUSTOM_TITLE} has no second derivative")


_forward_operator = define_operator(
    f"custom_attention(Tensor q, Tensor k, Tensor v, {schema_of(FIELDS)}, bool max_score, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    title=ops.CUSTOM_TITLE,
    flops=lambda *arguments: ops.flops(1, 1, *arguments[:-3]),
    save=_save,
    backward=_differentiate,
)
_backward_operator = define_operator(
    "custom_attention_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse,"
    f" bool[] wanted, {schema_of(FIELDS)}, {SCHEMA}) -> Tensor[]",
    _backward,
    _fake_backward,
    title=ops.CUSTOM_TITLE,
    flops=lambda dout, q, k, v, *rest: ops.flops(3, 2, q, k, v, *rest[4:-2]),
    backward=_refuse,
)
# A score function sees the sequence's index, so samples cannot be folded into the batch.
define_vmap(_forward_operator)
define_vmap(_backward_operator)


def call(score_mod: ScoreMod | None, max_score: bool, *arguments: Any) -> Any:
    """What `ops.attend` calls in place of its own operator."""
    if score_mod is None:
        results = _forward_operator.registered(*arguments, max_score, None, [])
    else:
        results = call_with(score_mod, "custom_attention", False, *arguments, max_score)
    return results if max_score else results[:2]
