"""The mask that transformers asks for, in memory linear in length."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from headway.call.masks import Mask
from headway.integrations.transformers import calls, documents
from headway.integrations.transformers.patterns import Pattern, Request, Segments, recognise, within
from headway.runtime.private_torch import tree_map_only

_UNWATCHED = (
    "position_ids fall, as in packed documents, but headway did not see the model's call, and cannot keep them apart. "
    "Choose it by attn_implementation= or set_attn_implementation, and call the model itself, not its forward"
)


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
        # Tokenizers give a mask even where nothing is padded. One wait for the GPU then buys the plain kernels.
        may_wait = may_wait and self._padding is not None and documents.readable(self._padding)
        if may_wait and self._padding.all():
            self._padding = None
        self._dense: Tensor | None = None
        self._copies: dict[torch.device, LayerMask] = {}
        self.has_bounds = self.may_lack_documents = False
        self.may_blind_rows = self._may_blind_rows(pattern, may_wait)
        self.options = self._evaluate() if pattern is None else self._band(pattern) | self._hiding(pattern.segments)

    def _may_blind_rows(self, pattern: Pattern | None, may_wait: bool) -> bool:
        """Whether some row might see no key. A decoding step that cannot ask takes its own token to be real."""
        (_, _, q_len, kv_len), start = self.shape, self._offsets[1]
        if pattern is not None and self._padding is None:
            return False
        if pattern is not None and may_wait and pattern.segments is None:
            if q_len == 1:
                return not self._padding[:, start : start + kv_len].any(1).all()
            if pattern.window is None:
                return not self._padding[:, start].all()
        return q_len > 1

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
            return {} if segments is None else {"mask": Mask.from_segments(*segments)}
        (_, _, q_len, kv_len), start = self.shape, self._offsets[1]
        real = self._padding[:, start : start + kv_len]
        if q_len == 1 and segments is None:  # a decoding step cannot afford the launches that prepare a mask
            return {"bias": torch.where(real[:, None, None], 0.0, -torch.inf).float()}
        q_ids, kv_ids = segments or (torch.zeros((1, q_len), dtype=torch.int64, device=self.device), 0)
        return {"mask": Mask.from_segments(q_ids, torch.where(real, kv_ids, torch.iinfo(torch.int64).min))}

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
            return {"mask": Mask.from_function(function, batch, 1, q_len, kv_len, self.device)}

    def check_positions(self, positions: Tensor | None) -> None:
        """Refuse documents that only the layers were told of."""
        if self.may_lack_documents and positions is not None and positions.shape[1:] == self.shape[2:3]:
            documents.refuse(documents.several(documents.from_positions(positions)), _UNWATCHED)
            if documents.readable(positions):
                self.may_lack_documents = False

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
            moved.options = tree_map_only((Tensor, Mask), lambda x: x.to(device), self.options)
            moved.device, moved._copies = device, {}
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
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> LayerMask | None:
    """The entry of `AttentionMaskInterface`. As for eager attention, None stands only for a mask that hides nothing."""
    if isinstance(attention_mask, LayerMask):  # `generate` made it ahead of the model
        return attention_mask
    if attention_mask is not None and (attention_mask.ndim != 2 or len(attention_mask) != batch_size):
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
    whole = not isinstance(q_offset, Tensor) and q_offset == 0 and q_length == kv_length
    call, pattern, ids = calls.current(), recognise(request), None
    has_documents = pattern is not None and pattern.has_documents
    reads_call = call is not None and not (two_sided and (call.attends_across or not whole))
    if call is not None and reads_call:
        if not whole:
            call.check_step(batch_size, q_length, q_offset, may_wait)
        elif not has_documents or call.bounds is not None or call.labels is not None:
            ids = call.documents(batch_size, q_length)
    if ids is not None:
        request = within(request, pattern, ids)
        pattern = recognise(request)
    elif attention_mask is None and allow_is_bidirectional_skip:  # noqa: SIM102
        if mask_function is masking_utils.bidirectional_mask_function:
            return None
    mask = LayerMask(request, pattern, dtype, may_wait)
    mask.has_bounds = call is not None and reads_call and call.bounds is not None
    if call is None and whole and attention_mask is None:
        mask.may_lack_documents = pattern is not None and not has_documents and q_length > 1
    return mask
