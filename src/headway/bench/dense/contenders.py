"""The contenders, the rows that each one counts on, and how headway is called."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway
from headway.bench import packages
from headway.bench.dense import compiled, flash, pytorch
from headway.bench.dense.calls import Setup, as_packed
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.terms import CHOSEN_BLOCK
from headway.bench.dense.workloads import DTYPES, Workload
from headway.bench.run import OURS


class Contender(NamedTuple):
    """It counts on `rows`: "all", "padded rows" (those with lengths), "unpadded rows", or the name of a suite.

    One that `compiles` keeps its kernels on disk, and does so for `each_shape` or for each kind of problem. A stand-in
    counts only where the peer that it is for has no time. On a row with a feature, only those count that have it among
    their `features`. It may run in an `only_pass`.
    """

    name: str
    set_up: Callable[..., Setup]
    rows: str = "all"
    devices: tuple[str, ...] = ("cuda",)
    module: str | None = None
    compiles: bool = False
    each_shape: bool = False
    stands_in_for: str | None = None
    features: tuple[str, ...] = ()
    only_pass: str | None = None

    def runs_in(self, pass_name: str) -> bool:
        return self.only_pass in (None, pass_name)

    def counts_on(self, workload: Workload) -> bool:
        kind = "padded rows" if workload.mask == "lengths" else "unpadded rows"
        return self.rows in ("all", workload.suite, kind) and workload.feature in ("", *self.features)

    def refusal(self, workload: Workload, device: torch.device) -> str | None:
        """Why it is not called at all, if so."""
        if device.type not in self.devices:
            return "needs a GPU" if "cuda" in self.devices else "a peer on the CPU only"
        if workload.feature not in ("", *self.features):
            return f"not a peer for {workload.feature}"
        if not self.counts_on(workload):
            return f"a peer on {self.rows} only"
        return packages.import_failure(self.module) if self.module else None


def _our_options(inputs: Inputs) -> dict[str, Any]:
    w, terms = inputs.workload, inputs.terms
    lengths = inputs.kv_lengths if w.mask == "lengths" else None
    options: dict[str, Any] = {"causal": w.mask == "causal", "kv_lengths": lengths, "scale": w.scale}
    if w.backend:
        options["backend"] = w.backend
    if w.feature:
        names = ("softcap", "alibi_slopes", "dropout", "deterministic", "window")
        options |= {name: getattr(terms, name) for name in names}
        options["mask"] = terms.prepare() if terms.prepare else terms.key_mask
    if terms.as_function:
        options |= {"softcap": None, "alibi_slopes": None, "score_mod": compiled.score_mod(terms, torch.tanh)}
    return options


def _of_each_call(inputs: Inputs, table: Tensor | None = None, **learned: Tensor) -> dict[str, Any]:
    """The options that are made anew in the timed call."""
    w, terms = inputs.workload, inputs.terms
    options: dict[str, Any] = learned
    if table is not None:
        options["score_mod"] = compiled.score_mod(terms, torch.tanh, table=table)
    if terms.blocks is not None:
        options["mask"] = headway.Mask.from_blocks(terms.blocks, w.q_len, w.kv_len, block_size=CHOSEN_BLOCK)
    return options


def _our_sequences(inputs: Inputs) -> dict[str, Any]:
    """Documents for which the row has no mask to prepare go to `attention_varlen`."""
    packed = inputs.terms.documents and not inputs.terms.prepare
    return inputs.sequences._asdict() if packed and inputs.sequences else {}


def plan_of(inputs: Inputs) -> headway.Plan:
    """A plan depends on no value or stride, so this allocates no q, k or v. A packed row counts as one sequence."""
    w = inputs.workload
    shapes = (w.q_len, w.heads, w.head_dim), (w.kv_len, w.kv_heads, w.head_dim), (w.kv_len, w.kv_heads, w.value_dim)
    q, k, v = (torch.empty((), dtype=DTYPES[w.dtype], device=inputs.device).expand(w.batch, *x) for x in shapes)
    return headway.explain(q, k, v, **_our_options(inputs) | _of_each_call(inputs, **inputs.terms.learned))


def _ours(inputs: Inputs, **more: Any) -> Setup:
    w, plan = inputs.workload, plan_of(inputs)
    if inputs.device.type == "cuda" and plan.backend == "reference":
        raise NotImplementedError(f"no kernel serves this shape: {dict(plan.passed_over)['triton']}")
    options: dict[str, Any] = _our_options(inputs) | more
    if sequences := _our_sequences(inputs):
        return as_packed(inputs, functools.partial(headway.attention_varlen, **sequences, **options))
    options |= {"layout": w.layout, "return_max_score": inputs.terms.max_score}
    operands = inputs.bhsd if w.layout == "bhsd" else inputs.bshd
    if w.v_transposed:
        operands = operands._replace(v=operands.v.mT.contiguous().mT)

    def swapped(x: Tensor) -> Tensor:
        return x if w.layout == "bhsd" else x.transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, **learned: Any) -> Tensor:
        results = headway.attention(swapped(q), swapped(k), swapped(v), **options | _of_each_call(inputs, **learned))
        return swapped(results[0] if inputs.terms.max_score else results)

    def with_tangents(*qkv: Tensor) -> Tensor:
        out: Tensor = torch.func.jvp(attend, qkv, tuple(x.detach() for x in qkv))[0]
        return out

    return Setup(with_tangents if inputs.terms.tangents else attend, operands, learned=inputs.terms.learned)


def _our_baseline(inputs: Inputs) -> Setup:
    return _ours(inputs.baseline)._replace(inputs=inputs.baseline)


def baseline_of(workload: Workload) -> list[Contender]:
    """headway on the row's simpler problem, if it has one. This is no peer."""
    return [HEADWAY._replace(name=workload.baseline[0], set_up=_our_baseline)] if workload.baseline else []


_MASKS = ("documents", "window", "prefix-lm", "block-sparse", "key-mask")
_SDPA = (*_MASKS, "alibi", "dropout", "deterministic")
_FUNCTIONS = ("softcap-function", "alibi-function", "relative-table")
_FLEX = (*_MASKS, "chosen-blocks", "bias", "softcap", "alibi", "sinks", "deterministic", *_FUNCTIONS)
_FLASH = ("documents", "window", "softcap", "deterministic")
_OURS = (*_FLEX, "dropout", "max-score", "tangents")
_FOR_EACH_SHAPE = functools.partial(Contender, compiles=True, each_shape=True)

HEADWAY = Contender(OURS, _ours, devices=("cuda", "cpu"), compiles=True, features=_OURS)
PEERS = (
    Contender("cudnn", pytorch.cudnn, features=(*_SDPA, "bias")),
    Contender("cudnn-mean", pytorch.cudnn_at_mean_length, "padded rows", stands_in_for="cudnn"),
    Contender("flash2", pytorch.flash2, features=("documents", "window", "dropout", "deterministic")),
    Contender("efficient", pytorch.efficient, "unpadded rows", features=(*_SDPA, "bias")),
    _FOR_EACH_SHAPE("flex", compiled.flex_in_triton, features=_FLEX),
    _FOR_EACH_SHAPE("flex-flash", compiled.flex_in_flash4, module=packages.FLASH4, features=_FLEX),
    _FOR_EACH_SHAPE("sdpa-autotune", compiled.autotuned_sdpa, "flux"),
    Contender("flash3", flash.version3, module=packages.FLASH3, features=_FLASH),
    Contender("flash4", flash.version4, module=packages.FLASH4, compiles=True, features=(*_FLASH, "sinks")),
    Contender("sdpa", pytorch.on_the_cpu, devices=("cpu",), features=_SDPA),
)
