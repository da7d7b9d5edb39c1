"""Refuse the keywords that a model's attention depends on, and that headway does not know.

A layer also passes on whatever the model's caller gave, such as labels. Eager attention ignores those, so they are told
apart by the code that names them.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from headway.integrations.transformers.calls import NO_WEIGHTS

# Each is either read by `attend`, or says nothing that the mask does not.
_KNOWN = frozenset(
    """is_causal sliding_window cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx position_ids
    cache_position deterministic output_attentions use_cache num_items_in_batch""".split()  # noqa: SIM905
)
# What the scheduler of continuous batching adds. The last two are for the logits.
_OF_STEPS = frozenset(
    """cache read_index write_index block_table k_cache v_cache max_seqlen_q max_seqlen_k logits_indices
    logits_processor_args""".split()  # noqa: SIM905
)
_UNSERVED = {"block_indices": "block-sparse attention"}


def _mentions(function: Any, name: str) -> bool:
    """Whether the function has a parameter of that name, passes such a keyword, or looks one up."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    constants = [x for c in code.co_consts for x in (c if isinstance(c, tuple) else (c,))]
    return name in constants or name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


_verdicts: dict[tuple[Any, str, bool], bool] = {}


@torch.compiler.assume_constant_result
def _matters(layer: Any, name: str, holds_tensor: bool) -> bool:
    """Whether eager attention reads the keyword, or the layer itself passes it as a tensor."""
    key = layer, name, holds_tensor
    if key not in _verdicts:
        eager = getattr(sys.modules.get(layer.__module__), "eager_attention_forward", None)
        if eager is None:
            _verdicts[key] = holds_tensor
        else:
            _verdicts[key] = _mentions(eager, name) or (holds_tensor and _mentions(layer.forward, name))
    return _verdicts[key]


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(_holds_tensor(x) for x in value) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def check_keywords(module: Any, extras: dict[str, Any]) -> None:
    if extras.get("output_attentions"):
        raise NotImplementedError(NO_WEIGHTS)
    for name, value in extras.items():
        if value is None or name in _KNOWN:
            continue
        if name in _UNSERVED:
            raise NotImplementedError(f"headway cannot honour {name}, of {_UNSERVED[name]}: use 'sdpa'")
        if _matters(type(module), name, _holds_tensor(value)):
            raise NotImplementedError(
                f"headway does not know the keyword {name!r}, which {type(module).__name__} passes to its attention, "
                "and which may change the result: use attn_implementation='eager'"
            )


def check_step_keywords(module: Any, extras: dict[str, Any], unserved: dict[str, Any]) -> None:
    """For a step of continuous batching, in which each of `unserved` must be None."""
    for name, value in unserved.items():
        if value is not None:
            raise NotImplementedError(
                f"headway cannot honour {name} in continuous batching, and {type(module).__name__} passes it: "
                "use generate"
            )
    check_keywords(module, {name: x for name, x in extras.items() if name not in _OF_STEPS})
