"""The table of arguments for dense and paged calls: Python values as `Options`, and tensors as `Extras`.

Each field of the two carries its `Argument` row. The checks, the operators' schemas and the axes that DTensors are cut
along all follow from the rows.
"""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args

import torch
from torch import Tensor

from headway.call.checks import check_flag, check_types
from headway.call.masks import Mask
from headway.runtime.private_torch import assume
from headway.runtime.symbolic import smaller, surely

BACKENDS = ("hopper", "triton", "reference")
# Windows and offsets are cut to this, which changes no result and lets kernels add them in 64 bits.
FAR = 2**60
# From here on, rounding an LSE to float32 changes its row's weights by more than bfloat16 does.
HUGE_LSE = 2.0**16
INTS = (torch.int32, torch.int64)

Window = tuple[int | None, int | None]


class Argument(NamedTuple):
    """What is known of an argument besides its type.

    Attributes:
        axes: a tensor's, out of B, H, Hkv, Lq and Lk. Any other name has any size. An axis marked "?" may have size 1,
            or be left out from the front. After "..." come axes that only the tensor's maker knows.
        dtypes: a tensor's. None is float32 or q's own, where the 16-bit dtypes stand in for an fp8 q's.
        check: from its name and a Python value to that value in its one form, or an error.
        paged: `paged_attention` has this keyword.
        dense: `attention` or `attention_varlen` has it.
        changes_scores: it is a step of the score function, which follows the scaling of the products.
        positional: it depends on where a query stands among the keys, and so gives `q_offset` a meaning.
        learned: it has a gradient.
        steers: it only says how a call is stored or run, so every kernel takes it, and it is never in `given`.
        derived: it is no keyword, but follows from those that are.
    """

    axes: str = ""
    dtypes: tuple[torch.dtype, ...] | None = None
    check: Callable[[str, Any], Any] | None = None
    paged: bool = False
    dense: bool = True
    changes_scores: bool = False
    positional: bool = False
    learned: bool = False
    steers: bool = False
    derived: bool = False


def _integer(name: str, value: Any, least: int | None = 0) -> Any:
    if value is None:
        return None
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, torch.SymInt | numbers.Integral)):
        raise TypeError(f"{name} must be an int or None, got {type(value).__name__}")
    if least is not None and surely(value < least):
        raise ValueError(f"{name} must be {least} or more, or None, got {value}")
    symbolic = type(value) is torch.SymInt
    if least is not None and (symbolic or torch.compiler.is_compiling()):  # it may be known only when the graph runs
        assume(value >= least)  # type: ignore[operator]
    if symbolic:
        return -smaller(FAR, -smaller(value, FAR))
    return max(-FAR, min(value if isinstance(value, int) else int(value), FAR))


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | torch.SymFloat | numbers.Real):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    value = float(value)
    if not -1e38 < value < 1e38:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return value  # type: ignore[no-any-return]


def _cap(name: str, value: Any) -> float:
    cap = _real(name, value)
    if cap < 1e-30:
        raise ValueError(f"{name} must be positive, or None for no cap, got {cap}")
    return cap


def _probability(name: str, value: Any) -> float:
    probability = _real(name, value)
    if not 0 <= probability < 1:
        raise ValueError(f"{name} must be in [0, 1), got {probability}")
    return probability


def _backend(name: str, value: Any) -> Any:
    if value not in BACKENDS:
        raise ValueError(f"{name} must be one of {BACKENDS} or None, got {value!r}")
    return value


def _dtype(name: str, value: Any) -> torch.dtype:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype or None, got {type(value).__name__}")
    return value


def _plan(name: str, value: Any) -> Any:
    if not isinstance(value, str) and not hasattr(value, "candidates"):
        raise TypeError(f"{name} must be what explain returned, or a string, got {type(value).__name__}")
    return value if isinstance(value, str) else value.name


class Options(NamedTuple):
    """A causal mask is a window whose `right` is 0. Layout "thd" is a packed call.

    `mask_rows` and `mask_keys` are the lengths that a `Mask` was made for, and `mask_block` the size of any chosen
    blocks. An fp8 call is `output_only` if its caller will not see the LSE, which the fp8 tensor cores cannot find to
    float32's precision. With `finite_minimum` only a bias of -inf hides a key, and its dtype's minimum is added like
    any other value, as other libraries do. An `untaped` backward has an output and an LSE of its caller's choosing, and
    so has no derivative.
    """

    layout: Annotated[str, Argument(paged=True, steers=True)]
    left: Annotated[int | None, Argument(paged=True, derived=True)]
    right: Annotated[int | None, Argument(paged=True, derived=True)]
    offset: Annotated[int | None, Argument(paged=True, derived=True)]
    scale: Annotated[float | None, Argument(check=_real, paged=True)] = None
    backend: Annotated[str | None, Argument(check=_backend, paged=True, steers=True)] = None
    max_seqlen_q: Annotated[int | None, Argument(check=_integer, paged=True, steers=True)] = None
    max_seqlen_k: Annotated[int | None, Argument(check=_integer, steers=True)] = None
    softcap: Annotated[float | None, Argument(check=_cap, paged=True, changes_scores=True)] = None
    dropout: Annotated[float, Argument(check=_probability)] = 0.0
    out_dtype: Annotated[torch.dtype | None, Argument(check=_dtype, paged=True)] = None
    deterministic: Annotated[bool | None, Argument(check=check_flag, steers=True)] = None
    plan: Annotated[str | None, Argument(check=_plan, steers=True)] = None
    mask_rows: Annotated[int | None, Argument(derived=True)] = None
    mask_keys: Annotated[int | None, Argument(derived=True)] = None
    mask_block: Annotated[int | None, Argument(derived=True)] = None
    output_only: Annotated[bool, Argument(paged=True, derived=True)] = False
    finite_minimum: Annotated[bool, Argument(derived=True)] = False
    untaped: Annotated[bool, Argument(derived=True)] = False


class Extras(NamedTuple):
    """Named as the arguments are. Those from `mask` on are the `Tables` of a `Mask`, and stay last."""

    cu_seqlens_q: Annotated[Tensor | None, Argument("B+1", INTS, paged=True)] = None
    cu_seqlens_k: Annotated[Tensor | None, Argument("B+1", INTS)] = None
    q_lengths: Annotated[Tensor | None, Argument("B", INTS, paged=True)] = None
    kv_lengths: Annotated[Tensor | None, Argument("B", INTS)] = None
    q_offset: Annotated[Tensor | None, Argument("B", INTS, paged=True)] = None
    bias: Annotated[Tensor | None, Argument("B? H? Lq? Lk?", changes_scores=True, learned=True)] = None
    sinks: Annotated[Tensor | None, Argument("H", paged=True, learned=True)] = None
    alibi_slopes: Annotated[Tensor | None, Argument("B? H", paged=True, changes_scores=True, positional=True)] = None
    dropout_seed: Annotated[Tensor | None, Argument("", (torch.int64,))] = None
    q_descale: Annotated[Tensor | None, Argument("B? Hkv?", (torch.float32,), paged=True)] = None
    k_descale: Annotated[Tensor | None, Argument("B? Hkv?", (torch.float32,), paged=True)] = None
    v_descale: Annotated[Tensor | None, Argument("B? Hkv?", (torch.float32,), paged=True)] = None
    mask: Annotated[Tensor | None, Argument("B? H? Lq? Lk?", (torch.bool,))] = None
    mask_by_rows: Annotated[Tensor | None, Argument("B? H? ...", derived=True)] = None
    mask_by_keys: Annotated[Tensor | None, Argument("B? H? ...", derived=True)] = None
    mask_ranges: Annotated[Tensor | None, Argument("B? ...", derived=True)] = None
    mask_labels: Annotated[Tensor | None, Argument("B? ...", derived=True)] = None
    mask_bits: Annotated[Tensor | None, Argument("...", derived=True)] = None


_HINTS = Extras.__annotations__ | Options.__annotations__
FIELDS: dict[str, Argument] = {name: get_args(hint)[1] for name, hint in _HINTS.items()}
# The rows by public name. The last ones are in neither record, and so in neither of the usual dense operators.
ARGUMENTS = {name: row for name, row in FIELDS.items() if not row.derived} | {
    "causal": Argument(paged=True),
    "window": Argument(paged=True),
    "score_mod": Argument(paged=True),
    "block_table": Argument("B max_pages", INTS, paged=True, dense=False),
    "draft_mask": Argument("B n n", (torch.bool,), paged=True, dense=False),
    "batch_invariant": Argument(paged=True, dense=False, steers=True),
}

NO_EXTRAS = Extras()
INDICES, MASK_TABLES = tuple(name for name in Extras._fields if FIELDS[name].dtypes == INTS), Extras._fields[-6:]
LEARNED = tuple(name for name, row in FIELDS.items() if row.learned)
POSITIONAL = tuple(name for name, row in FIELDS.items() if row.positional)
PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}


def schema_of(names: Iterable[str]) -> str:
    """These fields as the arguments of an operator."""
    types = {name: get_args(_HINTS[name])[0] for name in names}
    return ", ".join(
        f"{_SCHEMA_TYPES[get_args(x)[0]]}? {name}" if get_args(x) else f"{_SCHEMA_TYPES[x]} {name}"
        for name, x in types.items()
    )


def present(extras: Extras) -> dict[str, Tensor]:
    return {name: x for name, x in zip(Extras._fields, extras, strict=True) if x is not None}


def in_effect(options: Options, tensors: Iterable[str]) -> frozenset[str]:
    """The public names of a call's options. A window that ends at the query is "causal" too."""
    names = {"mask" if name in MASK_TABLES else name for name in tensors}
    names |= {name for name, x in options._asdict().items() if x != Options._field_defaults.get(name)}
    sides = {
        "causal": options.right == 0,
        "window": options.left is not None or options.right not in (None, 0),
        "q_offset": options.offset is not None,
    }
    names |= {name for name, present in sides.items() if present}
    return frozenset(name for name in names if name in ARGUMENTS and not ARGUMENTS[name].steers)


def check_layout(layout: Any) -> None:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout must be 'bshd' or 'bhsd', got {layout!r}")


def settings(
    k: Any,
    packing: tuple[Any, ...] | None = None,
    *,
    layout: str = "bshd",
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | Mask | None = None,
    dropout: float = 0.0,
    finite_minimum: bool = False,
    placed: bool = False,
    **others: Any,
) -> tuple[Extras, Options]:
    """Check what needs no shape. A packed call's `packing` has the arguments in `PACKING`.

    The keywords that are spelt out have several forms, or a default that is not None. The `others` follow their rows.
    A call is `placed` if it has some further use for `q_offset`.
    """
    tensors: dict[str, Any] = {}
    values: dict[str, Any] = {}
    if packing is not None:
        check_types(cu_seqlens_q=packing[0], cu_seqlens_k=packing[1])
        layout, others = "thd", others | dict(zip(PACKING, packing, strict=True))
    elif layout != "bshd":
        check_layout(layout)
    for name, x in others.items():
        if x is None:
            continue
        if (check := ARGUMENTS[name].check) is not None:
            values[name] = check(name, x)
        elif isinstance(x, Tensor):
            tensors[name] = x
        else:
            raise TypeError(f"{name} must be a tensor or None, got {type(x).__name__}")
    if type(dropout) is not float or dropout:
        values["dropout"] = _probability("dropout", dropout)
    if finite_minimum and "bias" in tensors:
        values["finite_minimum"] = True

    left = right = offset = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), each an int or None, got {window!r}")
        left, right = _integer("window[0]", window[0]), _integer("window[1]", window[1])
    if causal is True:
        right = 0
    elif causal is not False:
        check_flag("causal", causal)
    if q_offset is not None:
        if not (causal or placed or window is not None or any(others.get(name) is not None for name in POSITIONAL)):
            needs = " or ".join(POSITIONAL)
            raise ValueError(f"q_offset places the diagonal, so it needs causal=True, a window or {needs}")
        if isinstance(q_offset, Tensor):
            tensors["q_offset"] = q_offset
        else:
            offset = _integer("q_offset", q_offset, least=None)

    if isinstance(mask, Mask):
        kv_len = k.shape[-2 if layout == "bhsd" else -3] if isinstance(k, Tensor) and k.ndim > 2 else 0
        tables, (_, _, rows, keys) = mask._for_keys(kv_len), mask.shape
        tensors |= dict(zip(MASK_TABLES, tables, strict=True))
        if tables.bools is None:
            values |= {"mask_rows": rows, "mask_keys": kv_len if keys is None else keys, "mask_block": mask._block}
    elif mask is not None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a bool tensor or a headway.Mask, got {type(mask).__name__}")
        tensors["mask"] = mask
    return Extras(**tensors) if tensors else NO_EXTRAS, Options(layout, left, right, offset, **values)


_KEYWORDS = frozenset(name for name, row in ARGUMENTS.items() if row.dense) - {*PACKING, "score_mod"}


def named_settings(
    k: Any, keywords: Mapping[str, Any], packing: Any = None, *, finite_minimum: bool = False
) -> tuple[Extras, Options]:
    """`settings` for the keywords that a caller gave."""
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"unexpected keyword argument {name!r}")
    return settings(k, packing, **keywords, finite_minimum=finite_minimum)
