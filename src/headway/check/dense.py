"""Problems for `attention`, `attention_varlen` and `functional`. Each is drawn padded, and perhaps then packed."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway
from headway.check import definition, masks, plans
from headway.check.definition import Options
from headway.check.dice import (
    ALIGNED,
    FP8,
    STORAGES,
    Dice,
    Verdicts,
    bits,
    calls_for,
    exactly,
    poisoned,
    untouched_around,
)

# Every problem here takes the LSE, which Hopper's fp8 kernel does not give.
_NOT_ON_HOPPER = ("fp8", "fp32", "out_dtype")
_FEATURES = ("wide", "window", "mask", "bias", "dropout", "softcap", "alibi", "sinks", "deterministic", "split")
_SHAPING = ("backend", "mask", "bias", "softcap", "alibi_slopes", "dropout", "deterministic")
_OF_KEYS = ("k", "v", "dk", "dv")
Tensors = dict[str, Tensor]


class Variant(NamedTuple):
    """`terms` is the dtype of a bias, slopes and sinks. `bias` is its storage, or "by_row" for one that has no keys.

    `kernels` picks among the plan's candidates, unless it is None.
    """

    dtype: torch.dtype
    dim: int
    v_dim: int
    features: tuple[str, ...]
    out_dtype: torch.dtype | None
    terms: torch.dtype
    mask: str | None
    bias: str | None
    indices: torch.dtype
    negative_scale: bool
    packed: bool
    kernels: int | None

    @classmethod
    def draw(cls, dice: Dice, index: int, packed: bool = False) -> "Variant":
        features = dice.features(_FEATURES + _NOT_ON_HOPPER * (dice.backend != "hopper"), index)
        half = dice.choice(dice.halves)
        dtype = dice.choice(FP8) if "fp8" in features else torch.float32 if "fp32" in features else half
        wide = "wide" in features and dtype != torch.float32  # which not every card's shared memory holds
        out_dtype = half if dtype in FP8 else None
        if "out_dtype" in features and dtype not in FP8:
            out_dtype = half if dtype == torch.float32 else torch.float32
        return cls(
            dtype,
            *dice.choice(definition.WIDE_HEAD_SIZES if wide else definition.HEAD_SIZES),
            features=tuple(x for x in features if x not in (*_NOT_ON_HOPPER, "wide", "mask", "bias"))
            + ("descales",) * (dtype in FP8 and dice.chance(0.7)),
            out_dtype=out_dtype,
            terms=dice.choice([torch.float32, half if dtype in FP8 else dtype]),
            mask=dice.maybe("mask" in features, *masks.KINDS),
            bias=dice.maybe("bias" in features, "padded", "padded", "misaligned", "transposed", "by_row"),
            indices=torch.int64 if dice.chance(0.15) else torch.int32,
            negative_scale=dice.chance(0.1),
            packed=packed,
            kernels=dice.maybe(0.8, *range(60)),
        )

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        problem = _Problem(self, dice)
        for _ in calls_for(problem.samples):
            yield problem.call()


class _Problem:
    """Sizes and Python options. Each `call` draws values and strides for them."""

    def __init__(self, variant: Variant, dice: Dice) -> None:
        self.variant, self.dice = variant, dice
        self._draw_sizes()
        self._draw_options()
        # Scores of 100 leave float32 too few bits to compare one order of summing with another.
        hard = ["peaked"] + ["climbing"] * (variant.dtype.itemsize == 2)
        self.scores = dice.maybe(0.25, *hard) or "normal"
        self.layout = "thd" if variant.packed else dice.choice(["bshd", "bhsd"])
        self.functional, self.backward = dice.chance(0.3), variant.dtype not in FP8
        self.with_dlse = dice.chance(0.5) or variant.bias == "by_row"  # which would else have no gradient
        self.bias_shape = [*dice.broadcast(self.batch, self.heads), self.q_len if dice.chance(0.8) else 1, self.kv_len]
        if variant.bias == "by_row":
            self.bias_shape[2:] = self.q_len, 1
        sizes = {name: getattr(self, name) for name in ("batch", "heads", "kv_heads", "q_len", "kv_len")}
        dice.tell(
            **sizes,
            **{"rows": self.rows, "keys": self.keys} if variant.packed else {"layout": self.layout},
            **self.indices,
            **self.options,
            bias=variant.bias and self.bias_shape,
            scores=self.scores,
            dlse=self.with_dlse,
            functional=self.functional,
        )

    def _draw_sizes(self) -> None:
        dice = self.dice
        self.q_len, self.kv_len = dice.length(dice.longest), dice.length(dice.longest)
        if dice.chance(0.3):
            self.kv_len = self.q_len
        elif dice.chance(0.3):  # where plans split the long side
            self.q_len, self.kv_len = dice.sample([dice.length(dice.longest // 8), dice.length(dice.longest * 4)], 2)
        largest = max(self.q_len * self.kv_len, max(self.q_len, self.kv_len) * self.variant.dim)
        batch_heads = max(2, min(dice.widest**2 // 2, dice.budget // largest))
        group = dice.count(min(8, dice.widest, batch_heads))
        self.kv_heads = dice.count(min(dice.widest, batch_heads) // group)
        self.heads = self.kv_heads * group
        self.batch = max(
            dice.count(min(dice.widest, batch_heads // self.heads)), dice.randint(1, 1 + self.variant.packed)
        )
        self.rows, self.keys = [self.q_len] * self.batch, [self.kv_len] * self.batch
        if self.variant.packed:
            self.rows, self.keys = dice.lengths(self.batch, self.q_len), dice.lengths(self.batch, self.kv_len)
            self.keys = self.rows if self.q_len == self.kv_len else self.keys
            self.q_len, self.kv_len = max(self.rows), max(self.keys)

    def _draw_options(self) -> None:
        variant, dice, features = self.variant, self.dice, self.variant.features
        # A tensor that is left out counts as int32, so that leaving out an int64 one would compile more kernels.
        always = variant.indices == torch.int64
        options = definition.draw_band(dice, "window" in features, self.kv_len)
        placed = options["window"] is not None or "alibi" in features
        options["causal"] |= always and not placed
        self.indices: dict[str, list[int]] = {
            name: dice.lengths(self.batch, size)
            for name, size in (("q_lengths", self.q_len), ("kv_lengths", self.kv_len))
            if always or dice.chance(0.15 if variant.packed else 0.35)
        }
        self.offsets = [keys - rows for rows, keys in zip(self.rows, self.keys, strict=True)]
        if placed or options["causal"]:
            offsets = [definition.draw_offset(dice, *sizes) for sizes in zip(self.rows, self.keys, strict=True)]
            if always or dice.chance(0.2):
                self.offsets = self.indices["q_offset"] = offsets
            elif dice.chance(0.2) or (self.indices and self.q_len != self.kv_len and not variant.packed):
                options["q_offset"], self.offsets = offsets[0], offsets[:1] * self.batch
        usual = variant.dim**-0.5
        options["scale"] = -usual if variant.negative_scale else dice.maybe(0.3, usual * dice.uniform(0.5, 2))
        options["softcap"] = dice.maybe("softcap" in features, 1.0, 5.0, 50.0)
        if "dropout" in features:
            options["dropout"] = dice.choice([0.1, 0.5])
        if variant.packed and dice.chance(0.6):  # hints, which may be wrong
            options |= {"max_seqlen_q": dice.choice([self.q_len, 1]), "max_seqlen_k": dice.choice([self.kv_len, 1])}
        self.options = options | {"deterministic": "deterministic" in features, "out_dtype": variant.out_dtype}
        self.lengths = {
            name: [min(pair) for pair in zip(sizes, self.indices.get(name, sizes), strict=True)]
            for name, sizes in (("q_lengths", self.rows), ("kv_lengths", self.keys))
        }

    @property
    def samples(self) -> int:
        """A few rows of one sequence may have all the largest errors. A head has one gradient for its sink."""
        if not self.backward:
            return self.heads * 8
        fewest = min((n for n in self.lengths["q_lengths"] if n), default=1)
        samples = self.heads * (2 if "sinks" in self.variant.features else min(4, fewest))
        return min(samples, torch.Size(self.bias_shape).numel()) if self.variant.bias else samples

    def call(self) -> Verdicts:
        variant, dice = self.variant, self.dice
        by_rows, by_keys = (self.batch, self.q_len, self.heads), (self.batch, self.kv_len, self.kv_heads)
        shapes = (*by_rows, variant.dim), (*by_keys, variant.dim), (*by_keys, variant.v_dim)
        clean = dict(zip("qkv", definition.draw_qkv(dice, self.scores, shapes, [variant.dtype] * 3), strict=True))
        lengths = {name: dice.ints(values) for name, values in self.lengths.items()}
        rows = dice.arange(self.q_len) < lengths["q_lengths"][:, None]
        keys = dice.arange(self.kv_len) < lengths["kv_lengths"][:, None]
        if self.backward:
            clean["dout"] = dice.normal(*by_rows, variant.v_dim, dtype=variant.dtype).to(variant.out_dtype)
            if self.with_dlse:
                clean["dlse"] = dice.normal(*by_rows) * rows[..., None]
        defined, given = self._options(clean["q"], clean["k"], rows, keys)

        if ("split" in variant.features or variant.kernels is not None) and dice.backend != "reference":
            given["plan"] = self._plan(clean, given)
        packing = _Packing(self) if variant.packed else None
        hidden = {name: poisoned(x, keys if name in _OF_KEYS else rows) for name, x in clean.items()}
        if "sinks" in given and "dlse" in clean:  # a hidden row's LSE is its sink, which its gradient does reach
            hidden["dlse"] = clean["dlse"]
        if packing:
            hidden, given = packing.pack(hidden, "sinks" in given), given | packing.cu_seqlens
        results, verdicts = self._compute({name: self._laid_out(name, x) for name, x in hidden.items()}, given)
        results = {name: self._laid_out(name, x, back=True) for name, x in results.items()}

        defined |= lengths | {"offset": dice.ints(self.offsets)}
        by_heads = {name: x.transpose(1, 2) for name, x in clean.items()}
        for name, standard in definition.standards_of(**by_heads, options=defined).items():
            result = results[name]
            if name not in ("dbias", "dsinks"):
                standard.truth, real = standard.truth.transpose(1, 2), keys if name in _OF_KEYS else rows
                if packing:
                    standard.truth, real = (x[packing.inside(name)] for x in (standard.truth, real))
                    result, outside = packing.unpack(name, result)
                    if name != "lse" or "sinks" not in given:
                        verdicts[f"{name} outside the sequences"] = exactly(
                            outside != (-torch.inf if name == "lse" else 0)
                        )
                if name != "lse":
                    verdicts[f"{name} past a length"] = exactly(result[~real] != 0)
            verdicts[name] = standard.judge(result)
        return verdicts

    def _options(self, q: Tensor, k: Tensor, rows: Tensor, keys: Tensor) -> tuple[Options, Options]:
        """The options as the definition takes them, and as headway does."""
        variant, dice = self.variant, self.dice
        defined = self.options | definition.draw_score_args(dice, variant.features, q, k, variant.terms)
        if "dropout" in defined:
            defined["dropout_seed"] = dice.ints([dice.getrandbits(64) - 2**63], torch.int64)
        given = defined | {name: dice.stored(dice.ints(x, variant.indices)) for name, x in self.indices.items()}
        if variant.mask:
            sizes = (self.batch, self.heads, self.q_len, self.kv_len)
            given["mask"], defined["mask"] = masks.draw_mask(dice, variant.mask, *sizes)
        if variant.bias:
            bias = defined["bias"] = dice.normal(*self.bias_shape, dtype=variant.terms)
            if dice.chance(0.3):
                hiding = dice.choice([-torch.inf, torch.finfo(variant.terms).min])
                bias.masked_fill_(dice.uniform_tensor(*dice.broadcast(*bias.shape)) < 0.2, hiding)
            pairs = (rows[:, None, :, None] & keys[:, None, None]).expand(-1, bias.shape[1], -1, -1)
            bias = poisoned(bias, pairs.sum_to_size(bias.shape) > 0)
            given["bias"] = dice.stored(bias, "contiguous" if variant.bias == "by_row" else variant.bias)
        return defined, given | {"backend": dice.backend} | ({} if variant.packed else {"layout": self.layout})

    def _plan(self, tensors: Tensors, options: Options) -> str:
        """Kernels, and numbers of splits, that the planner might not choose."""
        shaping = {name: x for name, x in options.items() if name in _SHAPING}
        chosen = headway.explain(tensors["q"], tensors["k"], tensors["v"], **shaping)
        reshaped = self.variant.packed or chosen.stacked
        names = plans.pick(chosen, self.variant.kernels, reshaped)
        split = "split" in self.variant.features
        plan = "+".join(f"{name}/{plans.parts(name, self.dice, reshaped) if split else 1}" for name in names)
        self.dice.tell(plan=plan)
        return plan

    def _laid_out(self, name: str, x: Tensor, back: bool = False) -> Tensor:
        """From rows before heads to the call's layout, in memory of its own. Or `back`, as a view."""
        if name in ("lse", "dlse"):
            x = x.mT
        elif self.layout == "bhsd" and name not in ("dbias", "dsinks"):
            x = x.transpose(1, 2)
        return x if back else self._stored(x)

    def _stored(self, x: Tensor) -> Tensor:
        return self.dice.stored(x, self.dice.choice(ALIGNED if self.dice.chance(0.7) else STORAGES))

    def _compute(self, tensors: Tensors, options: Options) -> tuple[Tensors, Verdicts]:
        """The results, and verdicts on all but their values."""
        method = self._into_buffers if self.functional else self._by_autograd
        state = self.dice.getstate()
        results, verdicts = method(tensors, options), {}
        if self.functional:
            verdicts = {f"memory around {name}": untouched_around(x) for name, x in results.items()}
        if options["deterministic"]:
            self.dice.setstate(state)  # for buffers of the same strides
            for name, x in method(tensors, options).items():
                verdicts[f"{name} in a second call"] = exactly(bits(x) != bits(results[name]))
        return results, verdicts

    def _by_autograd(self, tensors: Tensors, options: Options) -> Tensors:
        leaves = {name: x for name, x in (tensors | options).items() if name in ("q", "k", "v", "bias", "sinks")}
        leaves = {name: x.detach().requires_grad_(self.backward) for name, x in leaves.items()}
        attend: Any = headway.attention_varlen if self.variant.packed else headway.attention
        results = dict(zip(("out", "lse"), attend(**options | leaves, return_lse=True), strict=True))
        if self.backward:
            used = [name for name in results if f"d{name}" in tensors]
            outputs, seeds = [results[name] for name in used], [tensors[f"d{name}"] for name in used]
            gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds)
            results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()}

    def _into_buffers(self, tensors: Tensors, options: Options) -> Tensors:
        def buffer(shape: Any, dtype: torch.dtype) -> Tensor:
            return self._stored(torch.full(shape, torch.nan, dtype=dtype, device=self.dice.device))

        q, k, v = (tensors[name] for name in "qkv")
        lse_shape = q.shape[:3] if self.layout == "bhsd" else q[..., 0].mT.shape
        out = buffer((*q.shape[:-1], v.shape[-1]), self.variant.out_dtype or q.dtype)
        results = {"out": out, "lse": buffer(lse_shape, torch.float32)}
        headway.functional.forward(q, k, v, **results, **options)
        if self.backward:
            leaves = {name: x for name, x in (tensors | options).items() if name in ("q", "k", "v", "bias", "sinks")}
            results |= {f"d{name}": buffer(x.shape, x.dtype) for name, x in leaves.items()}
            headway.functional.backward(**tensors, **results, **options)
        return results


class _Packing:
    """Sequences end to end, perhaps with rows of NaN before the first and after the last."""

    def __init__(self, problem: _Problem) -> None:
        dice, self.cu_seqlens, self._sides = problem.dice, {}, {}
        for side, sizes in (("q", problem.rows), ("k", problem.keys)):
            before, after = (dice.maybe(0.3, dice.length(150)) or 0 for _ in range(2))
            starts = list(itertools.accumulate(sizes, initial=before))
            self.cu_seqlens[f"cu_seqlens_{side}"] = dice.stored(dice.ints(starts, problem.variant.indices))
            self._sides[side] = dice.arange(max(sizes)) < dice.ints(sizes)[:, None], before, starts[-1], after

    def _side(self, name: str) -> tuple[Tensor, int, int, int]:
        return self._sides["k" if name in _OF_KEYS else "q"]

    def inside(self, name: str) -> Tensor:
        """Which of the padded rows, `[B, L]`, belong to a sequence."""
        return self._side(name)[0]

    def pack(self, tensors: Tensors, sinks: bool) -> Tensors:
        packed = {}
        for name, x in tensors.items():
            inside, start, end, after = self._side(name)
            whole = bits(x).new_full((end + after, *x.shape[2:]), 0 if sinks and name == "dlse" else -1)
            whole[start:end] = bits(x)[inside]
            packed[name] = whole.view(x.dtype)
        return packed

    def unpack(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the sequences, and the others."""
        _, start, end, _ = self._side(name)
        return x[start:end], torch.cat([x[:start], x[end:]])
