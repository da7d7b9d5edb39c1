"""Allocate and launch, as an operator that `torch.compile` can see.

Whatever follows from shapes, strides and options alone is worked out on the first such call, and kept.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headway.dense.ops import intercepted
from headway.dense.paged import reference
from headway.dense.paged.launches import launches_for, scratch_size
from headway.dense.paged.plan import plan_for, refusal
from headway.dense.paged.problem import FP8, Inputs, Meta, Options, Problem, describe
from headway.device.backends import choose
from headway.device.card import Card
from headway.device.launch import Chain
from headway.device.tensors import Blank, materialised

_TENSORS = len(Inputs._fields)


class Prepared(NamedTuple):
    """`blanks` are the output, the LSE and any scratch. With no `chain`, the reference serves the call."""

    problem: Problem
    blanks: tuple[Blank, ...]
    chain: Chain | None = None


def _chosen(problem: Problem) -> tuple[str, Card] | None:
    kernels, backend = ("hopper", "triton"), problem.options.backend
    return choose("paged attention", backend, kernels, problem.device, functools.partial(refusal, problem))


@functools.lru_cache(4096)
def _prepare(options: Options, *metas: Any) -> Prepared:
    problem = describe(Inputs(*(x and Meta(*x) for x in metas)), options)
    chosen, device = _chosen(problem), problem.device
    blanks = [
        Blank.of(problem.out_shape, problem.out_dtype, device),
        Blank.of(problem.lse_shape, problem.lse_dtype, device),
    ]
    if chosen is None or 0 in problem.lse_shape:
        return Prepared(problem, tuple(blanks))
    plan = plan_for(problem, chosen[1])
    if plan.cut.split:
        blanks.append(Blank.of((scratch_size(problem, plan),), torch.float32, device))
    names = [name for name, x in zip(Inputs._fields, metas, strict=True) if x]
    names += ["out", "lse", "scratch"][: len(blanks)]
    return Prepared(problem, tuple(blanks), Chain(launches_for(problem, plan), names))


def _run(tensors: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    given = [None if x is None else materialised(x) for x in tensors]
    metas = [None if x is None else (x.shape, x.stride(), x.dtype, x.device, not x.data_ptr() & 15) for x in given]
    problem, blanks, chain = _prepare(options, *metas)
    # The allocator keeps each stream's blocks apart, and a graph's in a pool of its own: no two calls share scratch.
    results = [blank.allocate() for blank in blanks]
    if chain is not None:
        chain([x.view(torch.uint8) if x.dtype in FP8 else x for x in given if x is not None] + results)
    elif 0 not in problem.lse_shape:
        reference.attend(problem, Inputs(*given), *results)
    return results[0], results[1]


@torch.library.custom_op(
    "headway::paged_attention",
    mutates_args=(),
    schema=(
        "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor kv_lengths, Tensor? block_table, Tensor? q_offset, "
        "Tensor? q_lengths, Tensor? alibi_slopes, Tensor? sinks, Tensor? q_descale, Tensor? k_descale, "
        "Tensor? v_descale, str layout, SymInt? left, SymInt? right, SymInt? offset, float? scale, float? softcap, "
        "ScalarType? out_dtype, str? backend) -> (Tensor, Tensor)"
    ),
)
def operator(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _run(Inputs(*arguments[:_TENSORS]), Options(*arguments[_TENSORS:]))


@operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    metas = (None if x is None else Meta(x.shape, (), x.dtype, x.device, True) for x in arguments[:_TENSORS])
    problem, q = describe(Inputs(*metas), Options(*arguments[_TENSORS:])), arguments[0]
    out = q.new_empty(problem.out_shape, dtype=problem.out_dtype)
    return out, q.new_empty(problem.lse_shape, dtype=problem.lse_dtype)


def _refuse_gradients(tensors: Inputs) -> None:
    backward = torch.is_grad_enabled()
    forward = not torch.compiler.is_compiling() and forward_ad._current_level >= 0
    for name, x in zip(Inputs._fields, tensors, strict=True) if backward or forward else ():
        if x is not None and ((backward and x.requires_grad) or (forward and forward_ad.unpack_dual(x)[1] is not None)):
            raise ValueError(
                f"{name} requires a gradient, but paged_attention is for inference: detach it or use torch.no_grad(), "
                "or train with headway.attention"
            )


def attend(tensors: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """A plain eager call goes around the dispatcher, which would double its host time."""
    _refuse_gradients(tensors)
    if intercepted(*[x for x in tensors if x is not None]):
        return operator(*tensors, *options)  # type: ignore[no-any-return]
    return _run(tensors, options)
