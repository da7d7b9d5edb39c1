"""vLLM's indexer lists positions in a request, and `sparse_mla` takes slots of the cache."""

import functools

import torch
from torch import Tensor

from headway.decode.latent.storage import View, view_of
from headway.integrations.vllm.kernels.slots import list_slots
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch


@functools.lru_cache(4096)
def slots_launch(positions: View, bounds: View, lengths: View, table: View, page_size: int) -> Launch:
    """Only the page size is compiled in."""
    given = {"positions": positions, "bounds": bounds, "lengths": lengths, "table": table}
    for name, view in given.items():
        if view.dtype != torch.int32 or (view.shape[-1] > 1 and view.strides[-1] != 1):
            raise ValueError(f"headway's vLLM back end needs {name} in int32, with a contiguous last axis")
    at = {name: Pointer(name, torch.int32, 4) for name in (*given, "slots", "counts")}
    tokens, width = positions.shape
    args = (
        *(at["positions"], Long(positions.strides[0]), width),
        *(at["bounds"], at["lengths"], lengths.shape[0]),
        *(at["table"], Long(table.strides[0]), table.shape[1] * page_size),
        *(at["slots"], at["counts"], page_size),
    )
    return Launch(list_slots, positions.device, (tokens,), args, num_stages=1)


def find_slots(
    positions: Tensor, bounds: Tensor, lengths: Tensor, table: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """The `indices` and `counts` for lists `[T, top_k]`. `bounds` gives each request's rows.

    A position outside its request is a gap, and so is every entry of a row outside all requests. vLLM leaves old values
    in the rows that pad a step.
    """
    slots, counts = positions.new_empty(positions.shape), positions.new_empty(len(positions))
    given = {"positions": positions, "bounds": bounds, "lengths": lengths, "table": table}
    slots_launch(*map(view_of, given.values()), page_size)(given | {"slots": slots, "counts": counts})
    return slots, counts
