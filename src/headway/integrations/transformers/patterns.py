"""From transformers' description of a mask to a band and segments.

It describes a mask as a function of `(batch, head, query, key)`, built from the closures of its `masking_utils`. Those
are known here by their code. A function with any other part has no pattern, and is evaluated instead.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from headway.integrations.transformers import calls, documents

Request = dict[str, Any]
"""The arguments of transformers' `sdpa_mask`."""
Segments = tuple[Tensor, Tensor]
"""An id for each query and each key, `[B or 1, L]`."""

_AND, _CHUNKS, _DOCUMENTS = "and_masks", "chunked_overlay", "packed_sequence_mask_function"
_WINDOW, _TWO_SIDED_WINDOW = "sliding_window_overlay", "sliding_window_bidirectional_overlay"
_REMAP = "remap_positions_for_packed_sequence"
_MAKERS = {
    name: inspect.unwrap(getattr(masking_utils, name))
    for name in (_AND, _CHUNKS, _DOCUMENTS, _WINDOW, _TWO_SIDED_WINDOW, _REMAP)
    if hasattr(masking_utils, name)
}
# For the code of each closure, its maker's name and parameters, which are all that it captures.
_CLOSURES = {
    code: (name, tuple(inspect.signature(maker).parameters))
    for name, maker in _MAKERS.items()
    for code in maker.__code__.co_consts
    if inspect.iscode(code)
}
_CAUSAL = masking_utils.causal_mask_function.__code__
_EVERYTHING = masking_utils.bidirectional_mask_function.__code__
# Three kinds of id share 64 bits, so a row may hold this many chunks or documents.
_IDS = 2**21


class Pattern(NamedTuple):
    """A row sees the keys that all of these allow. Padding is not part of it."""

    causal: bool
    window: tuple[int, int | None] | None = None
    segments: Segments | None = None
    has_documents: bool = False


class _Noted:
    """A closure beside its maker's name and arguments, since torch.compile cannot look into one."""

    def __init__(self, function: Callable[..., Tensor], maker: str, arguments: tuple[Any, ...]) -> None:
        self.function, self.maker, self.arguments = function, maker, arguments

    def __call__(self, *indices: Any) -> Tensor:
        return self.function(*indices)


def _noting(name: str, maker: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(maker)
    def make(*args: Any, **kwargs: Any) -> Any:
        function = maker(*args, **kwargs)
        if torch.compiler.is_compiling() and not kwargs and calls.current() is not None:
            return _Noted(function, name, args)
        return function

    return make


@functools.cache
def watch_makers() -> None:
    """Have the makers of closures note their arguments, only while a model that has headway is being compiled."""
    for name, maker in _MAKERS.items():
        setattr(masking_utils, name, _noting(name, maker))


def _origin(function: Any) -> tuple[str, tuple[Any, ...]]:
    """What kind of function this is, and the arguments that it was made from."""
    if isinstance(function, _Noted):
        return function.maker, function.arguments
    code = getattr(function, "__code__", None)
    if code is _CAUSAL or code is _EVERYTHING:
        return "causal" if code is _CAUSAL else "everything", ()
    if torch.compiler.is_dynamo_compiling() or code not in _CLOSURES:
        return "unknown", ()
    maker, names = _CLOSURES[code]
    captured = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    if captured.keys() != set(names):
        return "unknown", ()
    arguments = tuple(captured[name].cell_contents for name in names)
    return maker, arguments[0] if maker == _AND else arguments


def _terms(function: Any, positions: Tensor | None = None) -> list[tuple[str, tuple[Any, ...], Tensor | None]]:
    """The functions whose "and" this is, each with the positions that it is given in place of indices."""
    kind, arguments = _origin(function)
    if kind == _AND:
        return [term for part in arguments for term in _terms(part, positions)]
    if kind == _REMAP and positions is None:
        return _terms(*arguments)
    return [(kind, arguments, positions)]


def _indices(request: Request) -> Segments:
    q_at = torch.arange(request["q_length"], device=request["device"]) + request["q_offset"]
    return q_at, torch.arange(request["kv_length"], device=request["device"]) + request["kv_offset"]


def recognise(request: Request) -> Pattern | None:
    """The function's pattern, or None if any part of it is unknown."""
    causal, lefts, rights, ids, has_documents, remapped = False, [], [], [], False, False
    for kind, arguments, positions in _terms(request["mask_function"]):
        remapped = remapped or positions is not None
        if kind == "causal":
            causal = True
        elif kind == _WINDOW and arguments[0] > 0:
            lefts.append(arguments[0] - 1)
        elif kind == _TWO_SIDED_WINDOW and arguments[0] >= 0:
            lefts.append(arguments[0])
            rights.append(arguments[0])
        elif kind == _CHUNKS:
            size, first = arguments[0], arguments[1][:, None]
            ids.append([((at if positions is None else positions[:, at]) - first) // size for at in _indices(request)])
        elif kind == _DOCUMENTS and positions is None:
            ids.append([arguments[0].long()[:, at] for at in _indices(request)])
            has_documents = True
        elif kind != "everything":
            return None
    # transformers remaps only beside documents in which positions rise by 1. There a band is the same in both.
    if len(ids) > 3 or (remapped and not has_documents):
        return None
    segments = None
    for q_ids, kv_ids in ids:
        segments = (q_ids, kv_ids) if segments is None else (segments[0] * _IDS + q_ids, segments[1] * _IDS + kv_ids)
    window = (min(lefts), min(rights) if rights else None) if lefts else None
    return Pattern(causal, window, segments, has_documents)


def within(request: Request, pattern: Pattern | None, ids: Tensor) -> Request:
    """The request with each row held to its document, as transformers has it where there is no cache."""
    function, ids = request["mask_function"], ids.to(request["device"]).expand(request["batch_size"], -1)
    # Only chunks depend on where a document starts, and an unknown function may need the indices as they are.
    if _REMAP in _MAKERS and pattern is not None and pattern.segments is not None and not pattern.has_documents:
        function = getattr(masking_utils, _REMAP)(function, documents.places(ids))
    function = masking_utils.and_masks(function, masking_utils.packed_sequence_mask_function(ids))
    return request | {"mask_function": function}
