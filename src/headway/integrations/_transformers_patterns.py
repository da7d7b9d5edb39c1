"""From transformers' description of a mask to a band and segments.

It describes a mask as a function of `(batch, head, query, key)`, built from the closures of its `masking_utils`. Those
are known here by their code.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

Request = dict[str, Any]
"""The arguments of transformers' `sdpa_mask`."""
Segments = tuple[Tensor, Tensor]
"""An id for each query and each key, `[B or 1, L]`."""

_AND = masking_utils.and_masks().__code__
_CAUSAL = masking_utils.causal_mask_function.__code__
_EVERYTHING = masking_utils.bidirectional_mask_function.__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, None).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(None).__code__


class Pattern(NamedTuple):
    """A row sees the keys that all of these allow. Padding is not part of it."""

    causal: bool
    window: tuple[int, int | None] | None = None
    segments: Segments | None = None
    has_documents: bool = False


def both(a: Segments | None, b: Segments) -> Segments:
    """Ids that agree where both pairs do. Each must fit 32 bits, so no third pair can join."""
    return b if a is None else (a[0] * 2**32 + b[0], a[1] * 2**32 + b[1])


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _terms(function: Any) -> Iterator[Any]:
    """The functions whose "and" this is."""
    if getattr(function, "__code__", None) is _AND:
        for part in _captured(function, "mask_functions"):
            yield from _terms(part)
    else:
        yield function


def _positions(request: Request) -> Segments:
    q_at = torch.arange(request["q_length"], device=request["device"]) + request["q_offset"]
    return q_at, torch.arange(request["kv_length"], device=request["device"]) + request["kv_offset"]


def recognise(request: Request, two_sided: bool, local_size: int | None) -> Pattern | None:
    """The function's pattern, or None if any part of it is unknown. The other arguments are its maker's hints."""
    function = request["mask_function"]
    if torch.compiler.is_compiling() and getattr(function, "__code__", None) is _AND:
        return None if request["use_vmap"] else _probe(request, two_sided, local_size)
    causal, lefts, rights, segments, has_chunks, has_documents = False, [], [], None, False, False
    for term in _terms(function):
        code = getattr(term, "__code__", None)
        if code is _CAUSAL:
            causal = True
        elif code is _WINDOW and _captured(term, "sliding_window") > 0:
            lefts.append(_captured(term, "sliding_window") - 1)
        elif code is _TWO_SIDED_WINDOW and _captured(term, "sliding_window") >= 0:
            lefts.append(_captured(term, "sliding_window"))
            rights.append(lefts[-1])
        elif code is _CHUNKS and not has_chunks:
            size, first = _captured(term, "chunk_size"), _captured(term, "left_padding")[:, None]
            q_at, kv_at = _positions(request)
            segments, has_chunks = both(segments, ((q_at - first) // size, (kv_at - first) // size)), True
        elif code is _DOCUMENTS and not has_documents:
            ids, (q_at, kv_at) = _captured(term, "packed_sequence_mask").long(), _positions(request)
            segments, has_documents = both(segments, (ids[:, q_at], ids[:, kv_at])), True
        elif code is not _EVERYTHING:
            return None
    window = (min(lefts), min(rights) if rights else None) if lefts else None
    return Pattern(causal, window, segments, has_documents)


def _probe(request: Request, two_sided: bool, local_size: int | None) -> Pattern:
    """torch.compile cannot look into a closure. But with no `use_vmap`, an "and" holds only transformers' own terms.

    `local_size` is then the window, or a chunk's size, which hides nothing more as a window. A document or a chunk
    starts at each position that cannot see the one before.
    """
    if two_sided:
        return Pattern(False, None if local_size is None else (local_size, local_size))
    (q_at, kv_at), device = _positions(request), request["device"]
    entries = torch.arange(request["batch_size"], device=device)[:, None]
    joined = request["mask_function"](entries, 0, kv_at[None], (kv_at[None] - 1).clamp(min=0))
    ids = (~joined).cumsum(1)
    window = None if local_size is None else (local_size - 1, None)
    return Pattern(True, window, (ids[:, q_at - request["kv_offset"]], ids))
