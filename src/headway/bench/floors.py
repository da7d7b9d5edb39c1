"""The least time that a piece of work can take on this device, from its measured rates."""

import functools
from typing import NamedTuple

import torch

from headway.bench.timing import Call, time_calls
from headway.testing.failure import Failure


class Rates(NamedTuple):
    """FLOPs a second in a large matmul, and bytes a second, read and written together, in a large elementwise op."""

    flops: float
    bytes: float

    def floor_ms(self, flops: float, bytes: float) -> float:
        return 1e3 * max(flops / self.flops, bytes / self.bytes)

    def __str__(self) -> str:
        return f"matmul {self.flops / 1e12:.3g} TFLOP/s, memory {self.bytes / 1e12:.3g} TB/s"


@functools.cache
def measure_rates(device: torch.device) -> Rates:
    """In bf16 on a GPU and float32 on the CPU, on normal values: zeros would let a card clock higher."""
    if device.type != "cuda":
        return Rates(_matmul_rate(device, 512, torch.float32), _memory_rate(device, 1 << 23))
    elements = min(1 << 28, torch.cuda.mem_get_info(device)[0] // 32)
    rates = Rates(_matmul_rate(device, 8192, torch.bfloat16), _memory_rate(device, elements))
    torch.cuda.empty_cache()
    return rates


def _matmul_rate(device: torch.device, n: int, dtype: torch.dtype) -> float:
    a, b, c = torch.randn(3, n, n, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    return 2 * n**3 / _seconds(lambda: torch.mm(a, b.mT, out=c), device)


def _memory_rate(device: torch.device, elements: int) -> float:
    x = torch.randn(elements, device=device, generator=torch.Generator(device).manual_seed(0))
    y = torch.empty_like(x)
    return 2 * x.nbytes / _seconds(lambda: torch.neg(x, out=y), device)


def _seconds(call: Call, device: torch.device) -> float:
    """The best time of a short run, since a floor should be what the device can do before it grows hot."""
    timing = time_calls({"rate": call}, device, budget_ms=15)["rate"]
    if isinstance(timing, Failure):
        raise RuntimeError(f"could not measure the rates of {device}: {timing}")
    return min(timing.times) / 1e3
