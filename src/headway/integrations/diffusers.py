"""headway as the attention of diffusers' models.

Newer processors call diffusers' dispatcher, where headway becomes a back end. The older ones, of which there are
dozens, and a few layers call `F.scaled_dot_product_attention` in the midst of their own work. Each of those gets a
subclass with the very same code, in which `F` leads to headway. So nothing is copied, other models are left as they
are, and no other operation pays for the switch.
"""

import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headway import api
from headway.call.problem import MAX_DIM
from headway.compat.sdpa import scaled_dot_product_attention

try:
    from diffusers import DiffusionPipeline, ModelMixin
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
except ImportError as error:
    raise ImportError("this integration needs diffusers: pip install diffusers") from error

__all__ = ["disable", "enable"]


@functools.cache
def _warn_of_width(size: int) -> None:
    warnings.warn(f"headway leaves heads of size {size} to PyTorch, since its own end at {MAX_DIM}", stacklevel=3)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Some VAEs have one head of 640 or 1024, which must not stop the rest of a pipeline from being switched."""
    size = max(query.shape[-1], value.shape[-1])
    if size <= MAX_DIM:
        return scaled_dot_product_attention(query, key, value, *args, **kwargs)
    if not torch.compiler.is_compiling():
        _warn_of_width(size)
    return nn.functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """The dispatcher's back end, over `[B, L, H, D]`. It is passed only the arguments that it names."""
    if _parallel_config is not None:
        raise NotImplementedError("headway's back end cannot honour diffusers' parallel_config")
    if return_lse:
        raise NotImplementedError("headway's back end, like diffusers' native one, does not take return_lse")
    if attn_mask is None and not dropout_p and not is_causal and query.shape[:1] == key.shape[:1]:  # noqa: SIM102
        if query.shape[2] == key.shape[2] == value.shape[2] and max(query.shape[3], value.shape[3]) <= MAX_DIM:
            return api.attention(query, key, value, scale=scale)
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):  # diffusers' mask of keys
        attn_mask = attn_mask[:, None, None]
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = _sdpa(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out.transpose(1, 2)


def _register() -> Any:
    """The names of back ends are a closed enum, so this adds a member as its metaclass would."""
    name: Any = str.__new__(AttentionBackendName, "headway")
    name._name_, name._value_ = "HEADWAY", "headway"
    AttentionBackendName._member_map_["HEADWAY"] = AttentionBackendName._value2member_map_["headway"] = name
    type.__setattr__(AttentionBackendName, "HEADWAY", name)
    _AttentionBackendRegistry.register(name)(_attend)
    return name


_BACKEND = _register()


def _copy(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    copy = types.ModuleType(f"headway's {module.__name__}")
    vars(copy).update({name: x for name, x in vars(module).items() if not name.startswith("__")} | changes)
    return copy


_FUNCTIONAL = _copy(nn.functional, scaled_dot_product_attention=_sdpa)
# What a global name may stand for on the way to PyTorch's function, and what takes its place.
_DETOURS = {id(nn.functional): _FUNCTIONAL, id(nn): _copy(nn, functional=_FUNCTIONAL)}


def _detoured(method: Any) -> types.FunctionType | None:
    """The same function with other globals, if it calls PyTorch's attention through one of them."""
    if not isinstance(method, types.FunctionType) or "scaled_dot_product_attention" not in method.__code__.co_names:
        return None
    scope, names = method.__globals__, method.__code__.co_names
    changes = {name: _DETOURS[id(scope[name])] for name in names if id(scope.get(name)) in _DETOURS}
    if not changes:
        return None
    # torch.compile keeps its graphs on the code object, and finds globals by their module's name.
    scope = {name: x for name, x in scope.items() if name != "__name__"} | changes
    copy = types.FunctionType(method.__code__.replace(), scope, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = method.__kwdefaults__, method.__annotations__
    return copy


@functools.cache
def _switched(cls: type) -> type | None:
    """A subclass that attends with headway, or None if `cls` never calls PyTorch's attention."""
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    methods = {name: copy for name, x in members.items() if (copy := _detoured(x)) is not None}
    if not methods:
        return None

    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (cls,), self.__getstate__()

    return type(cls.__name__, (cls,), methods | {"_headway_original": cls, "__reduce_ex__": reduce})


def _blank(cls: type) -> Any:
    """For pickle, which cannot find a made class by its name."""
    return object.__new__(_switched(cls) or cls)


def _parts(model: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each module and processor with its path, and whether it is a processor."""
    if isinstance(model, DiffusionPipeline):
        roots = {name: x for name, x in model.components.items() if isinstance(x, ModelMixin)}
    elif isinstance(model, nn.Module):
        roots = {"": model}
    else:
        raise TypeError(f"model must be a torch.nn.Module or a DiffusionPipeline, got {type(model).__name__}")
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            yield path, module, False
            if hasattr(module, "set_processor") and getattr(module, "processor", None) is not None:
                yield path, module.processor, True


def enable(model: Any) -> None:
    """Switch a model, or each diffusers model of a pipeline, to headway in place. Its weights are not touched.

    Processors that attend in some other way stay as they are, and a warning names them.
    """
    dispatching, direct = [], []
    others: dict[str, str] = {}
    for path, part, is_processor in _parts(model):
        if getattr(part, "_parallel_config", None) is not None:
            raise NotImplementedError("headway cannot serve a model under diffusers' context parallelism")
        cls: type = getattr(type(part), "_headway_original", type(part))
        switched, dispatches = _switched(cls), hasattr(part, "_attention_backend")
        if dispatches:
            dispatching.append(part)
        if switched is not None:
            direct.append((part, switched))
        elif is_processor and not dispatches:
            others.setdefault(cls.__name__, path)
    left = ", ".join(f"{name} (at {path or 'the top'})" for name, path in others.items())
    if not dispatching and not direct:
        raise ValueError(f"model has no attention that headway can switch{left and ', only '}{left}")
    if left:
        warnings.warn(f"headway leaves these processors as they are: {left}", stacklevel=2)
    for part in dispatching:
        if part._attention_backend is not _BACKEND:
            part._headway_replaced, part._attention_backend = part._attention_backend, _BACKEND
    for part, switched in direct:
        part.__class__ = switched


def disable(model: Any) -> None:
    """Undo `enable`."""
    for _, part, _ in _parts(model):
        replaced = vars(part).pop("_headway_replaced", None)
        if getattr(part, "_attention_backend", None) is _BACKEND:
            part._attention_backend = replaced
        if hasattr(type(part), "_headway_original"):
            part.__class__ = type(part)._headway_original
