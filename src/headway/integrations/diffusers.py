"""headway as the attention of diffusers' models.

Newer processors call diffusers' dispatcher, where headway becomes a back end. The older ones, of which there are
dozens, and a few layers call `F.scaled_dot_product_attention` in the midst of their own work. Each of those gets a
subclass with the very same code, in which `F` leads to headway. So nothing is copied, other models are left as they
are, and no other operation pays for the switch.
"""

import contextlib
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
from headway.runtime.private_torch import function_modes

try:
    from diffusers import DiffusionPipeline, ModelMixin
    from diffusers.hooks._helpers import AttentionProcessorRegistry
    from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
except ImportError as error:
    raise ImportError("this integration needs diffusers: pip install diffusers") from error

__all__ = ["disable", "enable"]


@functools.cache
def _warn_of_width(size: int) -> None:
    warnings.warn(f"headway leaves heads of size {size} to PyTorch, since its own end at {MAX_DIM}", stacklevel=3)


def _skips_scores(rows: int, keys: int) -> bool:
    """Perturbed-attention guidance replaces PyTorch's function, and only that, with one that returns the values."""
    return any(isinstance(mode, AttentionScoreSkipFunctionMode) for mode in function_modes()) and rows == keys


def _sdpa(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Some VAEs have one head of 640 or 1024, which must not stop the rest of a pipeline from being switched."""
    if _skips_scores(query.shape[-2], value.shape[-2]):
        return value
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
    if _skips_scores(query.shape[1], value.shape[1]):
        return value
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

    switched = type(cls.__name__, (cls,), methods | {"_headway_original": cls, "__reduce_ex__": reduce})
    with contextlib.suppress(ValueError):  # the guiders look a processor up by its exact class, and know only some
        AttentionProcessorRegistry.register(switched, AttentionProcessorRegistry.get(cls))
    return switched


def _blank(cls: type) -> Any:
    """For pickle, which cannot find a made class by its name."""
    return object.__new__(_switched(cls) or cls)


def _parts(model: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each module and processor with its path, and whether it surely attends."""
    if isinstance(model, DiffusionPipeline):
        roots = {name: x for name, x in model.components.items() if isinstance(x, ModelMixin)}
    elif isinstance(model, nn.Module):
        roots = {"": model}
    else:
        raise TypeError(f"model must be a torch.nn.Module or a DiffusionPipeline, got {type(model).__name__}")
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            yield path, module, False
            if callable(processor := getattr(module, "processor", None)):  # some layers have no `set_processor`
                yield path, processor, hasattr(module, "set_processor")


def _is_held(part: Any, switched: type) -> bool:
    """Whether something keeps the class's methods in use: a hook's wrapper of one, or a subclass such as FSDP's."""
    if type(part) is not switched and isinstance(part, switched):
        return True
    return any(name in vars(part) for name, x in vars(switched).items() if isinstance(x, types.FunctionType))


def _named(paths: dict[str, str]) -> str:
    return ", ".join(f"{name} (at {path or 'the top'})" for name, path in paths.items())


def enable(model: Any) -> None:
    """Switch a model, or each diffusers model of a pipeline, to headway in place. Its weights are not touched.

    Processors that attend in some other way, and layers that hooks have wrapped, stay as they are, with a warning.
    """
    dispatching, direct = [], []
    others: dict[str, str] = {}
    for path, part, attends in _parts(model):
        if getattr(part, "_parallel_config", None) is not None:
            raise NotImplementedError("headway cannot serve a model under diffusers' context parallelism")
        cls: type = getattr(type(part), "_headway_original", type(part))
        switched, supported = _switched(cls), getattr(part, "_SUPPORTED_BACKENDS", [_BACKEND])
        dispatches = hasattr(part, "_attention_backend") and _BACKEND in supported
        if dispatches:
            dispatching.append(part)
        if switched is None:
            if attends and not dispatches:
                others.setdefault(cls.__name__, path)
        elif isinstance(part, switched):
            direct.append((part, type(part)))
        elif _is_held(part, switched):
            others.setdefault(f"{cls.__name__} with hooks that were added before enable()", path)
        else:
            direct.append((part, switched))
    left = _named(others)
    if not dispatching and not direct:
        raise ValueError(f"model has no attention that headway can switch{left and ', only '}{left}")
    if left:
        warnings.warn(f"headway leaves these as they are: {left}", stacklevel=2)
    for part in dispatching:
        if part._attention_backend is not _BACKEND:
            part._headway_replaced, part._attention_backend = part._attention_backend, _BACKEND
    for part, switched in direct:
        part.__class__ = switched


def disable(model: Any) -> None:
    """Undo `enable`. Layers that have been wrapped since then stay switched, and a warning names them."""
    held: dict[str, str] = {}
    for path, part, _ in _parts(model):
        replaced = vars(part).pop("_headway_replaced", None)
        if getattr(part, "_attention_backend", None) is _BACKEND:
            part._attention_backend = replaced
        if (cls := getattr(type(part), "_headway_original", None)) is None:
            continue
        if _is_held(part, _switched(cls) or cls):
            held.setdefault(cls.__name__, path)
        else:
            part.__class__ = cls
    if held:
        warnings.warn(f"these stay with headway, since they were wrapped after enable(): {_named(held)}", stacklevel=2)
