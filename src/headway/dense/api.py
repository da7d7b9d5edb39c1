"""From the keywords of a dense call to its operator, or to its plan."""

import functools
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import named_settings, settings
from headway.call.checks import check_flag
from headway.call.custom.calls import with_function
from headway.call.problem import FP8, describe
from headway.dense import custom_ops, forward_mode, ops, passes  # noqa: F401 (forward_mode registers its rules)
from headway.dense.plan.planner import with_candidates
from headway.dense.tilings import Plan
from headway.runtime.card import card_of
from headway.runtime.operator import intercepted
from headway.runtime.private_torch import any_autocast


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast as autocast does for `scaled_dot_product_attention`. What it would not cast is left to the checks."""
    if not any_autocast() or not isinstance(q, Tensor):
        return q, k, v
    device = q.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v
    dtype, eligible = torch.get_autocast_dtype(device), (torch.float16, torch.bfloat16, torch.float32)
    q, k, v = (x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x for x in (q, k, v))
    return q, k, v


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    score_mod: Any = None,
    return_max_score: bool = False,
    **keywords: Any,
) -> Any:
    """`attention` with every keyword of `settings`, such as the `finite_minimum` that drop-ins need."""
    if return_lse is not False:
        check_flag("return_lse", return_lse)
    if any_autocast():
        q, k, v = _autocast(q, k, v)
    extras, options = settings(k, **keywords)
    if score_mod is not None or return_max_score is not False:
        through = functools.partial(custom_ops.call, score_mod, check_flag("return_max_score", return_max_score))
        return ops.attend(q, k, v, extras, options, return_lse, through=through)
    return ops.attend(q, k, v, extras, options, return_lse)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **keywords: Any) -> Any:
    hints = keywords.pop("max_seqlen_q", None), keywords.pop("max_seqlen_k", None)
    return attend(q, k, v, packing=(cu_seqlens_q, cu_seqlens_k, *hints), **keywords)


def attention_transposed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention` over `[B, H, L, D]`, with an output and gradients that are stored as `[B, L, H, D]`.

    Four views would do that too, and add half to a small call's host time.
    """
    if intercepted(q, k, v):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return attend(q, k, v, **options).transpose(1, 2)
    return ops.attend(*_autocast(q, k, v), *settings(k, layout="bhsd", **options), False, True)


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, score_mod: Any = None, **options: Any
) -> Plan:
    """The plan that `attention` would follow for these arguments. It compiles and runs nothing. Print it to read it."""
    check_flag("return_lse", return_lse)
    max_score = check_flag("return_max_score", options.pop("return_max_score", False))
    problem = describe(*_autocast(q, k, v), *named_settings(k, options))
    output_only = problem.dtype in FP8 and not (return_lse or max_score)
    problem = problem._replace(options=problem.options._replace(output_only=output_only), max_score=max_score)
    if score_mod is not None:
        problem = with_function(problem, score_mod, q)
    return with_candidates(passes.plan_for(problem), problem, card_of(problem.device))
