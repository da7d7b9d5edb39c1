"""A workload's tensors, and the standards that its results are held to."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.bench.depth.workloads import EPS, Workload, dtype_on
from headway.testing import depth_definition
from headway.testing.accuracy import Standard, Verdict, full_precision
from headway.testing.depth_definition import Results

Planes = Tensor | Sequence[Tensor]
"""A stack, or its planes apart."""

SAMPLED_TOKENS, FLOAT64_ELEMENTS = 256, 2**27


def run_calls(
    workload: Workload, sources: Tensor, queries: Tensor, attend: depth_definition.Attend
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the LSEs of each call."""
    parts = zip(workload.calls, queries.split([call.queries for call in workload.calls]), strict=True)
    results = [
        attend(sources if call.sources == len(sources) else sources[: call.sources], w, EPS) for call, w in parts
    ]
    return [out for out, _ in results], [lse for _, lse in results]


class Inputs:
    """Seeded normal values, with logits of standard deviation 1. Each call's queries follow those of the one before."""

    def __init__(self, workload: Workload, device: torch.device, seed: int) -> None:
        self.workload, self.device = workload, device
        self.counts = [call.queries for call in workload.calls]
        normal = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(seed))
        tokens, dim, dtype = workload.tokens, workload.dim, dtype_on(device)
        self.sources = normal(workload.calls[-1].sources, tokens, dim, dtype=dtype)
        self.queries = normal(sum(self.counts), dim, dtype=dtype) * dim**-0.5
        self._dout, self._dlse = normal(sum(self.counts), tokens, dim, dtype=dtype), normal(sum(self.counts), tokens)
        self.douts = self._dout.split(self.counts)
        self.dlses = [dlse if len(dlse) > 1 else None for dlse in self._dlse.split(self.counts)]
        for dlse in self._dlse.split(self.counts):
            dlse.mul_(len(dlse) > 1)
        self._stride = max(1, tokens // SAMPLED_TOKENS)

    def seeded(self, outs: Sequence[Planes], lses: Sequence[Planes]) -> tuple[list[Tensor], list[Tensor]]:
        """The calls' results that have a gradient, and those gradients, for `torch.autograd.grad`."""
        pairs: list[tuple[Tensor, Tensor]] = []
        for result, seed in zip((*outs, *lses), (*self.douts, *self.dlses), strict=True):
            if seed is not None:
                pairs += [(result, seed)] if isinstance(result, Tensor) else zip(result, seed, strict=True)
        return [result for result, _ in pairs], [seed for _, seed in pairs]

    def _sample(self, name: str, planes: Planes) -> Tensor:
        if name == "dqueries":
            return torch.stack(list(planes))
        return torch.stack([x.flatten(0, -1 if name == "lse" else -2)[:: self._stride] for x in planes])

    def _define(self, tokens: slice, dtype: torch.dtype) -> Results:
        def compute(sources: Tensor, queries: Tensor) -> Results:
            outs, lses = run_calls(self.workload, sources, queries, depth_definition.attend)
            return {"out": torch.cat(outs), "lse": torch.cat(lses)}

        inputs = {"sources": self.sources[:, tokens].to(dtype), "queries": self.queries.to(dtype)}
        results = depth_definition.differentiate(
            compute, inputs, {"out": self._dout[:, tokens], "lse": self._dlse[:, tokens]}
        )
        return {name: self._sample(name, x) for name, x in results.items()}

    @functools.cached_property
    def standards(self) -> dict[str, Standard]:
        """On sampled tokens, but for the queries' gradient, which sums over all. Float64 takes the tokens in pieces."""
        per_token = (len(self.sources) + len(self.queries)) * self.workload.dim
        step = max(1, FLOAT64_ELEMENTS // per_token // self._stride) * self._stride
        with full_precision():
            pieces = [self._define(slice(at, at + step), torch.float64) for at in range(0, self.workload.tokens, step)]
            truth = {name: torch.cat([piece[name] for piece in pieces], 1) for name in ("out", "lse", "dsources")}
            truth["dqueries"] = torch.stack([piece["dqueries"] for piece in pieces]).sum(0)
            return depth_definition.judge_by(truth, self._define(slice(None), self.sources.dtype))

    def judge(self, results: dict[str, Sequence[Planes]]) -> dict[str, Verdict]:
        """Each result is a list of groups of planes, such as one for each call."""
        samples = {name: self._sample(name, list(itertools.chain(*groups))) for name, groups in results.items()}
        return {name: self.standards[name].judge(x) for name, x in samples.items()}
