"""The suites `models` and `hot`: the shapes and masks of real models, from `models.csv`."""

import dataclasses
import functools
import math
from typing import Any

import torch

from headway.bench.dense.terms import Terms
from headway.bench.dense.variants import Bias, Documents, Variant
from headway.bench.dense.workloads import Workload, table

# Each kind of packed row: its mask, its median length, and the standard deviation of that length's logarithm.
_PACKINGS = {"documents": ("causal", 2000, 1.0), "short-documents": ("causal", 250, 0.8), "images": ("none", 1500, 0.6)}


@dataclasses.dataclass(frozen=True)
class Packed(Documents):
    """Sequences of log-normal length, of which the last is cut to fit. headway takes them packed, and not as a mask."""

    median: int = 1
    spread: float = 0.0

    @functools.cached_property
    def _documents(self) -> list[int]:
        draw, lengths = self._draw(), []
        for _ in range(self.batch):
            room = self.q_len
            while room:
                lengths.append(min(room, math.ceil(draw.lognormvariate(math.log(self.median), self.spread))))
                room -= lengths[-1]
        return lengths

    def terms(self, device: torch.device) -> Terms:
        return super().terms(device)._replace(prepare=None)

    def small(self) -> Workload:
        return Workload.small(dataclasses.replace(self, median=max(1, self.median // 32)))

    def record(self, device: torch.device) -> dict[str, Any]:
        return super().record(device) | {"median_length": self.median}


class KeyMask(Variant):
    """Bools `[B, 1, 1, Lk]`, which show each entry from half of its keys to all of them.

    Every contender gets them as they are, in each call. None is told that what they hide is at the end.
    """

    variant = "key-mask"

    @functools.cached_property
    def _shown(self) -> list[int]:
        draw = self._draw()
        return [draw.randint(self.kv_len // 2, self.kv_len) for _ in range(self.batch)]

    @property
    def pairs(self) -> float:
        return self.q_len * sum(self._shown)

    def terms(self, device: torch.device) -> Terms:
        shown = (torch.arange(self.kv_len) < torch.tensor(self._shown)[:, None]).to(device)
        return Terms(lambda b, h, i, j: shown[b, j], key_mask=shown[:, None, None])


def _workload(mask: str, v_dim: int, **row: Any) -> Workload:
    """A single query is a step of generation, which has no backward."""
    row |= {"suite": "models", "v_dim": None if v_dim == row["head_dim"] else v_dim, "backward": row["q_len"] > 1}
    if mask in _PACKINGS:
        mask, median, spread = _PACKINGS[mask]
        return Packed(**row, mask=mask, median=median, spread=spread)
    if mask.startswith("window"):
        return Workload(**row, mask="causal", window=(int(mask.removeprefix("window")), 0))
    kind = {"key-mask": KeyMask, "bias": Bias}.get(mask)
    return kind(**row, mask="none") if kind else Workload(**row, mask=mask)


MODELS: dict[str, Workload] = {row["name"]: _workload(**row) for row in table("models.csv")}
HOT = {
    f"{name}_hot": dataclasses.replace(MODELS[name], suite="hot", name=f"{name}_hot", hot=True)
    for name in ("llama3_8b", "llama3_1b")
}
