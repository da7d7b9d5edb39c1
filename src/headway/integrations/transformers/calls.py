"""What a model was called with, for the masks that it makes during that call.

transformers tells the maker of a mask about neither documents nor the cache, and some models, such as ModernBERT, keep
their `position_ids` from the attention function too. So each model that takes headway gets a pair of hooks.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from headway.integrations.transformers import documents
from headway.runtime.private_torch import forward_hooks

NAME = "headway"
PACKED_CACHE = (
    "headway cannot continue from a cache of packed documents, since later tokens would see them all. "
    "Give each document a row of its own, or pass an attention_mask if the falling position_ids mark no documents"
)
PACKED_STEP = (
    "headway cannot keep packed documents apart in a static cache, or in one that already holds tokens. "
    "Pass no cache, or pass an attention_mask if the falling position_ids mark no documents"
)
NO_MASK = "headway cannot keep packed documents apart in a model that makes no mask: give each a row of its own"
NO_WEIGHTS = "output_attentions needs attn_implementation='eager': headway stores no weights"


class Call:
    """One call of a model."""

    def __init__(self, given: dict[str, Any], takes_text: bool) -> None:
        self.cache = _cache_among(given.get("past_key_values"), given.get("cache"))
        self.attends_across = given.get("encoder_hidden_states") is not None
        self.bounds, self.labels = given.get("cu_seq_lens_q"), given.get("seq_idx")
        # Beside a mask, positions also fall at padding. An image's fall at each of its rows or frames.
        positions = given.get("position_ids") if takes_text and given.get("attention_mask") is None else None
        if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
            positions = positions[0]  # Multimodal models put the text's ahead of their three spatial ones.
        self.positions = positions if isinstance(positions, Tensor) and positions.ndim == 2 else None
        self.found: Tensor | None = None
        self._looked = self.began = False

    def _read(self, batch: int, length: int) -> Tensor | None:
        if self.bounds is not None:
            return documents.from_bounds(self.bounds, batch, length)
        for x, read in ((self.labels, documents.from_labels), (self.positions, documents.from_positions)):
            if x is not None and x.ndim == 2 and x.shape[1] == length and (len(x) == 1 or len(x) == batch):
                return read(x)
        return None

    def documents(self, batch: int, length: int) -> Tensor | None:
        """The ids for a pass with no past, or None for one document to a row. All its masks share one wait."""
        if not self._looked:
            ids = self._read(batch, length) if length > 1 else None
            plain = ids is None or (documents.readable(ids) and not documents.several(ids))
            self.found, self._looked, self.began = None if plain else ids, True, True
        return self.found if self.found is not None and self.found.shape[1] == length else None

    def check_unmasked(self, batch: int, length: int) -> None:
        """Refuse documents in a layer that has no mask to carry them, as it would need when it is run again."""
        if not self.attends_across and (ids := self.documents(batch, length)) is not None:
            documents.refuse(documents.several(ids), NO_MASK)

    def check_step(self, batch: int, length: int, past: int | Tensor, may_wait: bool) -> None:
        """Refuse documents that start in a pass whose keys come from a cache."""
        if self._looked:
            return
        self._looked = True
        if length > 1 and (ids := self._read(batch, length)) is not None:
            documents.refuse(documents.several(ids), PACKED_STEP)
        positions = self.positions
        if positions is not None and may_wait and documents.readable(positions):
            # Any other fall may follow a cache that was cropped.
            last = getattr(self.cache, "_headway_last_position", past - 1)
            documents.refuse(((positions[:, 0] == 0) & (last > 0) & (past > 0)).any(), PACKED_STEP)


class _Thread(threading.local):
    """The calls under way, outermost first. torch.compile replays a change to the list, but not one to its holder."""

    def __init__(self) -> None:
        self.calls: list[Call] = []


_thread = _Thread()


def current() -> Call | None:
    """The innermost call of a model that has headway for its attention."""
    return _thread.calls[-1] if _thread.calls else None


def _cache_among(*values: Any) -> Any:
    for x in values:
        if isinstance(x, Cache):
            return x
    return None


def _enter(names: tuple[str, ...], served: bool, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if model.config._attn_implementation != NAME:
        return
    given = {names[i]: x for i, x in enumerate(args[: len(names)])} | kwargs
    call = Call(given, "input_ids" in names)
    _thread.calls.append(call)
    asked = given.get("output_attentions")  # which some models, such as GPT-2, keep from their layers
    if served and (model.config.output_attentions if asked is None else asked):
        raise NotImplementedError(NO_WEIGHTS)
    packed = getattr(call.cache, "_headway_documents", None)
    if packed is not None:
        documents.refuse(documents.several(packed) & (call.cache.get_seq_length() > 0), PACKED_CACHE)
        if documents.readable(packed):
            call.cache._headway_documents = None


def _leave(model: Any, args: Any, output: Any) -> None:
    """Leave on the cache what the next call must know. It then follows the cache into its copies."""
    if not _thread.calls or model.config._attn_implementation != NAME:
        return
    call = _thread.calls.pop()
    if call.found is None and call.positions is None:
        return
    results = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
    cache = _cache_among(call.cache, *results)
    if cache is not None and call.began:
        cache._headway_documents = call.found
    if cache is not None and call.positions is not None and documents.readable(call.positions):
        cache._headway_last_position = call.positions[:, -1].amin()


def _refuse_table(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "headway cannot serve this model, which picks its attention class from a table of its own: "
        "use another attn_implementation"
    )


def _is_served(model: Any) -> bool:
    """Whether its layers look their attention up. A model that attends by its own code still has its weights."""
    kinds = [x for x in type(model).__mro__ if issubclass(x, PreTrainedModel) and x is not PreTrainedModel]
    return any(hasattr(sys.modules.get(x.__module__), "ALL_ATTENTION_FUNCTIONS") for x in kinds)


def _watch(model: Any) -> None:
    for name, table in vars(sys.modules[type(model).__module__]).items():
        if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
            table.setdefault(NAME, _refuse_table)
    if _leave not in forward_hooks(model):
        names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        model.register_forward_pre_hook(functools.partial(_enter, names, _is_served(model)), with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


@functools.cache
def watch_models() -> None:
    """Hook each model as it takes headway. transformers asks this method both to build one and to switch one."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_watch(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        name = choose(model, *args, **kwargs)
        if name == NAME:
            for part in model.modules():
                if isinstance(part, PreTrainedModel):
                    _watch(part)
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_and_watch


@functools.cache
def watch_switches() -> None:
    """transformers switches no copy of a config, such as each of T5's stacks has. To or from headway, those follow."""
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(switch)
    def switch_copies_too(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        switch(model, attn_implementation, *args, **kwargs)
        if not isinstance(attn_implementation, str):
            return
        name = model.config._attn_implementation
        configs = [x for part in model.modules() if isinstance(x := getattr(part, "config", None), PreTrainedConfig)]
        switched = {type(x) for x in configs if x._attn_implementation == name}
        for x in configs:
            if type(x) in switched and NAME in (name, x._attn_implementation):
                x._attn_implementation_internal = name

    PreTrainedModel.set_attn_implementation = switch_copies_too
