"""A user's own shapes, from flags or from a file."""

import dataclasses
import re
from collections.abc import Sequence

from headway.bench.dense.runner import run_as_asked
from headway.bench.dense.workloads import BOTH, DTYPES, MASKS, Workload
from headway.bench.run import Run
from headway.bench.spelling import dtype_name, grouping_fault, keyword
from headway.call.arguments import Window

# With no GPU, a shape that needs more than this shrinks as the suites' rows do.
_MOST_CPU_FLOPS, _MOST_CPU_BYTES = 4e9, 2**26
_MOST_BATCH = 2**24


class ShapeError(ValueError):
    """`field` is the flag or column at fault."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(reason)
        self.field = field


def _mask(mask: str | None, causal: bool | None, kv_lengths: tuple[int, ...] | None) -> str:
    implied = "causal" if causal else "none" if kv_lengths is None else "lengths"
    mask = implied if mask is None else keyword(mask)
    if mask not in MASKS:
        raise ShapeError("mask", f"{mask!r} is not one of {', '.join(MASKS)}")
    if causal is not None and causal != (mask == "causal"):
        raise ShapeError("causal", f"it contradicts the mask {mask!r}")
    if kv_lengths is not None and mask != "lengths":
        raise ShapeError("kv_lengths", f"the benchmark takes lengths or the mask {mask!r}, but not both")
    return mask


def _window(text: str | None, causal: bool) -> Window | None:
    if text is None:
        return None
    if fault := grouping_fault(text):
        raise ShapeError("window", fault)
    if causal and (found := re.fullmatch(r"(\d{1,3})[,\s](?!\1$)(\d{3})", text)):
        raise ShapeError("window", f"{text!r} could be {found[1]} or {found[1]}{found[2]} keys: write LEFT alone")
    sides = re.split(r"\s*[,;]\s*|\s+", text.strip("()[] ").casefold())
    sides += ["0"] * (causal and len(sides) == 1)
    if len(sides) != 2 or not all(re.fullmatch("none|[0-9]{1,9}", side) for side in sides):
        raise ShapeError(
            "window", f"{text!r} is not LEFT,RIGHT, each a count or none. Only a causal shape may give LEFT alone"
        )
    left, right = (None if side == "none" else int(side) for side in sides)
    return None if left is None and (causal or right is None) else (left, 0 if causal else right)


def workload_of(
    *,
    suite: str = "own",
    name: str | None = None,
    batch: int | None = None,
    heads: int = 1,
    kv_heads: int | None = None,
    length: int | None = None,
    kv_length: int | None = None,
    kv_lengths: tuple[int, ...] | None = None,
    head_dim: int = 64,
    v_dim: int | None = None,
    causal: bool | None = None,
    window: str | None = None,
    mask: str | None = None,
    scale: float | None = None,
    dtype: str = "bf16",
    layout: str = "bshd",
    v_transposed: bool = False,
) -> Workload:
    """The arguments are named as the flags are, and have their defaults."""
    if length is None:
        raise ShapeError("length", "a shape needs it")
    batch, kv_heads, kv_length = batch or len(kv_lengths or [0]), kv_heads or heads, kv_length or length
    dtype, layout, mask = dtype_name(dtype), keyword(layout), _mask(mask, causal, kv_lengths)
    sides, v_dim = _window(window, mask == "causal"), None if v_dim == head_dim else v_dim
    for field, wrong, reason in (
        ("batch", batch > _MOST_BATCH, f"it must be at most {_MOST_BATCH}"),
        ("dtype", dtype not in DTYPES, f"headway.attention is timed in {', '.join(DTYPES)}, not {dtype!r}"),
        ("layout", layout not in ("bshd", "bhsd"), f"{layout!r} is not bshd or bhsd"),
        ("kv_heads", heads % kv_heads, f"{kv_heads} does not divide the {heads} query heads"),
        ("scale", scale is not None and not abs(scale) < 1e38, f"it must be finite in float32, got {scale}"),
        ("kv_length", mask == "causal" and kv_length != length, "peers agree on a causal mask only at equal lengths"),
        ("window", sides and (kv_length != length or mask == "lengths"), "peers agree on it only at equal lengths"),
        ("kv_lengths", kv_lengths and len(kv_lengths) != batch, f"a batch of {batch} needs as many lengths"),
        ("kv_lengths", not all(1 <= n <= kv_length for n in kv_lengths or ()), f"each must be from 1 to {kv_length}"),
    ):
        if wrong:
            raise ShapeError(field, reason)
    if name is None:
        words = [f"b{batch}", f"h{heads}" + f"x{kv_heads}" * (kv_heads != heads)]
        words += [f"t{length}" + f"x{kv_length}" * (kv_length != length), f"d{head_dim}" + f"x{v_dim}" * bool(v_dim)]
        words += [f"w{sides[0]}x{sides[1]}".lower()] if sides else []
        words += [word for word in (mask, dtype, layout) if word not in ("none", "bf16", "bshd")]
        name = "_".join(words + [f"scale{scale}"] * (scale is not None) + ["vt"] * v_transposed)
    sizes = (batch, heads, kv_heads, length, kv_length, head_dim)
    return Workload(
        suite, name, *sizes, dtype, mask, 0, scale, layout, v_transposed, kv_lengths, v_dim=v_dim, window=sides
    )


def for_the_cpu(workload: Workload) -> Workload:
    fits = workload.flops(BOTH) <= _MOST_CPU_FLOPS and workload.bytes(BOTH) <= _MOST_CPU_BYTES
    widths = min(workload.head_dim, 1024), workload.v_dim and min(workload.v_dim, 1024)
    return workload if fits else dataclasses.replace(workload.small(), head_dim=widths[0], v_dim=widths[1])


def run_own(workloads: Sequence[Workload], run: Run) -> None:
    if any(workload.v_transposed for workload in workloads):
        run.say("Only headway is given v transposed, and its time includes the copy that this takes.")
    run_as_asked(workloads, run, for_the_cpu)
