"""Seeded draws of sizes, options and tensors."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from headway.runtime.card import interpreting
from headway.testing.accuracy import Verdict

T = TypeVar("T")
Verdicts = dict[str, Verdict]

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Storages whose rows start on multiples of 16 bytes, if their width does, and then the others.
ALIGNED = ("contiguous", "padded", "permuted")
STORAGES = (*ALIGNED, "misaligned", "spread", "transposed")
# The rule compares two largest errors. Among fewer independent roundings than this, either can be small by luck.
SAMPLES = 16
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Dice(random.Random):
    """All that a variant or a problem is drawn from. `tell` takes the facts of a problem, before its kernels run."""

    def __init__(
        self, key: str, backend: str, device: torch.device, longest: int, tell: Callable[..., None] = lambda **_: None
    ) -> None:
        super().__init__(key)
        self.backend, self.device, self.longest, self.tell = backend, device, longest, tell
        # The most sequences or heads, and the most elements in a matrix of all scores.
        self.widest, self.budget = max(4, longest // 64), 4 * longest**2
        self._generator = torch.Generator(device).manual_seed(self.getrandbits(63))

    @property
    def halves(self) -> list[torch.dtype]:
        """Triton's interpreter cannot compute in bfloat16."""
        return [torch.float16] + [torch.bfloat16] * 2 * (self.backend == "reference" or not interpreting())

    def chance(self, p: float) -> bool:
        return self.random() < p

    def maybe(self, p: float, *values: T) -> T | None:
        return self.choice(values) if self.chance(p) else None

    def features(self, names: Sequence[str], index: int) -> tuple[str, ...]:
        """Variants take turns to have each for certain, with a few others at random. Some have none."""
        turn = index % (len(names) + len(names) // 4)
        if turn % 5 == 0:
            return ()
        certain = names[turn - turn // 5 - 1]
        return tuple(name for name in names if self.chance(0.2) or name == certain)

    def count(self, most: int) -> int:
        """Log-uniform from 1."""
        return int(math.exp(self.random() * math.log(max(1, most) + 1)))

    def length(self, most: int) -> int:
        """From 1, and often within one of a tile's edge."""
        n = self.count(most) if self.chance(0.25) else self.randint(1, max(1, most))
        if self.chance(0.4):
            tile = self.choice([16, 64, 128])
            n = round(n / tile) * tile + self.randint(-1, 1) if n > tile / 2 else n
        return max(1, min(n, most))

    def lengths(self, count: int, most: int) -> list[int]:
        """One is not 0, but any other may be."""
        lengths = [self.length(most)]
        lengths += [self.choice([0, most]) if self.chance(0.25) else self.length(most) for _ in range(count - 1)]
        return self.sample(lengths, count)

    def ints(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def arange(self, n: int) -> Tensor:
        return torch.arange(n, device=self.device)

    def uniform_tensor(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator, device=self.device) * std).to(dtype)

    def broadcast(self, *shape: int) -> list[int]:
        return [n if self.chance(0.6) else 1 for n in shape]

    def stored(self, x: Tensor, storage: str = "contiguous") -> Tensor:
        """A copy of `x`, among bytes of 255: NaN in every float format."""
        order, sizes = list(range(x.ndim)), list(x.shape)
        if storage == "permuted":
            order[:-1] = self.sample(order[:-1], x.ndim - 1)
        elif storage == "transposed":
            order[-2:] = order[:-3:-1]
        elif storage == "padded":
            sizes = [n + self.randint(0, 1) for n in sizes[:-1]] + [n // 16 * 16 + 16 for n in sizes[-1:]]
        strides, step = [0] * x.ndim, 1 + (storage == "spread")
        for axis in reversed(order):
            strides[axis], step = step, step * max(1, sizes[axis])
        guard = 256 + (storage == "misaligned")
        memory = torch.full((step + 2 * guard,), -1, dtype=_BITS[x.itemsize], device=self.device)
        return memory.as_strided(x.shape, strides, guard).copy_(bits(x)).view(x.dtype)


def bits(x: Tensor) -> Tensor:
    return x.detach().view(_BITS[x.itemsize])


def poisoned(x: Tensor, real: Tensor) -> Tensor:
    """NaN but where `real`, which has the leading axes of `x`."""
    return bits(x).masked_fill(~real[(..., *[None] * (x.ndim - real.ndim))], -1).view(x.dtype)


def exactly(wrong: Tensor) -> Verdict:
    """For what allows no error. It counts the elements that are wrong."""
    return Verdict(int(wrong.sum()), 0)


def untouched_around(x: Tensor) -> Verdict:
    """Whether the memory around a `stored` tensor is as it was made."""
    memory = bits(x).as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0).clone()
    memory.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(-1)
    return exactly(memory != -1)


def calls_for(samples: int) -> range:
    """A problem whose results hold few independent `samples` of rounding is so many calls, each on new values."""
    return range(-(-SAMPLES // max(1, samples)))


def words(facts: Mapping[str, Any]) -> str:
    """On one line, without what is absent."""

    def word(x: Any) -> str:
        if isinstance(x, list | tuple):
            return ",".join(map(word, x[:12])) + ",..." * (len(x) > 12)
        return f"{x:.4g}" if isinstance(x, float) else str(x).removeprefix("torch.")

    given = {name: x for name, x in facts.items() if x is not None and x is not False and x != ()}
    return " ".join(name if x is True else f"{name}={word(x)}" for name, x in given.items())
