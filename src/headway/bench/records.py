"""Results as lines of JSON, in the format of Hugging Face's kernels-benchmarks. `docs/benchmark.md` has the fields."""

import contextlib
import json
import math
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from headway.bench.timing import Timing, synchronize
from headway.testing.accuracy import Verdict
from headway.testing.environment import environment
from headway.testing.failure import Failure

FORMAT_VERSION = 1


@dataclass
class Result:
    """What became of one implementation in one pass over one shape: a timing, or else a failure.

    `verdicts` are by tensor. The one called "out" gives the record's `absmax`, and the others are gradients.
    `mean_errors` are the output's mean absolute and mean squared error.
    """

    impl: str
    pass_name: str
    timing: Timing | None = None
    failure: Failure | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    mean_errors: tuple[float, float] | None = None
    peak_bytes: int | None = None
    first_call_ms: float | None = None
    note: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)

    def judged(self, verdicts: Mapping[str, Verdict]) -> None:
        """Keep the verdicts, and fail if any does."""
        self.verdicts = dict(verdicts)
        wrong = [
            f"{name} is off by {v.error:.2e} (allowed {v.allowed:.2e})" for name, v in verdicts.items() if not v.ok
        ]
        if wrong:
            self.failure = Failure("Inaccurate", ", ".join(wrong))

    @contextlib.contextmanager
    def containing(self) -> Iterator[None]:
        """An exception is this result's failure, and no other's."""
        try:
            yield
        except Exception as error:
            self.failure = Failure.of(error)

    @contextlib.contextmanager
    def first_call(self, device: torch.device) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(device)
        self.first_call_ms = (time.perf_counter() - start) * 1e3

    def timed(self, outcome: Timing | Failure) -> None:
        if isinstance(outcome, Failure):
            self.failure = outcome
        else:
            self.timing = outcome
            self.note = "; ".join(note for note in (self.note, outcome.note) if note) or None


class RecordWriter:
    """Writes each record as it comes, so that a run that is killed keeps its finished rows.

    An existing file raises `FileExistsError`. With no path, nothing is written. `tags` go on every record.
    """

    def __init__(self, path: Path | None, device: torch.device, tags: Mapping[str, Any] | None = None) -> None:
        self.run, self.env, self.tags = uuid.uuid4().hex, environment(device), dict(tags or {})
        self.path = path
        if path is not None:
            path.touch(exist_ok=False)

    def write(self, workload: Mapping[str, Any], result: Result, **extra: Any) -> None:
        """`workload` becomes the record's `wl`, and `extra` more fields at its top level."""
        if self.path is None:
            return
        out, failure = result.verdicts.get("out"), result.failure
        mae, mse = result.mean_errors or (None, None)
        record = {
            "format_version": FORMAT_VERSION,
            "ts": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "run": self.run,
            "impl": result.impl,
            "pass": result.pass_name,
            "tags": {**self.tags, **result.tags, "pass": result.pass_name},
            "wl": dict(workload),
            "env": self.env,
            "lat_ms": _latency(result.timing) if result.timing else None,
            "compile_ms": result.first_call_ms,
            "peak_bytes": result.peak_bytes,
            "ok": failure is None,
            "absmax": out.error if out else None,
            "corr": _correctness(out) | {"mae": mae, "mse": mse} if out else {},
            "grads": {name: _correctness(verdict) for name, verdict in result.verdicts.items() if name != "out"},
            "err": {"type": failure.kind, "msg": failure.reason} if failure else None,
            "note": result.note,
            **extra,
        }
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(record), allow_nan=False) + "\n")


def _latency(timing: Timing) -> dict[str, Any]:
    return {
        "p10": timing.percentile(0.1),
        "p50": timing.ms,
        "p90": timing.percentile(0.9),
        "mean": timing.mean,
        "iqr": timing.iqr,
        "raw_times": timing.times,
        "has_warnings": timing.odd or timing.note is not None,
        "reps": len(timing.times),
        "warmup": timing.warmup,
    }


def _correctness(verdict: Verdict) -> dict[str, Any]:
    """The rule bounds the largest absolute error alone, so it has no relative tolerance."""
    return {
        "ok": verdict.ok,
        "rtol": 0.0,
        "atol": verdict.allowed,
        "absmax": verdict.error,
        "ref": "float64",
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and a wrong result's error may be either."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
