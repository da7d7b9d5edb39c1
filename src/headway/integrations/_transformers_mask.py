"""The mask that transformers asks for, in memory linear in length."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

import headway
from headway.integrations._transformers_patterns import Pattern, Request, Segments, both, recognise


class LayerMask:
    """What a model hands its layers as `attention_mask`: the arguments of `headway.attention`, found once for them all.

    Some models compute with their mask, or attend by their own code. To them it acts as the additive tensor
    `[B, 1, Lq, Lk]` of eager attention, which is made when first touched.
    """

    ndim = 4

    def __init__(self, request: Request, pattern: Pattern | None, dtype: torch.dtype, may_wait: bool) -> None:
        self.shape = torch.Size((request["batch_size"], 1, request["q_length"], request["kv_length"]))
        self.dtype, self.device, self._request = dtype, request["device"], request
        self._offsets, self._padding = (request["q_offset"], request["kv_offset"]), request["attention_mask"]
        self.has_attention_mask = self._padding is not None
        # Tokenizers give a mask even where nothing is padded. One wait for the GPU then buys the plain kernels.
        padding = self._padding if may_wait else None
        if padding is not None and not (masking_utils.is_tracing(padding) or padding.is_meta) and padding.all():
            self._padding = None
        self._segments = None if pattern is None else pattern.segments
        self._dense: Tensor | None = None
        self._packed: tuple[Tensor, dict[str, Any]] | None = None
        self._copies: dict[torch.device, LayerMask] = {}
        self.may_lack_documents = pattern is not None and pattern.causal and not pattern.has_documents
        self.options = self._evaluate() if pattern is None else self._band(pattern) | self._hiding(pattern.segments)

    def _band(self, pattern: Pattern) -> dict[str, Any]:
        (batch, _, q_len, kv_len), offset = self.shape, self._offsets[0] - self._offsets[1]
        options: dict[str, Any] = {"causal": pattern.causal, "window": pattern.window}
        if pattern.causal or pattern.window is not None:
            if isinstance(offset, Tensor):
                options["q_offset"] = offset.reshape(-1).expand(batch).contiguous()
            elif offset != kv_len - q_len:  # a static cache, whose steps must all fit one compiled graph
                options["q_offset"] = torch.full((batch,), offset, device=self.device) if q_len == 1 else offset
        return options

    def _hiding(self, segments: Segments | None) -> dict[str, Any]:
        """The option that hides the padding, and the keys of other segments."""
        if self._padding is None:
            return {} if segments is None else {"mask": headway.Mask.from_segments(*segments)}
        (_, _, q_len, kv_len), start = self.shape, self._offsets[1]
        real = self._padding[:, start : start + kv_len]
        if q_len == 1 and segments is None:  # a decoding step cannot afford the launches that prepare a mask
            return {"bias": torch.where(real[:, None, None], 0.0, -torch.inf).float()}
        q_ids, kv_ids = segments or (torch.zeros((1, q_len), dtype=torch.int64, device=self.device), 0)
        return {"mask": headway.Mask.from_segments(q_ids, torch.where(real, kv_ids, torch.iinfo(torch.int64).min))}

    def _evaluate(self) -> dict[str, Any]:
        batch, _, q_len, kv_len = self.shape
        if q_len == 1 or torch.compiler.is_compiling():
            return {"mask": masking_utils.sdpa_mask(**self._request, allow_is_causal_skip=False)}
        function = self._request["mask_function"]
        if self._padding is not None:
            function = masking_utils.and_masks(function, masking_utils.padding_mask_function(self._padding))
        function = masking_utils.add_offsets_to_mask_function(function, *self._offsets)
        # As transformers does, for the functions that index tensors.
        with masking_utils.TransformGetItemToIndex():
            return {"mask": headway.Mask.from_function(function, batch, 1, q_len, kv_len, self.device)}

    def within(self, source: Tensor, find_documents: Callable[[Tensor], Tensor | None]) -> dict[str, Any]:
        """`options`, with each row held to its document. Every layer has the same `source`, so it is read once."""
        if self._packed is None or self._packed[0] is not source:
            ids = find_documents(source)
            hiding = {} if ids is None else self._hiding(both(self._segments, (ids, ids)))
            self._packed = source, self.options | hiding
        return self._packed[1]

    def dense(self) -> Tensor:
        if self._dense is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            bools = masking_utils.sdpa_mask(**self._request, allow_is_causal_skip=False).to(self.device)
            self._dense = torch.where(bools, zero, torch.finfo(self.dtype).min)
        return self._dense

    @property
    def touched(self) -> bool:
        """Whether a model holds the dense tensor, which it may have changed in place."""
        return self._dense is not None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over devices moves its mask to each layer's, which must not make it dense."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype or self.touched:
            return self.dense().to(*args, **kwargs)
        device = target.device
        if device != self.device and device not in self._copies:
            moved = self._copies[device] = copy.copy(self)
            state = self.options, self._padding, self._segments
            state = tree_map_only((Tensor, headway.Mask), lambda x: x.to(device), state)
            moved.options, moved._padding, moved._segments = state
            moved.device, moved._packed, moved._copies = device, None, {}
        return self if device == self.device else self._copies[device]

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LayerMask, LayerMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), name)(*args)


# Python looks operators up on the class, and never asks `__getattr__`.
for _name in "getitem setitem len neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(LayerMask, f"__{_name}__", _on_dense(f"__{_name}__"))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    allow_is_bidirectional_skip: bool | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> LayerMask | None:
    """The entry of `AttentionMaskInterface`. As for eager attention, None stands only for a mask that hides nothing."""
    if isinstance(attention_mask, LayerMask):  # `generate` made it ahead of the model
        return attention_mask
    if attention_mask is None:
        if allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function:
            return None
    elif attention_mask.ndim != 2 or len(attention_mask) != batch_size:
        shape = list(attention_mask.shape)
        raise ValueError(f"attention_mask must be [{batch_size}, length], or have 4 axes, got {shape}")
    request = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        # A tensor is a static cache's own counter, which its first layer advances in place.
        "q_offset": q_offset.clone() if isinstance(q_offset, Tensor) else q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset),
        "use_vmap": use_vmap,
        "device": torch.device(device),
    }
    two_sided = allow_is_bidirectional_skip is not None  # the makers of causal masks leave it out
    # Neither is allowed where every step must fit one compiled graph.
    may_wait = bool(allow_is_bidirectional_skip or hints.get("allow_is_causal_skip"))
    return LayerMask(request, recognise(request, two_sided, local_size), dtype, may_wait)
