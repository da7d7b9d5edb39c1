"""Allocate and launch, as an operator that `torch.compile` can see.

Whatever follows from shapes, strides and options alone is worked out on the first such call, and kept.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, NO_EXTRAS, POSITIONAL, Extras, Options, present, schema_of, settings
from headway.call.checks import check_apart, check_flag, check_types, fill
from headway.call.custom.calls import SCHEMA, call_with, named
from headway.call.pages import count_keys
from headway.call.problem import FP8
from headway.decode.paged import launches, plan, prompts, reference, tokens
from headway.decode.paged.plan import plan_for
from headway.decode.paged.problem import Problem, describe
from headway.runtime.backends import choose
from headway.runtime.card import Card
from headway.runtime.launch import Chain, Launch, can_build
from headway.runtime.operator import define_operator, intercepted, refuse_gradients
from headway.runtime.tensors import Blank, Meta, is_lazy, located

_TITLE = "paged_attention"
_EXTRAS, _OPTIONS = ([name for name in record._fields if FIELDS[name].paged] for record in (Extras, Options))
_TENSORS = ("q", "k_cache", "v_cache", "kv_lengths", "block_table", "draft_mask", *_EXTRAS)
# Where these are tensors, `settings` has nothing to say of them, and would take time over each.
_AS_GIVEN = frozenset(_TENSORS) - {"q_offset", *POSITIONAL}


class Prepared(NamedTuple):
    """`blanks` are the output, unless it was given, and the LSE, unless it is scratch. With no `chain`, the reference
    serves."""

    problem: Problem
    blanks: tuple[Blank, ...]
    chain: Chain | None = None


def _refusal(problem: Problem, card: Card | None, backend: str) -> str | None:
    return plan.refusal(problem, card) or (prompts.refusal(problem, card) if backend == "hopper" else None)


def steps_on(problem: Problem, card: Card) -> launches.Steps:
    """Of the back end that the call takes on that card. Left to us, decodes alone take the portable kernel."""
    named = problem.options.backend
    if named == "hopper" or (named is None and plan.has_prompts(problem) and not prompts.refusal(problem, card)):
        steps = functools.partial(prompts.steps_for, problem, card)
        if named or can_build(lambda: steps().launches):
            return steps()
    return launches.steps_for(problem, plan_for(problem, card))


def resized(problem: Problem, card: Card) -> list[Launch]:
    """The launches of the same call at any other sizes. A kernel depends on those only through its plan."""
    found: dict[Any, list[Launch]] = {}
    for each in plan.other_sizes(problem):
        own = plan_for(each, card)
        if (key := (own.cut, own.merge_depth, plan.has_prompts(each), prompts.sized_by(each, card))) not in found:
            found[key] = steps_on(each, card).launches
    return [launch for each in found.values() for launch in each]


@functools.lru_cache(4096)
def _prepare(
    options: Options, batch_invariant: bool, score_mod: str | None, with_lse: bool, names: tuple[str, ...], *metas: Any
) -> Prepared:
    problem = describe(
        {name: Meta(*x) for name, x in zip(names, metas, strict=True)}, options, batch_invariant, score_mod
    )
    device, refusal = problem.device, functools.partial(_refusal, problem)
    chosen = choose("paged attention", options.backend, ("hopper", "triton"), device, refusal)
    blanks = {} if "out" in names else {"out": Blank.of(problem.shape_of("out"), problem.dtype_of("out"), device)}
    blanks["lse"] = Blank.of(problem.lse_shape, problem.lse_dtype, device)
    if chosen is None or 0 in (*problem.lse_shape, problem.sequences):
        return Prepared(problem, tuple(blanks.values()))
    steps, later = steps_on(problem, chosen[1]), functools.partial(resized, problem, chosen[1])
    scratch = steps.scratch if with_lse else steps.scratch | {"lse": blanks.pop("lse")}
    chain = Chain(steps.launches, (*names, *blanks), later, scratch=scratch)
    return Prepared(problem, tuple(blanks.values()), chain)


def _run(
    tensors: dict[str, Tensor], options: Options, batch_invariant: bool, score_mod: str | None, with_lse: bool = True
) -> tuple[Tensor, ...]:
    """The output, and the LSE, which may be left out unless the call is `with_lse`."""
    given, addresses, metas = located(tensors.values())
    problem, blanks, chain = _prepare(options, batch_invariant, score_mod, with_lse, tuple(tensors), *metas)
    if given[0].is_cpu and 0 not in problem.lse_shape:
        tokens.check_keys(problem, tensors)
    results = [*map(Blank.allocate, blanks)]
    given += results
    if (out := tensors.get("out")) is not None:
        if addresses.count(out.data_ptr()) > 1:
            check_apart("out", out, tensors)
        torch.autograd.graph.increment_version(out)
        results.insert(0, out)
    if chain is not None:
        chain(given, addresses)
    elif 0 not in problem.lse_shape:
        reference.attend(problem, dict(zip(tensors, given, strict=False)), *results)
    return tuple(results)


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Options, bool, str | None]:
    tensors = {name: x for name, x in zip(_TENSORS, arguments, strict=False) if x is not None}
    *values, batch_invariant, score_mod, captured = arguments[len(_TENSORS) :]
    return tensors | named(captured), Options(**dict(zip(_OPTIONS, values, strict=True))), batch_invariant, score_mod


def _traced(arguments: tuple[Any, ...]) -> Problem:
    tensors, options, _, score_mod = _split(arguments)
    return describe(
        {name: Meta.traced(x) for name, x in tensors.items()},
        options,
        False,
        score_mod or None,
    )


def _flops(*arguments: Any) -> int:
    """As in PyTorch's own count for attention, a mask saves nothing."""
    problem, tensors = _traced(arguments), _split(arguments)[0]
    if problem.packed and problem.sequences:
        pairs = count_keys(tokens.Tokens.of(problem, tensors).length, problem.capacity)
    else:
        pairs = problem.q_size * count_keys(tensors["kv_lengths"], problem.capacity)
    return 2 * problem.heads * pairs * (problem.dim + problem.v_dim)


_operator = define_operator(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor kv_lengths, Tensor? block_table,"
    f" Tensor? draft_mask, {schema_of(_EXTRAS + _OPTIONS)}, bool batch_invariant, {SCHEMA}) -> (Tensor, Tensor)",
    lambda *arguments: _run(*_split(arguments)),
    lambda *arguments: _traced(arguments).fake_results(arguments[0]),
    title=_TITLE,
    flops=_flops,
).registered


def attend(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    kv_lengths: Any,
    *,
    causal: bool = True,
    score_mod: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Any = None,
    **keywords: Any,
) -> Any:
    """`paged_attention`, for the keywords that it was given."""
    if return_lse is not False:
        check_flag("return_lse", return_lse)
    if batch_invariant is not False:
        check_flag("batch_invariant", batch_invariant)
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "kv_lengths": kv_lengths}
    others: dict[str, Any] = {}
    if out is not None:
        tensors["out"] = out
    check_types(**tensors)
    for name, x in keywords.items():
        (tensors if name in _AS_GIVEN and isinstance(x, Tensor) else others)[name] = x
    placed = score_mod is not None or "draft_mask" in tensors
    extras, options = settings(k_cache, causal=causal, placed=placed, **others)
    if q.dtype in FP8 and not return_lse:
        options = options._replace(output_only=True)
    if extras is not NO_EXTRAS:
        tensors |= present(extras)
    refuse_gradients(_TITLE, tensors.items(), ", or train with headway.attention")
    by_operator = intercepted(*tensors.values()) or score_mod is not None
    if by_operator or (out is not None and (out.stride()[-1:] != (1,) or is_lazy(out))):
        given = *[tensors.get(name) for name in _TENSORS], *[getattr(options, x) for x in _OPTIONS], batch_invariant
        results = _operator(*given, None, []) if score_mod is None else call_with(score_mod, _TITLE, True, *given)
        if out is not None:
            results = fill("out", out, results[0]), results[1]
    else:
        results = _run(tensors, options, batch_invariant, None, return_lse)
    return results if return_lse else results[0]
