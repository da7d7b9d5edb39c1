"""A call of each pipelined kernel, whose results must repeat bit for bit."""

import functools

import torch

import headway
from tests.custom import test_attention as custom
from tests.custom.harness import run
from tests.dense import harness as dense
from tests.depth import checks as depth
from tests.latent import harness as latent
from tests.latent.lists import Sparse, draw_source
from tests.paged import harness as paged

# Long enough on a GPU that every ring of tiles wraps round, and that persistent programs take several items.
SIZE = 10 if dense.GPU else 1


def _dense(backend, rows, keys, dim, heads=1 + SIZE, pinned=None, dtype=dense.HALF, **options):
    q, k, v, dout = dense.draw(1 + SIZE // 3, rows, keys, heads, dim=dim, dtype=dtype)
    options |= {"backend": backend}
    if backend == "hopper" and pinned:
        options["plan"] = pinned
    summed_in_any_order = dense.sums_dq_in_any_order(q, k, v, options)

    def call():
        out, lse = headway.functional.forward(q, k, v, **options)
        dq, dk, dv = headway.functional.backward(dout, q, k, v, out, lse, **options)
        return (out, lse, dk, dv) if summed_in_any_order else (out, lse, dk, dv, dq)

    return call


def _with_options(backend):
    length = 70 * SIZE
    options = {"mask": headway.Mask.from_dense(paged.normal(length, length) > 0), "bias": paged.normal(length, length)}
    options["bias"][5:9] = -1e9
    return _dense(backend, length, length, 64, dropout=0.1, dropout_seed=dense.ints(1, dtype=torch.int64), **options)


def _with_a_score_mod(backend):
    problem, tensors = dense.draw(2, 70 * SIZE, heads=2), custom.relative_tensors()
    return lambda: tuple(run(backend, custom.relative, problem, tensors, causal=True, deterministic=True).values())


def _with_a_learned_bias(backend):
    (q, k, v, dout), length = dense.draw(2, 64 * SIZE, heads=1 + SIZE), 64 * SIZE
    options = {"bias": paged.normal(1, 1 + SIZE, length, length).to(q.dtype), "causal": True, "backend": backend}
    summed_in_any_order = dense.sums_dq_in_any_order(q, k, v, options)

    def call():
        (out, lse), dbias = headway.functional.forward(q, k, v, **options), torch.empty_like(options["bias"])
        dq, dk, dv = headway.functional.backward(dout, q, k, v, out, lse, dbias=dbias, **options)
        return (out, dk, dv, dbias) if summed_in_any_order else (out, dk, dv, dbias, dq)

    return call


def _stacked(backend, forward):
    q, k, v, _ = dense.draw(1 + SIZE, 17, 70 * SIZE, heads=8, kv_heads=2, dim=128)
    options = {"causal": True, "backend": backend, "plan": forward if backend == "hopper" else None}
    return lambda: headway.functional.forward(q, k, v, **options)


def _fp8(backend):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in dense.draw(1 + SIZE // 3, 70 * SIZE, heads=1 + SIZE, dim=128)[:3])
    return lambda: (headway.attention(q, k, v, causal=True, backend=backend),)


def _latent(backend, format, heads, layout=64):
    return functools.partial(latent.draw([300 * SIZE, 0, 7, 70 * SIZE], format, layout, heads).decode, backend)


def _latent_in_fp8(backend, layout=64):
    case = latent.draw([300 * SIZE, 0, 7, 70 * SIZE], "fp8", layout, heads=128, dtype=torch.bfloat16)
    arguments = case.q.to(torch.float8_e4m3fn), case.cache, case.lengths
    return lambda: (headway.mla_decode(*arguments, scale=latent.SCALE, backend=backend, **case.options),)


def _sparse(backend, format, width, top_ks=(13, 200)):
    sources = (draw_source((2 * SIZE,), top_k * SIZE, format, width, seed=top_k) for top_k in top_ks)
    return functools.partial(Sparse(*sources, heads=16, sinks=latent.normal(16)).attend, backend)


def _latent_mixed(backend):
    case = latent.draw([300 * SIZE, 0, 7, 70 * SIZE], "fp8_blocks")
    case.q = latent.normal(4 + SIZE, 8, 576)
    return functools.partial(case.decode, backend, cu_seqlens_q=latent.ints([0, 1, 1, 4, 4 + SIZE]))


def _paged(backend):
    return functools.partial(paged.draw([300 * SIZE, 0, 7, 70 * SIZE], dim=128).attend, backend)


def _mixed(backend, page_size=16, queries=(1, 0, 3, 20 * SIZE), dim=128, dtypes=None, return_lse=True, **options):
    case = paged.draw([300 * SIZE, 0, 7, 70 * SIZE], page_size, queries=[*queries], dim=dim, **dtypes or {})
    (q, bounds), tensors = case.packed(), (case.k_cache, case.v_cache, case.lengths)
    options |= {"block_table": case.table, "cu_seqlens_q": bounds, "return_lse": return_lse, "backend": backend}
    attend = functools.partial(headway.paged_attention, q, *tensors, **options)
    return attend if return_lse else lambda: (attend(),)


def _depth(backend, queries):
    inputs, gradients = depth.draw(3, queries, (2 * SIZE**3,), 512)
    return lambda: tuple(depth.depth_definition.differentiate(depth.ours(backend), inputs, gradients).values())


def _dense_of(*sizes, **options):
    return lambda backend: _dense(backend, *sizes, **options)


_SHORT = "hopper_short_forward:{}+hopper_short_{}_backward:{}"
_REMAINDER = "hopper_forward:128x128/2@1+hopper_{}/4@1"
# Each takes a back end, and returns the call.
ON_HOPPER = {
    **{f"dense {dim}": _dense_of(70 * SIZE, 70 * SIZE, dim, causal=True) for dim in (32, 64, 128, 512)},
    "dense 256": _dense_of(70 * SIZE, 70 * SIZE, 256, pinned="hopper_dkdv:64x64/1", causal=True),
    **{f"dense chunks {dim}": _dense_of(70 * SIZE, 70 * SIZE, dim, causal=True) for dim in (40, 80, 96, 160)},
    **{f"dense float32 {dim}": _dense_of(70 * SIZE, 70 * SIZE, dim, dtype=torch.float32) for dim in (64, 128)},
    "dense tiny windows": _dense_of(49, 49, 32, 1 + 3 * SIZE**2, softcap=5.0),
    "dense deterministic": _dense_of(70 * SIZE, 70 * SIZE, 128, window=(200, 0), deterministic=True),
    "dense few queries": _dense_of(9, 200 * SIZE**2, 64, 1),
    "dense few keys": _dense_of(200 * SIZE**2, 9, 64, 1),
    "dense short keys": _dense_of(70 * SIZE, 200, 32, pinned=_SHORT.format("512x64/1", "kv", "64x256/1")),
    "dense short rows": _dense_of(100, 70 * SIZE, 64, pinned=_SHORT.format("64x128/2", "q", "128x64/1")),
    "dense short narrow rows": _dense_of(250, 70 * SIZE, 32, pinned=_SHORT.format("64x64/1", "q", "256x64/2")),
    "dense short repeats": _dense_of(60, 70 * SIZE, 32, pinned=_SHORT.format("64x128/1", "q", "64x64/1"), scale=5.0),
    "dense short wide rows": _dense_of(9, 70 * SIZE, 128, pinned=_SHORT.format("64x64/1", "q", "64x64/2")),
    "dense short wide keys": _dense_of(70 * SIZE, 9, 128, pinned=_SHORT.format("64x128/1", "kv", "64x64/2")),
    "dense short staying keys 64": _dense_of(200 * SIZE, 77, 64, pinned="hopper_short_forward:256x64/1"),
    "dense short staying keys 80": _dense_of(200 * SIZE, 77, 80, pinned="hopper_short_forward:256x64/1"),
    "dense short staying keys 128": _dense_of(200 * SIZE, 50, 128, pinned="hopper_short_forward:256x64/1"),
    "dense lean": _dense_of(200 * SIZE, 150, 128, pinned="hopper_lean_forward:128x64/1"),
    "dense lean 192": _dense_of(200 * SIZE, 150, 128, pinned="hopper_lean_forward:192x64/1"),
    "dense raised anchors": _dense_of(70 * SIZE, 70 * SIZE, 64, dtype=torch.float16, scale=2.0),
    "dense rounds": _dense_of(
        60,
        200 * SIZE,
        128,
        pinned="hopper_forward:128x128/2x3+hopper_short_q_backward:64x64/2x3",
        window=(99 * SIZE, 0),
    ),
    "dense remainder": _dense_of(200 * SIZE, 200 * SIZE, 128, pinned=_REMAINDER.format("backward:64x128")),
    "dense deterministic remainder": _dense_of(
        200 * SIZE, 200 * SIZE, 128, pinned=_REMAINDER.format("dkdv:64x128/3@1+hopper_dq:128x64"), deterministic=True
    ),
    "dense four groups": _dense_of(70 * SIZE, 70 * SIZE, 64, pinned="hopper_forward:256x64/1", causal=True),
    "dense stacked": functools.partial(_stacked, forward="hopper_forward:128x64:stacked/1"),
    "dense short stacked": functools.partial(_stacked, forward="hopper_short_forward:64x64:stacked/2"),
    "dense options": _with_options,
    "dense learned bias": _with_a_learned_bias,
    "dense score_mod": _with_a_score_mod,
    "dense fp8": _fp8,
    **{
        f"latent {format} {heads}": functools.partial(_latent, format=format, heads=heads)
        for format in latent.FORMATS
        for heads in (16, 32, 128)
    },
}
ON_HOPPER |= {"mixed": _mixed, "invariant": functools.partial(_mixed, batch_invariant=True)}
ON_HOPPER |= {"mixed fp8": functools.partial(_mixed, dtypes={"cache_dtype": paged.E4M3}), "latent mixed": _latent_mixed}
ON_HOPPER["sparse, one cache"] = functools.partial(_sparse, format="fp8_blocks", width=576, top_ks=[200])
ON_HOPPER |= {"latent fp8 queries": _latent_in_fp8, "mixed gathered": functools.partial(_mixed, page_size=5)}
ON_HOPPER["latent alone"] = functools.partial(_latent, format="plain", heads=64)
ON_HOPPER["latent gathered"] = functools.partial(_latent, format="plain", heads=128, layout=16)
ON_HOPPER["latent fp8 queries, gathered"] = functools.partial(_latent_in_fp8, layout=16)
ON_HOPPER["three groups"] = functools.partial(_mixed, queries=(1, 0, 3, 70 * SIZE), dim=64, batch_invariant=True)
ON_HOPPER["three groups in fp8"] = functools.partial(
    ON_HOPPER["three groups"], dtypes={"dtype": paged.E4M3}, return_lse=False
)
CALLS = ON_HOPPER | {"paged": _paged, "uneven decodes": functools.partial(_mixed, queries=(1, 0, 3, 1), max_seqlen_q=3)}
CALLS |= {f"sparse {x}": functools.partial(_sparse, format=x, width=n) for x, n in latent.TOKEN_WIDTHS.items()}
CALLS |= {f"depth {n}": functools.partial(_depth, queries=n) for n in (1, 8)}
