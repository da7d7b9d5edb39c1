"""Allocate and launch, as an operator that `torch.compile` can see.

Whatever follows from shapes, strides and options alone is worked out on the first such call, and kept.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, NO_EXTRAS, Extras, Options, present, schema_of, settings
from headway.call.checks import check_flag, check_types
from headway.call.pages import count_keys
from headway.call.problem import FP8
from headway.decode.paged import reference
from headway.decode.paged.launches import launches_for, scratch_size
from headway.decode.paged.plan import plan_for, refusal
from headway.decode.paged.problem import Meta, Problem, describe
from headway.runtime.backends import choose
from headway.runtime.card import Card
from headway.runtime.launch import Chain
from headway.runtime.operator import define_operator, intercepted, refuse_gradients
from headway.runtime.tensors import Blank, materialised

_TITLE = "paged_attention"
_EXTRAS, _OPTIONS = ([name for name in record._fields if FIELDS[name].paged] for record in (Extras, Options))
_TENSORS = ("q", "k_cache", "v_cache", "kv_lengths", "block_table", *_EXTRAS)


class Prepared(NamedTuple):
    """`blanks` are the output, the LSE and any scratch. With no `chain`, the reference serves the call."""

    problem: Problem
    blanks: tuple[Blank, ...]
    chain: Chain | None = None


def _chosen(problem: Problem) -> tuple[str, Card] | None:
    kernels, backend = ("hopper", "triton"), problem.options.backend
    return choose("paged attention", backend, kernels, problem.device, functools.partial(refusal, problem))


@functools.lru_cache(4096)
def _prepare(options: Options, names: tuple[str, ...], *metas: Any) -> Prepared:
    problem = describe({name: Meta(*x) for name, x in zip(names, metas, strict=True)}, options)
    chosen, device = _chosen(problem), problem.device
    blanks = [
        Blank.of(problem.shape_of("out"), problem.dtype_of("out"), device),
        Blank.of(problem.lse_shape, problem.lse_dtype, device),
    ]
    if chosen is None or 0 in problem.lse_shape:
        return Prepared(problem, tuple(blanks))
    plan = plan_for(problem, chosen[1])
    if plan.cut.split:
        blanks.append(Blank.of((scratch_size(problem, plan),), torch.float32, device))
    names += ("out", "lse", "scratch")[: len(blanks)]
    return Prepared(problem, tuple(blanks), Chain(launches_for(problem, plan), names))


def _run(tensors: dict[str, Tensor], options: Options) -> tuple[Tensor, Tensor]:
    given = [*map(materialised, tensors.values())]
    metas = [(x.shape, x.dtype, x.device, x.stride(), not x.data_ptr() & 15) for x in given]
    problem, blanks, chain = _prepare(options, tuple(tensors), *metas)
    if given[0].is_cpu and 0 not in problem.lse_shape:
        reference.check_keys(problem, tensors)
    # The allocator keeps each stream's blocks apart, and a graph's in a pool of its own: no two calls share scratch.
    results = [blank.allocate() for blank in blanks]
    if chain is not None:
        chain([x.view(torch.uint8) if x.dtype in FP8 else x for x in given] + results)
    elif 0 not in problem.lse_shape:
        reference.attend(problem, dict(zip(tensors, given, strict=True)), *results)
    return results[0], results[1]


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Options]:
    tensors = {name: x for name, x in zip(_TENSORS, arguments, strict=False) if x is not None}
    return tensors, Options(**dict(zip(_OPTIONS, arguments[len(_TENSORS) :], strict=True)))


def _traced(arguments: tuple[Any, ...]) -> Problem:
    tensors, options = _split(arguments)
    return describe({name: Meta(x.shape, x.dtype, x.device, (), True) for name, x in tensors.items()}, options)


def _flops(*arguments: Any) -> int:
    """As in PyTorch's own count for attention, a mask saves nothing."""
    problem = _traced(arguments)
    keys = count_keys(arguments[_TENSORS.index("kv_lengths")], problem.capacity)
    return 2 * problem.heads * problem.q_size * keys * (problem.dim + problem.v_dim)


_operator = define_operator(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor kv_lengths, Tensor? block_table,"
    f" {schema_of(_EXTRAS + _OPTIONS)}) -> (Tensor, Tensor)",
    lambda *arguments: _run(*_split(arguments)),
    lambda *arguments: _traced(arguments).fake_results(arguments[0]),
    title=_TITLE,
    flops=_flops,
).registered


def attend(q: Any, k_cache: Any, v_cache: Any, kv_lengths: Any, *, return_lse: bool, **keywords: Any) -> Any:
    """`paged_attention`, for the keywords that it was given."""
    check_flag("return_lse", return_lse)
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "kv_lengths": kv_lengths}
    if (table := keywords.pop("block_table", None)) is not None:
        tensors["block_table"] = table
    check_types(**tensors)
    extras, options = settings(k_cache, **keywords)
    if extras is not NO_EXTRAS:
        tensors |= present(extras)
    refuse_gradients(_TITLE, tensors.items(), ", or train with headway.attention")
    if intercepted(*tensors.values()):
        results = _operator(*[tensors.get(name) for name in _TENSORS], *[getattr(options, name) for name in _OPTIONS])
    else:
        results = _run(tensors, options)
    return results if return_lse else results[0]
