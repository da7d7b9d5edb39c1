"""Every operator's largest plans compile for each kind of card, and fit it. Run these with `./run test -m cards`."""

import itertools
from unittest import mock

import pytest
import torch

import headway
from headway.depth import Norm, attend_block, merge_running_sum
from headway.runtime import card
from headway.runtime.card import A100, H100, RTX_3090, Card
from headway.runtime.launch import Chain, Launch
from tests.compiling import TRITONS, compile_all

L40S, B200 = Card(89, 142, 99 << 10, 96 << 20), Card(100, 148, 227 << 10, 126 << 20)
RTX_5090 = Card(120, 170, 99 << 10, 96 << 20)
CARDS = {each.arch: each for each in (A100, RTX_3090, L40S, H100, B200, RTX_5090)}
BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def _dense(dim, dtype, backend, options):
    x = torch.zeros(8, 256, 32, dim, dtype=dtype)
    out, lse = headway.functional.forward(x, x, x, backend=backend, **options)
    gradients = {f"d{name}": torch.zeros_like(options[name]) for name in ("bias", "sinks") if name in options}
    if dtype != E4M3:
        headway.functional.backward(x, x, x, x, out, lse, backend=backend, **gradients, **options)


def plain(fits, **options):
    for dim, dtype in itertools.product((64, 128, 256, 512), (BF16, FP32, E4M3)):
        if fits.roomy or (dim, dtype) != (512, FP32):  # which a small card refuses
            yield f"{dim} {dtype}", _dense(dim, dtype, "triton", options)
    for dim in (32, 64, 128, 256) * (fits.arch == 90):
        yield f"{dim}", _dense(dim, BF16, "hopper", options)


def biased(fits, **options):
    """An aligned float32 bias takes the most, since its tiles go through shared memory."""
    return plain(fits, bias=torch.zeros(256, 256), **options)


def every_option(fits):
    terms = {"sinks": torch.zeros(32), "alibi_slopes": torch.zeros(32), "softcap": 5.0}
    return biased(fits, mask=torch.ones(256, 256).bool(), dropout=0.1, dropout_seed=torch.tensor(1), **terms)


def decoding(_):
    lengths, table = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 64, dtype=torch.int32)
    options = {"block_table": table, "backend": "triton"}
    for dim, queries, dtype in itertools.product((128, 512), (1, 16), (BF16, FP32, E4M3)):
        q, cache = torch.zeros(2, queries, 8, dim, dtype=dtype), torch.zeros(2, 64, 2, dim, dtype=dtype)
        yield f"paged {dim} {queries} {dtype}", headway.paged_attention(q, cache, cache, lengths, **options)
        serving = {"cu_seqlens_q": torch.tensor([0, 0, 0]), "draft_mask": torch.ones(2, 4, 4).bool(), **options}
        yield f"mixed {dim} {queries} {dtype}", headway.paged_attention(q[0], cache, cache, lengths, **serving)
    for format, width in itertools.product(("bf16", "fp8", "mxfp4"), (576, 640)):
        q, cache, scale = torch.zeros(2, 1, 16, width, dtype=BF16), torch.zeros(2, 64, width, dtype=BF16), None
        if format != "bf16":
            cache, scale = headway.quantize_latents(cache, format)
        headway.append_latents(cache, q[0, 0, :2], lengths, cache_scale=scale, backend="triton")
        yield f"{format} {width}", headway.mla_decode(q, cache, lengths, scale=1.0, cache_scale=scale, **options)


def depth(_):
    shapes = (4, 8, 512), (9, 1, 7168), (8, 24, 7168), (2, 1, 16384), (64, 64, 2048)
    fullest = [((2, 8, 512), FP32), ((64, 8, 1024), torch.float16)]
    for (sources, queries, dim), dtype in [*itertools.product(shapes, (BF16, FP32)), *fullest]:
        x, w = (torch.zeros(n, dim, dtype=dtype, requires_grad=True) for n in (4, queries))
        outs, lses, views = attend_block([x] * sources, w, backend="triton")
        merged = merge_running_sum(outs[0], lses[0], x, w[0], update=x, norm=Norm(w[0], 1e-6), backend="triton")
        yield f"{sources}x{queries} {dim} {dtype}", sum(y.sum() for y in (*outs, *lses, *views, *merged)).backward()
        if ((sources, queries, dim), dtype) in fullest:  # with no gradient to carry, tiles are wider
            yield (
                f"{sources}x{queries} {dtype}",
                sum(attend_block([x] * sources, w, backend="triton")[0]).sum().backward(),
            )


def launches(calls, arch):
    """The calls plan for the card, and their launches are noted and not run."""
    noted = []
    with (
        mock.patch.multiple(card, interpreting=lambda: True, INTERPRETER=CARDS[arch]),
        mock.patch.object(Launch, "__call__", lambda launch, *_: noted.append(launch)),
        mock.patch.object(Chain, "__call__", lambda chain, *_: noted.extend(chain.launches)),
    ):
        for name, _ in globals()[calls](CARDS[arch]):
            assert noted, f"{name} launched nothing"
            yield from ((f"{launch.kernel.__name__} {name}", launch, arch) for launch in noted)
            noted.clear()


@pytest.mark.cards
@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize("arch", CARDS, ids="sm_{}".format)
@pytest.mark.parametrize("calls", ["plain", "biased", "every_option", "decoding", "depth"])
def test_plans_fit(triton, arch, calls):
    costs = compile_all(launches, triton, calls, arch)
    assert not {name: cost.shared_bytes for name, cost in costs.items() if cost.shared_bytes > CARDS[arch].shared_bytes}
