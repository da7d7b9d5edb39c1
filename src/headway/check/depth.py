"""Problems for `depth_attention`, and for the two phases that `nn.AttentionResiduals` runs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

import headway
from headway.check.dice import STORAGES, Dice, Verdicts, calls_for
from headway.depth import Norm, attend_block, merge_running_sum, normalize
from headway.testing import depth_definition
from headway.testing.depth_definition import Results

_CALLS = ("sequence", "merge", "stacked", "block", "sequence", "merge", "block", "normalize")
_EPS, _NORM_EPS = 1e-6, 0.25


class Variant(NamedTuple):
    """`weights` is the dtype of queries and gains. `features` are a merge's optional parts."""

    call: str
    dtype: torch.dtype
    weights: torch.dtype
    dim: int
    sources: int | None
    queries: int | None
    features: tuple[str, ...]

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        call, dtype = _CALLS[index % len(_CALLS)], dice.choice([*dice.halves, torch.float32])
        dim = dice.choice(
            [n for n in (59, 72, 128, 576, 1024, 2880, 4096, 5120, 7168) if n <= max(128, 4 * dice.longest)]
        )
        kinds = call, dtype, dice.choice([dtype, torch.float32]), dim
        if call in ("merge", "normalize"):
            norm = ("norm", "gain")[: dice.randint(call == "normalize", 2)]
            return cls(*kinds, None, None, norm + ("update",) * (call == "merge" and dice.chance(0.6)))
        most = min(64, 2 * dice.widest)
        return cls(*kinds, dice.count(most), dice.count(most), ())

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        planes = (self.sources or 1) + (self.queries or 1)
        count = dice.length(min(4 * dice.longest if dice.widest > 8 else 40, dice.budget // (planes * self.dim)))
        tokens = dice.choice([(count,), (2, -(-count // 2))])
        storage = dice.maybe(0.4, *STORAGES) or "contiguous"
        unused = dice.maybe(0.4 * (self.call != "normalize"), "sum" if self.call == "merge" else "lse")
        dice.tell(tokens=tokens, storage=storage, no_gradient_for=unused)
        for _ in calls_for(math.prod(tokens)):
            inputs = self._inputs(dice, (*tokens, self.dim))
            gradients = {
                name: dice.stored(dice.normal(*x.shape, dtype=x.dtype), storage)
                for name, x in self._defined(**inputs).items()
                if name != unused
            }
            stored = {name: dice.stored(x, storage) for name, x in inputs.items()}
            results = depth_definition.differentiate(lambda **given: self._ours(dice.backend, given), stored, gradients)
            standards = depth_definition.standards(self._defined, inputs, gradients)
            yield {name: standard.judge(results[name]) for name, standard in standards.items()}

    def _inputs(self, dice: Dice, plane: tuple[int, ...]) -> Results:
        """Logits have a standard deviation of 1."""
        if self.sources and self.queries:
            queries = dice.normal(self.queries, self.dim, dtype=self.weights, std=self.dim**-0.5)
            return {"sources": dice.normal(self.sources, *plane, dtype=self.dtype), "queries": queries}
        inputs = {"out": dice.normal(*plane, dtype=self.dtype)}
        if self.call == "merge":
            inputs |= {"lse": dice.normal(*plane[:-1]), "running": dice.normal(*plane, dtype=self.dtype)}
            inputs["query"] = dice.normal(self.dim, dtype=self.weights, std=self.dim**-0.5)
        if "update" in self.features:
            inputs["update"] = dice.normal(*plane, dtype=self.dtype)
        if "gain" in self.features:
            inputs["gain"] = dice.normal(self.dim, dtype=self.weights)
        return inputs

    def _defined(self, **x: Tensor) -> Results:
        if self.sources:
            out, lse = depth_definition.attend(x["sources"], x["queries"], _EPS)
            return {"out": out, "lse": lse} | ({"handed back": x["sources"] * 1} if self.call == "block" else {})
        hidden, results = x["out"], {}
        if self.call == "merge":
            p = results["sum"] = x["running"] + x.get("update", 0)
            z = rms_norm(p, [self.dim], eps=_EPS) @ x["query"].to(p.dtype)
            hidden = hidden + torch.sigmoid(z - x["lse"]).to(p.dtype)[..., None] * (p - hidden)
        if "norm" in self.features:
            hidden = (rms_norm(hidden, [self.dim], eps=_NORM_EPS) * x.get("gain", 1)).to(hidden.dtype)
        return results | {"hidden": hidden}

    def _ours(self, backend: str, x: Results) -> Results:
        norm = Norm(x.get("gain"), _NORM_EPS)
        if self.call == "normalize":
            return {"hidden": normalize(x["out"], norm, backend=backend)}
        if self.call == "merge":
            tensors = (x["out"], x["lse"], x["running"], x["query"])
            fused = norm if "norm" in self.features else None
            hidden, running = merge_running_sum(*tensors, update=x.get("update"), norm=fused, backend=backend)
            return {"hidden": hidden, "sum": running}
        if self.call == "stacked":
            out, lse = headway.depth_attention(x["sources"], x["queries"], return_lse=True, backend=backend)
            return {"out": out, "lse": lse}
        sources = x["sources"].unbind()
        results = (
            attend_block(sources, x["queries"], backend=backend)
            if self.call == "block"
            else headway.depth_attention(sources, x["queries"], return_lse=True, backend=backend)
        )
        return dict(zip(("out", "lse", "handed back"), map(torch.stack, results), strict=False))
