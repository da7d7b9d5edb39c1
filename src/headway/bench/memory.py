"""Peak memory of a call."""

import gc
from collections.abc import Callable

import torch


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that one eager call holds at once beyond what was there before: results, saved tensors and scratch.

    None on the CPU. It counts the bytes asked for, so cached blocks and graph pools, which decide how requests are
    rounded, do not show. Call once beforehand, or whatever the first call sets up counts too.
    """
    if device.type != "cuda":
        return None
    gc.collect()  # or tensors that earlier calls left in cycles might be freed during this one, and hide its own
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
