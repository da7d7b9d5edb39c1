"""The suite `variants`: masks, changes to the scores, dropout and exact reruns. A class is one kind of row."""

import dataclasses
import functools
import itertools
import random

import torch
from torch import Tensor

import headway
from headway.bench.dense.terms import CHOSEN_BLOCK, Terms
from headway.bench.dense.workloads import DTYPES, FORWARD, Workload


def _triangle(n: int) -> int:
    return n * (n + 1) // 2


class Variant(Workload):
    """Its masks are given as shares of the length, so that a small row keeps their form."""

    def _draw(self) -> random.Random:
        return random.Random(f"{self.seed} {self.variant}")

    def _normal(self, device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(self._draw().getrandbits(63))
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    @property
    def plain(self) -> Workload:
        return Workload(**dataclasses.asdict(self))


class Documents(Variant):
    """Each batch entry is cut at random into eight."""

    variant = "documents"

    @functools.cached_property
    def _documents(self) -> list[int]:
        draw = self._draw()
        cuts = ([0, *sorted(draw.sample(range(1, self.q_len), 7)), self.q_len] for _ in range(self.batch))
        return [end - start for entry in cuts for start, end in itertools.pairwise(entry)]

    @property
    def pairs(self) -> float:
        return sum(_triangle(n) if self.mask == "causal" else n * n for n in self._documents)

    def terms(self, device: torch.device) -> Terms:
        ids = torch.repeat_interleave(torch.tensor(self._documents)).view(self.batch, -1).int().to(device)
        prepare = functools.partial(headway.Mask.from_segments, ids, ids)
        return Terms(lambda b, h, i, j: ids[b, i] == ids[b, j], prepare, documents=self._documents)


class Window(Variant):
    """A query sees an eighth of the length, its own key included."""

    variant = "window"

    @property
    def pairs(self) -> float:
        return self.batch * (_triangle(self.q_len) - _triangle(self.q_len - self.q_len // 8))

    def terms(self, device: torch.device) -> Terms:
        left = self.q_len // 8 - 1
        return Terms(lambda b, h, i, j: j >= i - left, window=(left, 0))


class PrefixLm(Variant):
    """Causal, but that every query sees its entry's prefix: from an eighth to a half of the length."""

    variant = "prefix-lm"

    @functools.cached_property
    def _prefixes(self) -> list[int]:
        draw = self._draw()
        return [draw.randint(self.q_len // 8, self.q_len // 2) for _ in range(self.batch)]

    @property
    def pairs(self) -> float:
        return sum(_triangle(self.q_len) + _triangle(prefix - 1) for prefix in self._prefixes)

    def terms(self, device: torch.device) -> Terms:
        prefixes = torch.tensor(self._prefixes, dtype=torch.int32, device=device)
        end = torch.maximum(prefixes[:, None], torch.arange(1, self.q_len + 1, device=device))
        prepare = functools.partial(headway.Mask.from_ranges, torch.zeros_like(end), end)
        return Terms(lambda b, h, i, j: (j <= i) | (j < prefixes[b]), prepare)


class BlockSparse(Variant):
    """A quarter of the causal mask's blocks, which are a 64th of the length wide. The diagonal's are among them."""

    variant = "block-sparse"

    @functools.cached_property
    def _below(self) -> list[tuple[int, int]]:
        """The blocks that are kept below the diagonal."""
        return self._draw().sample([(i, j) for i in range(64) for j in range(i)], _triangle(64) // 4 - 64)

    @property
    def pairs(self) -> float:
        width = self.q_len // 64
        return self.batch * (64 * _triangle(width) + len(self._below) * width**2)

    def terms(self, device: torch.device) -> Terms:
        blocks, width = torch.eye(64, dtype=torch.bool), self.q_len // 64
        blocks[torch.tensor(self._below).unbind(1)] = True
        blocks = blocks.to(device)

        def seen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return blocks[i // width, j // width]

        return Terms(seen, functools.partial(headway.Mask.from_function, seen, 1, 1, self.q_len, self.kv_len, device))


class Bias(Variant):
    """`[1, H, L, L]` in q's dtype, with its gradient."""

    variant = "bias"

    def bytes(self, pass_name: str) -> int:
        """Each pass reads what is seen of the bias, and the backward writes the whole gradient."""
        seen, whole = int(self.pairs) // self.batch, self.q_len * self.kv_len
        values = seen if pass_name == FORWARD else 2 * seen + whole
        return super().bytes(pass_name) + self.heads * values * DTYPES[self.dtype].itemsize

    def terms(self, device: torch.device) -> Terms:
        return Terms(bias=self._normal(device, DTYPES[self.dtype], 1, self.heads, self.q_len, self.kv_len))


class Softcap(Variant):
    """The cap is so low that normal inputs reach it, and a contender that left it out would fail the check."""

    variant = "softcap"

    def terms(self, device: torch.device) -> Terms:
        return Terms(softcap=5.0)


class Alibi(Variant):
    variant = "alibi"

    def terms(self, device: torch.device) -> Terms:
        return Terms(alibi_slopes=torch.exp2(torch.arange(1, self.heads + 1, device=device) * (-8 / self.heads)))


class _AsFunction(Variant):
    """Its baseline has the built-in option of its other parent."""

    @property
    def baseline(self) -> tuple[str, Workload]:
        return "headway-built-in", type(self).__bases__[1](**dataclasses.asdict(self))

    def terms(self, device: torch.device) -> Terms:
        return super().terms(device)._replace(as_function=True)


class SoftcapFunction(_AsFunction, Softcap):
    variant = "softcap-function"


class AlibiFunction(_AsFunction, Alibi):
    variant = "alibi-function"


class RelativeTable(Variant):
    """In q's dtype, with its gradient."""

    variant = "relative-table"

    def terms(self, device: torch.device) -> Terms:
        return Terms(table=self._normal(device, DTYPES[self.dtype], self.q_len, self.heads))


class Dropout(Variant):
    variant = "dropout"

    def terms(self, device: torch.device) -> Terms:
        return Terms(dropout=0.1)


class _BesidePlain(Variant):
    @property
    def baseline(self) -> tuple[str, Workload]:
        return "headway-plain", self.plain


class Sinks(_BesidePlain):
    """Float32, with their gradient."""

    variant = "sinks"

    def terms(self, device: torch.device) -> Terms:
        return Terms(sinks=self._normal(device, torch.float32, self.heads))


class Deterministic(_BesidePlain):
    variant = "deterministic"

    def terms(self, device: torch.device) -> Terms:
        return Terms(deterministic=True)


class MaxScore(_BesidePlain):
    variant = "max-score"

    def terms(self, device: torch.device) -> Terms:
        return Terms(max_score=True)


class Tangents(_BesidePlain):
    variant = "tangents"

    def terms(self, device: torch.device) -> Terms:
        return Terms(tangents=True)


class ChosenBlocks(_BesidePlain):
    """Each block of 64 queries sees a random eighth of the blocks of keys."""

    variant = "chosen-blocks"

    @functools.cached_property
    def _lists(self) -> list[list[int]]:
        draw, count = self._draw(), self.q_len // CHOSEN_BLOCK
        return [sorted(draw.sample(range(count), -(-count // 8))) for _ in range(count)]

    @property
    def pairs(self) -> float:
        return self.batch * sum(map(len, self._lists)) * CHOSEN_BLOCK**2

    def terms(self, device: torch.device) -> Terms:
        lists = torch.tensor(self._lists, device=device)
        kept = lists.new_zeros((len(lists), len(lists)), dtype=torch.bool).scatter_(1, lists, True)
        return Terms(lambda b, h, i, j: kept[i // CHOSEN_BLOCK, j // CHOSEN_BLOCK], blocks=lists.int()[None, None])


def _row(kind: type[Variant], length: int = 4096, head_dim: int = 128, mask: str = "causal") -> Workload:
    name = f"{kind.variant.replace('-', '_')}_d{head_dim}_t{length}"
    return kind("variants", name, 4, 16, 16, length, length, head_dim, "bf16", mask)


VARIANTS: dict[str, Workload] = {
    row.name: row
    for row in (
        _row(Documents, 8192),
        _row(Window, 8192),
        _row(PrefixLm, 8192, mask="none"),
        _row(BlockSparse, 8192),
        _row(Bias, 2048, 64),
        *(_row(kind) for kind in (Softcap, Alibi, Dropout, Sinks, Deterministic)),
        *(_row(kind, head_dim=dim) for kind in (SoftcapFunction, AlibiFunction, MaxScore) for dim in (64, 128)),
        *(_row(kind, head_dim=dim) for kind in (RelativeTable, Tangents) for dim in (64, 128)),
        *(_row(ChosenBlocks, 32768, dim, "none") for dim in (64, 128)),
    )
}
