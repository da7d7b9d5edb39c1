"""Read result files. `docs/report.md` says what is taken from each format."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from headway.bench.records import FORMAT_VERSION
from headway.bench.saved import Unreadable, read_text
from headway.bench.spelling import dtype_name, keyword, printable
from headway.report.measurements import Dense, Measurement, Run, Shape
from headway.report.scan import Scanner

Record = Mapping[str, Any]

_PASS_NAMES = {"forward": "fwd", "backward": "bwd"}
_NOT_THE_WORK = ("name", "suite", "device", "seed")
_DENSE = ("batch", "heads", "kv_heads", "seq_len", "kv_len", "head_dim", "dtype", "mask")


def _positive(value: Any) -> float | None:
    """A number as it stands, or in quotes."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 1e-30 < number < 1e30 else None


def _count(record: Record, key: str, default: int | None = None) -> int:
    number = _positive(record.get(key, default))
    if number is None or number % 1:
        raise ValueError(f"its {key} is {record.get(key)!r}, not a count")
    return int(number)


def _true(value: Any) -> bool:
    return keyword(str(value)) in ("true", "1", "yes")


def _part(record: Record, key: str) -> Record:
    part = record.get(key) or {}
    if not isinstance(part, dict):
        raise ValueError(f"its {key} is not an object")
    return part


def _text(record: Record, key: str, default: str = "") -> str:
    return default if record.get(key) is None else printable(record[key]) or default


def _pairs(wl: Record, leaving: Sequence[str]) -> tuple[tuple[str, str], ...]:
    values = {key: x if isinstance(x, str) else json.dumps(x) for key, x in wl.items() if key not in leaving}
    return tuple((printable(key), printable(value).casefold()) for key, value in sorted(values.items()))


def _shape(wl: Record, tags: Record) -> tuple[str, Shape]:
    if "format" in wl and "tokens" in wl:
        return "latent", _pairs(wl, _NOT_THE_WORK)
    if "calls" in wl or "blocks" in wl:
        return "depth", _pairs(wl, _NOT_THE_WORK)
    if not all(key in wl for key in ("batch", "seq_len", "heads", "head_dim")):
        return "other", _pairs(wl, _NOT_THE_WORK)
    batch, heads, length, dim = (_count(wl, key) for key in ("batch", "heads", "seq_len", "head_dim"))
    sizes = (batch, heads, _count(wl, "kv_heads", heads), length, _count(wl, "kv_len", length), dim)
    extras, host = _pairs(wl, _NOT_THE_WORK + _DENSE), keyword(_text(tags, "clock")) == "host"
    kinds = dtype_name(_text(wl, "dtype", "unknown")), keyword(_text(wl, "mask", "none"))
    return "host" if host else "attention", Dense(*sizes, *kinds, extras + (("clock", "host"),) * host)


def _failure(record: Record) -> tuple[str, bool]:
    """The reason, and whether it was never called."""
    error = record.get("err")
    if isinstance(error, dict):
        kind, message = _text(error, "type"), _text(error, "msg")
        unavailable = keyword(kind) == "unavailable"
        return message if unavailable else ": ".join(filter(None, (kind, message))) or "it failed", unavailable
    wrong = not _true(_part(record, "corr").get("ok", True))
    return _text(record, "err", "its result was wrong" if wrong else "the record has no valid time"), False


def _from_kernels_benchmarks(record: Record, file: str) -> Iterator[Measurement]:
    """Ours are these, with more fields."""
    if _count(record, "format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"its format_version is {record['format_version']}, which needs a newer headway")
    wl, tags, env, latency = (_part(record, key) for key in ("wl", "tags", "env", "lat_ms"))
    family, shape = _shape(wl, tags)
    pass_name = keyword(_text(record, "pass") or _text(tags, "pass", "fwd"))
    pass_name = _PASS_NAMES.get(pass_name, pass_name)
    ok = _true(record.get("ok", True)) and _true(_part(record, "corr").get("ok", True)) and not record.get("err")
    ms, low, high = (_positive(latency.get(key)) if ok else None for key in ("p50", "p10", "p90"))
    flops, bytes = shape.work(pass_name) if isinstance(shape, Dense) and family == "attention" else (None, None)
    name = _text(wl, "name", str(shape) if isinstance(shape, Dense) else "unnamed")
    card = _text(env, "gpu", "CPU" if keyword(_text(wl, "device")) == "cpu" else "an unnamed card")
    failure, unavailable = (None, False) if ms else _failure(record)
    yield Measurement(
        file,
        Run(_text(record, "run", file), card),
        family,
        _text(wl, "suite", {"latent": "mla", "depth": "depth"}.get(family, "")),
        f"{name}, {_text(wl, 'layout')}, {_text(wl, 'format')}" if family == "latent" else name,
        shape,
        pass_name,
        _text(record, "impl", "unnamed"),
        ms,
        failure,
        unavailable,
        spread=(low, high) if low and high else None,
        flops=_positive(record.get("flops")) or flops,
        bytes=_positive(record.get("bytes")) or bytes,
        floor_ms=_positive(record.get("floor_ms")),
        fastest_peer=_true(record["fastest_peer"]) if "fastest_peer" in record else None,
        note=_text(record, "note") or None,
        peers_restricted="peers" in tags,
        seed=_text(wl, "seed") or None,
    )


def _from_probjax(record: Record, file: str) -> Iterator[Measurement]:
    """A row that failed in the backward may keep its forward time. Its benchmark runs in bf16."""
    batch, heads, q_len, kv_len, dim = (_count(record, key) for key in ("b", "h", "lq", "lkv", "d"))
    masked, note = _true(record.get("masked")), _text(record, "note")
    dtype = dtype_name(_text(record, "dtype", "bf16"))
    shape = Dense(batch, heads, heads, q_len, kv_len, dim, dtype, "lengths" if masked else "none")
    run = Run(_text(record, "label", file), _text(record, "gpu", "an unnamed card"), _text(record, "host"))
    failed = keyword(_text(record, "status", "ok")) != "ok"
    for pass_name in ("fwd", "fwd_bwd"):
        ms = _positive(record.get(f"{pass_name}_ms"))
        if ms or failed or f"{pass_name}_ms" in record:
            flops, bytes = shape.work(pass_name)
            reason = _text(record, "error", _text(record, "status") if failed else "the record has no valid time")
            yield Measurement(
                *(file, run, "attention", "", _text(record, "shape", str(shape)), shape, pass_name),
                impl=_text(record, "impl", "unnamed"),
                ms=ms,
                failure=None if ms else reason,
                flops=flops,
                bytes=bytes,
                stands_aside=masked and "unmasked" in note.casefold(),
                note=note or None,
            )


def read_results(path: Path) -> tuple[list[Measurement], list[str]]:
    """A file's measurements, and warnings about all that was passed over."""
    measurements: list[Measurement] = []
    warnings: list[str] = []
    names: dict[Shape, str] = {}
    for line, record in Scanner(path, read_text(path), warnings).objects():
        try:
            if "impl" in record and "wl" in record:
                measurements += _from_kernels_benchmarks(record, printable(path))
            elif "impl" in record and "lq" in record:  # probjax reuses names, so only the sizes tell shapes apart
                found = list(_from_probjax(record, printable(path)))
                if not found:
                    raise ValueError("it has no time and no error")
                measurements += [each._replace(name=names.setdefault(each.shape, each.name)) for each in found]
            else:
                raise ValueError("it is in none of the known formats")
        except ValueError as error:
            warnings.append(f"{path}, line {line} is left out: {printable(error)}")
    if not measurements:
        why = f" ({warnings[0]})" if warnings else ""
        raise Unreadable(f"{path} holds no record of headway, kernels-benchmarks or probjax{why}")
    return measurements, warnings
