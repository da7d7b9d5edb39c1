"""The shapes that dense attention is judged on, and the work that each one needs."""

import csv
import dataclasses
import functools
import random
from dataclasses import dataclass
from importlib import resources
from typing import Any, ClassVar

import torch

from headway.bench.dense.terms import Terms
from headway.call.arguments import Window

FORWARD, BOTH = PASSES = ("fwd", "fwd_bwd")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
MASKS = ("none", "causal", "lengths")
PEAKED_DEVIATION, _PEAKED = 8, "_peaked"


@dataclass(frozen=True)
class Workload:
    """With the mask "lengths", each batch entry's key count is uniform on `[kv_len / 2, kv_len]`.

    `kv_lengths` gives those counts instead. `layout` and `v_transposed` say how headway's tensors are stored.
    Each subclass in `variants.py` adds one feature, which `variant` names. `inputs` are "normal" or "peaked".
    `backend` is headway's, if it is not left to choose. `v_dim` is None where it equals `head_dim`.
    A `hot` row is timed at the card's power limit.
    """

    variant: ClassVar[str] = ""

    suite: str
    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str
    mask: str
    seed: int = 0
    scale: float | None = None
    layout: str = "bhsd"
    v_transposed: bool = False
    kv_lengths: tuple[int, ...] | None = None
    inputs: str = "normal"
    backend: str | None = None
    v_dim: int | None = None
    window: Window | None = None
    backward: bool = True
    hot: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.name}: dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}")
        if self.mask not in MASKS:
            raise ValueError(f"{self.name}: mask must be one of {', '.join(MASKS)}, got {self.mask!r}")
        if self.mask == "causal" and self.q_len != self.kv_len:
            raise ValueError(f"{self.name}: a causal row needs q_len == kv_len, since peers align the mask differently")
        if self.window and (self.q_len != self.kv_len or self.mask == "lengths"):
            raise ValueError(f"{self.name}: a window needs q_len == kv_len and no lengths, for the same reason")

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The keys of each batch entry."""
        if self.mask != "lengths":
            return [self.kv_len] * self.batch
        if self.kv_lengths is not None:
            return list(self.kv_lengths)
        name = self.name.removesuffix(_PEAKED) if self.inputs == "peaked" else self.name
        draw = random.Random(f"{self.seed} {name}")
        return [draw.randint(max(1, self.kv_len // 2), self.kv_len) for _ in range(self.batch)]

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def feature(self) -> str:
        """What a peer must have besides the mask, if anything."""
        return "window" if self.window else self.variant

    @property
    def fp8(self) -> bool:
        return DTYPES[self.dtype].itemsize == 1

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES if self.backward and not self.fp8 else (FORWARD,)

    @property
    def baseline(self) -> "tuple[str, Workload] | None":
        """A simpler problem on which headway is timed too, with a name for that call."""
        return ("headway-bf16", dataclasses.replace(self, dtype="bf16")) if self.fp8 else None

    def terms(self, device: torch.device) -> Terms:
        if self.window is None:
            return Terms()
        left, right = self._reach
        window = self.window[0], 0 if self.mask == "causal" else self.window[1]
        return Terms(lambda b, h, i, j: (j >= i - left) & (j <= i + right), window=window)

    @property
    def _reach(self) -> tuple[int, int]:
        """The most keys that a query sees on either side of its own, at equal lengths."""
        left, right = (self.kv_len - 1 if n is None else min(n, self.kv_len - 1) for n in self.window or (None, None))
        return left, 0 if self.mask == "causal" else right

    @property
    def pairs(self) -> float:
        """Of a query and a key that it sees, for one head of the whole batch."""
        if self.window:
            return self.batch * (self.q_len + sum(n * self.q_len - n * (n + 1) // 2 for n in self._reach))
        return sum(self.lengths) * ((self.q_len + 1) / 2 if self.mask == "causal" else self.q_len)

    def flops(self, pass_name: str) -> float:
        """Useful ones: two products for each pair that is seen, and five more in the backward."""
        over_keys, over_values = (1, 1) if pass_name == FORWARD else (4, 3)
        return 2 * (over_keys * self.head_dim + over_values * self.value_dim) * self.heads * self.pairs

    def bytes(self, pass_name: str) -> int:
        """Necessary ones. The forward moves Q, K, V and O once; the backward reads them again and moves gradients."""
        rows = self.batch * self.q_len * self.heads + sum(self.lengths) * self.kv_heads
        wider_output = self.batch * self.q_len * self.heads * self.fp8
        once = rows * DTYPES[self.dtype].itemsize * (self.head_dim + self.value_dim) + wider_output * self.value_dim
        return (1 if pass_name == FORWARD else 3) * once

    def work(self, pass_name: str) -> dict[str, float]:
        return {"flops": self.flops(pass_name), "bytes": self.bytes(pass_name)}

    def small(self) -> "Workload":
        """A shape of the same kind for the CPU, under a name of its own so that no one takes it for the real one."""
        kv_heads = min(self.kv_heads, 2)
        left, right = (n and n // 32 for n in self.window or (None, None))
        return dataclasses.replace(
            self,
            name=f"{self.name}_small",
            batch=min(self.batch, 2),
            heads=kv_heads * min(self.heads // self.kv_heads, 2),
            kv_heads=kv_heads,
            q_len=min(max(self.q_len // 32, 16), 512),
            kv_len=min(max(self.kv_len // 32, 16), 512),
            dtype=self.dtype if self.fp8 else "fp32",
            kv_lengths=None,
            hot=False,
            window=self.window and (left, right),
        )

    def peaked(self) -> "Workload":
        """The same row, lengths included, with a q so large that the scores' deviation is `PEAKED_DEVIATION`."""
        return dataclasses.replace(self, name=self.name + _PEAKED, inputs="peaked")

    def record(self, device: torch.device) -> dict[str, Any]:
        extras = ("scale", "layout", "v_transposed", "kv_lengths", "inputs", "backend", "v_dim", "window", "hot")
        return {
            "name": self.name,
            "suite": self.suite,
            "batch": self.batch,
            "seq_len": self.q_len,
            "kv_len": self.kv_len,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "dtype": str(DTYPES[self.dtype]).removeprefix("torch."),
            "mask": self.mask,
            "device": device.type,
            "seed": self.seed,
            **{name: getattr(self, name) for name in extras if getattr(self, name) != getattr(Workload, name)},
            **({"variant": self.variant} if self.variant else {}),
        }


def table(file: str) -> list[dict[str, Any]]:
    """The rows of one of this package's CSV files."""
    lines = resources.files(__package__).joinpath(file).read_text(encoding="utf-8").splitlines()
    return [
        {column: int(text) if text.isdigit() else text for column, text in row.items()} for row in csv.DictReader(lines)
    ]


@functools.cache
def all_workloads() -> dict[str, Workload]:
    """The rows of `workloads.csv`, by name."""
    return {row["name"]: Workload(**row) for row in table("workloads.csv")}
