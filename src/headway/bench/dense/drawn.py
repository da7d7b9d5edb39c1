"""The suite `random`: shapes drawn from the seed, so that no plan can have been fitted to them."""

import dataclasses
import math
import random

from headway.bench.dense.workloads import BOTH, MASKS, Workload
from headway.runtime.sizes import padded

SUITE = "random"
ROWS = tuple(f"{SUITE}_{i:02}" for i in range(40))
HEAD_DIMS = (32, 64, 80, 96, 128, 256)
# Rates well under an H100's, so that the peers keep to the limit too. The bytes leave room for every layout.
MOST_SECONDS, _FLOPS, _BYTES, _MOST_BYTES = 0.02, 250e12, 1.5e12, 4e9


def _log_uniform(draw: random.Random, least: int, most: int) -> int:
    return int(least * math.exp(draw.random() * math.log((most + 1) / least)))


def estimated_seconds(workload: Workload) -> float:
    """Of forward plus backward, over whole tiles, and with no gain from heads narrower than 64."""
    w, q_len, kv_len = workload, -(-workload.q_len // 128) * 128, -(-workload.kv_len // 128) * 128
    tiled = dataclasses.replace(w, q_len=q_len, kv_len=kv_len, head_dim=max(64, padded(w.head_dim)))
    return tiled.flops(BOTH) / _FLOPS + w.bytes(BOTH) / _BYTES


def drawn(row: str, seed: int) -> Workload:
    """Batch and heads give way to the lengths, which are drawn again only if they leave no room for either."""
    draw = random.Random(f"{seed} {row}")
    dim, mask = draw.choice(HEAD_DIMS), draw.choice(MASKS)
    while True:
        q_len = _log_uniform(draw, 16, 131072)
        kv_len = q_len if mask == "causal" else _log_uniform(draw, 16, 131072)
        for _ in range(200):
            batch, group = _log_uniform(draw, 1, 256), draw.choice([1, 1, 1, 2, 4, 8])
            kv_heads = _log_uniform(draw, 1, 64 // group)
            heads = kv_heads * group
            words = [row, f"b{batch}", f"h{heads}" + f"x{kv_heads}" * (group > 1)]
            words += [f"t{q_len}" + f"x{kv_len}" * (kv_len != q_len), f"d{dim}", *[mask] * (mask != "none")]
            workload = Workload(SUITE, "_".join(words), batch, heads, kv_heads, q_len, kv_len, dim, "bf16", mask, seed)
            if workload.bytes(BOTH) <= _MOST_BYTES and estimated_seconds(workload) < MOST_SECONDS:
                return workload
