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
from headway.dense.paged.problem import Inputs, Meta, Options, Problem, describe
from headway.device.tensors import Blank

_TENSORS = len(Inputs._fields)


class Prepared(NamedTuple):
    problem: Problem
    blanks: tuple[Blank, ...]


@functools.lru_cache(4096)
def _prepare(options: Options, *metas: Any) -> Prepared:
    problem = describe(Inputs(*(x and Meta(*x) for x in metas)), options)
    if options.backend not in (None, "reference"):
        raise ValueError(f"backend={options.backend!r} cannot serve this call: it has no paged kernel")
    out = Blank.of(problem.out_shape, problem.out_dtype, problem.device)
    return Prepared(problem, (out, Blank.of(problem.lse_shape, problem.lse_dtype, problem.device)))


def _run(tensors: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    metas = [None if x is None else (x.shape, x.stride(), x.dtype, x.device, not x.data_ptr() & 15) for x in tensors]
    problem, blanks = _prepare(options, *metas)
    out, lse = (blank.allocate() for blank in blanks)
    if lse.numel():
        reference.attend(problem, tensors, out, lse)
    return out, lse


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
