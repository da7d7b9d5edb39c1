"""What dense and paged problems share: options that place and change the scores, and their meaning in float64."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.dropout import kept
from headway.check.dice import FP8, Dice
from headway.testing.accuracy import Standard, attention_standards

Options = dict[str, Any]
# Head sizes of keys and of values. The usual ones come more often, and none is beyond the Hopper kernels.
HEAD_SIZES = [(n, n) for n in (32, 32, 64, 64, 64, 128, 128, 128, 256, 256, 16, 40, 59, 72, 80, 96, 111, 160)]
HEAD_SIZES += [(192, 128), (64, 128), (128, 32), (136, 136), (192, 192), (64, 256)]
WIDE_HEAD_SIZES = [(512, 512), (320, 40)]


def draw_band(dice: Dice, left: bool, keys: int) -> Options:
    """Kernels are compiled for whether a window has a left side, and not for the rest."""
    window = (dice.length(keys) - 1 if left else None, dice.maybe(0.6 if left else 0.15, 0, dice.length(keys)))
    return {"causal": dice.chance(0.5), "window": None if window == (None, None) else window}


def draw_offset(dice: Dice, rows: int, keys: int) -> int:
    return dice.choice([0, keys - rows, dice.randint(-rows // 2, keys)])


def draw_qkv(dice: Dice, scores: str, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """`[B, L, H, D]` each. `scores` that are "climbing" rise by 100 along a row, which no fixed maximum survives."""
    q, k, v = (dice.normal(*shape) for shape in shapes)
    if scores == "peaked":
        q *= 8
    elif scores == "climbing":
        q[..., 0], k[..., 0] = 4 * q.shape[-1] ** 0.5, (25 * dice.arange(k.shape[1]) / k.shape[1])[:, None]
    return [x.to(dtype) for x, dtype in zip((q, k, v), dtypes, strict=True)]


def draw_score_args(dice: Dice, features: Sequence[str], q: Tensor, k: Tensor, dtype: torch.dtype) -> Options:
    """Slopes and sinks of that dtype, and descales for what is fp8."""
    (batch, _, heads, _), terms = q.shape, {}
    if "alibi" in features:
        slopes = 2 ** (-1 - 7 * dice.uniform_tensor(*[batch] * dice.chance(0.5), heads))
        terms["alibi_slopes"] = dice.stored(slopes.to(dtype))
    if "sinks" in features:
        terms["sinks"] = dice.stored((dice.uniform_tensor(heads) + dice.uniform(-1, 5)).to(dtype))
    for name, x in zip("qkv", (q, k, k), strict=True):
        if x.dtype in FP8 and "descales" in features:
            terms[f"{name}_descale"] = dice.stored(0.5 + dice.uniform_tensor(*dice.broadcast(batch, k.shape[2])))
    return terms


def standards_of(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any], **gradients: Any) -> dict[str, Standard]:
    """Of `attention(q, k, v, **options)` with layout "bhsd". The lengths and the offset are tensors, a mask bools."""
    (batch, heads, q_len, _), get = q.shape, options.get
    q_lengths, kv_lengths, offset = (options[n].long().view(-1, 1, 1, 1) for n in ("q_lengths", "kv_lengths", "offset"))
    left, right = get("window") or (None, None)
    right = 0 if get("causal") else right

    def seen(rows: Tensor, keys: Tensor) -> Tensor:
        visible: Tensor = (rows < q_lengths) & (keys < kv_lengths)
        if left is not None:
            visible = visible & (keys >= rows + offset - left)
        if right is not None:
            visible = visible & (keys <= rows + offset + right)
        if get("mask") is not None:
            visible = visible & options["mask"].expand(batch, heads, q_len, len(keys))[:, :, rows[:, 0]]
        return visible

    def alibi(rows: Tensor, keys: Tensor) -> Any:
        return options["alibi_slopes"].double().view(-1, heads, 1, 1) * (rows + offset - keys).abs()

    def keep(rows: Tensor, keys: Tensor) -> Any:
        b, h = (torch.arange(n, device=q.device)[:, None, None] for n in (batch, heads))
        return kept(options["dropout"], options["dropout_seed"], b[:, None], h, rows, keys) / (1 - options["dropout"])

    def if_given(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> Any:
        return None if get(name) is None else function

    terms: Options = {name: get(name) for name in ("scale", "softcap", "bias", "sinks", "out_dtype")}
    terms |= {"alibi": if_given("alibi_slopes", alibi), "keep": if_given("dropout", keep)}
    return attention_standards(q, k, v, seen, descales=[get(f"{x}_descale") for x in "qkv"], **terms, **gradients)
