"""Small result files, with made-up times."""

import json


def record(impl="headway", ms=1.0, *, name="short", length=1024, run="one", gpu="Card A", spread=0.01, **more):
    """As kernels-benchmarks writes it. With no `ms` it has failed."""
    return {
        "run": run,
        "impl": impl,
        "tags": {},
        "wl": {"name": name, "batch": 2, "seq_len": length, "heads": 8, "head_dim": 64, "dtype": "bfloat16"},
        "env": {"gpu": gpu},
        "lat_ms": ms and {"p10": ms * (1 - spread), "p50": ms, "p90": ms * (1 + spread)},
        "ok": ms is not None,
        "err": None if ms else {"type": "RuntimeError", "msg": "out of luck"},
        **more,
    }


def lines(*records):
    return "".join(json.dumps(each) + "\n" for each in records)


def result(impl, fwd_ms=None, fwd_bwd_ms=None, **more):
    """As probjax writes it."""
    times = {name: ms for name, ms in (("fwd_ms", fwd_ms), ("fwd_bwd_ms", fwd_bwd_ms)) if ms}
    outcome = {"status": "ok"} if fwd_bwd_ms else {"status": "error", "error": "ValueError: no backward"}
    sizes = {"B": 2, "Lq": 1024, "Lkv": 1024, "H": 8, "D": 64, "masked": False}
    return (
        {"label": "monday", "host": "n1", "gpu": "Card B", "shape": "square", **sizes, "impl": impl}
        | times
        | outcome
        | more
    )


def probjax(*results, indent=1):
    whole = {"device": {"cc": "9.0"}, "description": 'the "results": [', "results": results, "script": "bench.py"}
    return json.dumps(whole, indent=indent) + "\n"


def write(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name
