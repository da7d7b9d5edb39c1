"""Public calls that reach every kernel: the benchmark's dense shapes, and a sample of each operator's options.

Their large tensors are never written or read, and so take no memory.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import headway
from headway.bench.dense.workloads import DTYPES, table
from headway.compat.flash_attn import flash_attn_with_kvcache
from headway.depth import Norm, attend_block, merge_running_sum

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
Case = tuple[str, Callable[[], str | None]]


def ints(*shape: int, value: int = 0) -> torch.Tensor:
    return torch.full(shape, value, dtype=torch.int32)


def dense(sizes: tuple[int, ...], dtype: torch.dtype, backward: bool = True, **options: Any) -> str | None:
    batch, heads, kv_heads, q_len, kv_len, dim, v_dim = sizes
    shapes = (q_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, v_dim)
    q, k, v = (torch.empty(*[batch] * ("cu_seqlens_q" not in options), *shape, dtype=dtype) for shape in shapes)
    if dtype.itemsize == 1:
        headway.attention(q, k, v, **options)
    else:
        out, lse = headway.functional.forward(q, k, v, **options)
        learned = {f"d{name}": torch.empty_like(options[name]) for name in ("bias", "sinks") if name in options}
        if backward:
            headway.functional.backward(out, q, k, v, out, lse, **learned, **options)
    return None if "cu_seqlens_q" in options else headway.explain(q, k, v, **options).name


def benchmark_shapes(arch: int) -> Iterator[Case]:
    for row in table("workloads.csv") + table("models.csv"):
        sizes = tuple(row[name] for name in ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim"))
        mask, options = row["mask"], {}
        if mask.startswith("window"):
            options = {"window": (int(mask.removeprefix("window")), 0)}
        elif mask.endswith(("documents", "images")):
            options = {"cu_seqlens_q": ints(17), "cu_seqlens_k": ints(17), "causal": mask != "images"}
        elif mask != "none":
            options = {
                "causal": lambda: {"causal": True},
                "lengths": lambda row=row: {"kv_lengths": ints(row["batch"])},
                "key-mask": lambda row=row: {"mask": torch.ones(row["batch"], 1, 1, row["kv_len"]).bool()},
                "bias": lambda row=row: {"bias": torch.empty(row["heads"], row["q_len"], row["kv_len"], dtype=BF16)},
            }[mask]()
        yield row["name"], partial(dense, (*sizes, row.get("v_dim", sizes[-1])), DTYPES[row["dtype"]], **options)


def dense_options(arch: int) -> Iterator[Case]:
    ids, heads = ints(1, 2048), torch.zeros(8)
    scores = {"softcap": 5.0, "alibi_slopes": heads, "sinks": heads, "dropout": 0.1, "dropout_seed": torch.tensor(1)}
    rare = scores | {"mask": torch.ones(99, 99).bool(), "bias": torch.empty(99, 99), "window": (9, 0), "scale": -1.0}
    rare |= {"cu_seqlens_q": ints(4).long(), "cu_seqlens_k": ints(4).long()}
    for name, dim, dtype, options in (
        ("softcap", 128, BF16, {"softcap": 5.0}),
        ("alibi", 64, BF16, {"alibi_slopes": heads}),
        ("sinks", 64, BF16, {"sinks": heads}),
        ("segments", 64, BF16, {"mask": headway.Mask.from_segments(ids, ids)}),
        ("bias", 128, BF16, {"bias": torch.empty(2048, 2048, dtype=BF16)}),
        ("fp16 bias", 64, FP16, {"bias": torch.empty(2048, 2048, dtype=FP16), "softcap": 5.0}),
        ("deterministic", 128, BF16, {"deterministic": True}),
        ("fp8 scores", 64, E4M3, scores | {"v_descale": torch.ones(1)}),
        ("every option", 192, FP16, rare),
    ):
        yield name, partial(dense, (4, 8, 8, 2048, 2048, dim, min(dim, 128)), dtype, **options)


def paged(batch: int, queries: int, dim: int, page: int | None, dtypes: tuple[Any, Any], **options: Any) -> None:
    q, size = torch.empty(batch, queries, 32, dim, dtype=dtypes[0]), page or 8192
    cache = torch.empty(batch * 8192 // size, size, 8, dim, dtype=dtypes[1])
    table = ints(batch, 8192 // size) if page else None
    headway.paged_attention(q, cache, cache, ints(batch), block_table=table, backend="triton", **options)


def latent(batch: int, heads: int, format: str, page: int, backend: str, **options: Any) -> None:
    q, cache, scale = torch.empty(batch, 1, heads, 576, dtype=BF16), torch.zeros(2, page, 576, dtype=BF16), None
    if format != "bf16":
        cache, scale = headway.quantize_latents(cache, format)
    options |= {"cache_scale": scale, "block_table": ints(batch, 8192 // page), "backend": backend}
    headway.mla_decode(q, cache, ints(batch), scale=1.0, **options)
    headway.append_latents(cache, q[0, 0, :1], ints(1), cache_scale=scale, backend="triton")


def appended() -> None:
    q, cache, angles = torch.zeros(2, 1, 2, 64, dtype=BF16), torch.zeros(2, 64, 2, 64, dtype=BF16), torch.zeros(64, 16)
    # The attention that follows reads lengths that the append would have written.
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        flash_attn_with_kvcache(q, cache, cache.clone(), q, q, angles.to(BF16), angles.to(BF16), cache_seqlens=ints(2))


def decoding(arch: int) -> Iterator[Case]:
    heads = torch.zeros(32)
    scores = {"softcap": 30.0, "alibi_slopes": heads, "sinks": heads, "window": (999, 0), "q_offset": 3}
    yield "paged one", partial(paged, 1, 1, 128, 16, (BF16, BF16))
    yield "paged many", partial(paged, 64, 4, 128, 1, (BF16, BF16), return_lse=True)
    yield "paged whole", partial(paged, 2, 2048, 64, None, (FP16, FP16))
    yield "paged fp8", partial(paged, 4, 1, 128, 16, (BF16, E4M3), k_descale=torch.ones(8), v_descale=torch.ones(1))
    yield "paged options", partial(paged, 4, 2, 72, 16, (FP32, FP32), q_lengths=ints(4), **scores)
    yield "paged append", appended
    backends = ("hopper", "triton")[arch != 90 :]
    for backend, format, heads in itertools.product(backends, ("bf16", "fp8", "mxfp4"), (16, 128)):
        if backend == "hopper" or heads == 16:
            yield f"latent {backend} {format} {heads}", partial(latent, 4, heads, format, 64, backend)
    yield "latent invariant", partial(latent, 256, 32, "bf16", 1, backends[0], batch_invariant=True)


def over_depth(sources: int, queries: int, dim: int) -> None:
    x, w = (torch.zeros(n, dim, dtype=BF16, requires_grad=True) for n in (4, queries))
    outs, lses, views = attend_block([x] * sources, w, backend="triton")
    merged = merge_running_sum(outs[0], lses[0], x, w[0], update=x, norm=Norm(w[0], 1e-6), backend="triton")
    sum(y.sum() for y in (*outs, *lses, *views, *merged)).backward()


def every(arch: int) -> Iterator[Case]:
    yield from ((f"dense {name}", call) for name, call in benchmark_shapes(arch))
    yield from ((f"option {name}", call) for name, call in dense_options(arch))
    yield from decoding(arch)
    yield from ((f"depth {shape}", partial(over_depth, *shape)) for shape in ((4, 8, 512), (9, 1, 7168), (8, 24, 7168)))
