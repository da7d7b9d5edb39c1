"""An e4m3 q over an fp8 cache."""

import pytest
import torch

import headway
from headway.bench.latent.standards import sequence_standards
from tests.dense.harness import every_backend
from tests.latent.harness import DEVICE, GPU, SCALE, ints, normal

E4M3, LENGTHS = torch.float8_e4m3fn, (700, 64, 3, 130)


def draw(heads, queries):
    cache, cache_scale = headway.quantize_latents(normal(len(LENGTHS), 704, 576), "fp8")
    q, descale = normal(len(LENGTHS), queries, heads, 576, seed=1).to(E4M3), torch.tensor([-0.75], device=DEVICE)
    return q, cache, {"scale": SCALE, "cache_scale": cache_scale, "q_descale": descale}


@every_backend
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (40, 3), (128, 1)])
def test_with_and_without_the_lse(backend, heads, queries):
    if backend == "triton" and not GPU:
        pytest.skip("the interpreter cannot multiply bfloat16")
    q, cache, options = draw(heads, queries)
    alone = headway.mla_decode(q, cache, ints(LENGTHS), backend=backend, **options)
    out, lse = headway.mla_decode(q, cache, ints(LENGTHS), return_lse=True, backend=backend, **options)
    assert alone.dtype == out.dtype == torch.bfloat16
    for b, length in enumerate(LENGTHS):
        keys = headway.dequantize_latents(cache[b, :length], options["cache_scale"], torch.float32)
        standards = sequence_standards(q[b].bfloat16(), keys, -0.75 * SCALE, 512)
        assert all(standards[name].judge(x[b]).ok for name, x in (("out", alone), ("out", out), ("lse", lse)))


def test_packed_queries_and_out():
    q, cache, options = draw(64, 2)
    whole, room = headway.mla_decode(q, cache, ints(LENGTHS), **options), q.new_empty(8, 64, 512, dtype=torch.bfloat16)
    headway.mla_decode(q.flatten(0, 1), cache, ints(LENGTHS), cu_seqlens_q=ints([0, 2, 4, 6, 8]), out=room, **options)
    torch.testing.assert_close(room.view_as(whole), whole, rtol=0, atol=2**-6)


def test_bad_input_is_named():
    q, cache, options = draw(2, 1)
    for change, error, words in (
        ({"q": q.bfloat16()}, ValueError, "q_descale is for a torch.float8_e4m3fn q"),
        ({"q_descale": torch.ones(2, device=DEVICE)}, ValueError, r"q_descale must have shape \(1,\)"),
        ({"cache": cache.bfloat16(), "cache_scale": None}, TypeError, "q is torch.float8_e4m3fn, but cache is"),
        (
            dict(zip(("cache", "cache_scale"), headway.quantize_latents(cache.float(), "mxfp4"), strict=True)),
            TypeError,
            "fp8 format",
        ),
    ):
        with pytest.raises(error, match=words):
            headway.mla_decode(**{"q": q, "cache": cache, "kv_lengths": ints(LENGTHS)} | options | change)
