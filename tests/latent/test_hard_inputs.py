"""Inputs on which other decoding kernels went wrong. Every case from `draw` also hides NaN and junk page ids."""

import pytest
import torch

import headway
from tests.latent.harness import (
    DEVICE,
    GPU,
    HALF,
    SCALE,
    Case,
    draw,
    every_backend,
    every_format,
    every_kernel,
    ints,
    normal,
    same_bits,
)

# On a GPU, enough rows for each of the Hopper kernels.
both_kernels = pytest.mark.parametrize("heads", [16, 64] if GPU else [4])


@every_backend
def test_rows_that_see_nothing(backend):
    out, lse = draw([70, 0, 1], heads=4, queries=3).check(backend)
    assert not out[1].any() and not out[2, :2].any() and out[2, 2].any()
    assert lse[1].isneginf().all() and lse[2, :, :2].isneginf().all()
    merged, merged_lse = headway.merge_attention([out, out[[1, 1, 1]]], [lse, lse[[1, 1, 1]]])
    assert torch.equal(merged, out) and torch.equal(merged_lse, lse)


@every_backend
@pytest.mark.parametrize(
    ("shape", "pages", "entries"),
    [((0, 1, 4), 1, 1), ((2, 0, 4), 1, 1), ((2, 1, 0), 1, 1), ((2, 1, 4), 0, 1), ((2, 1, 4), 1, 0)],
)
def test_empty_tensors(backend, shape, pages, entries):
    batch, queries, heads = shape
    table = torch.zeros(batch, entries, dtype=torch.int32, device=DEVICE)
    case = Case(normal(*shape, 576), normal(pages, 64, 576), ints([0] * batch), [], {"block_table": table})
    out, lse = case.decode(backend)
    assert (out.shape, lse.shape) == ((*shape, 512), (batch, heads, queries))
    assert not out.any() and lse.isneginf().all()


@every_backend
@every_format
def test_hidden_data_changes_no_bit(backend, format):
    case = draw([70, 3], format)
    dirty = case.decode(backend)
    if format == "mxfp4":
        case.options["cache_scale"] %= 255
    else:
        case.cache = case.cache.float().nan_to_num(0).to(case.cache.dtype)
    table = case.options["block_table"]
    table[0, 2:], table[1, 1:] = 0, 0
    assert all(map(same_bits, case.decode(backend), dirty))


@every_backend
@pytest.mark.parametrize("scale", [0.013, 37])
def test_fp8_scales(backend, scale):
    case = draw([100], "fp8", latents=normal(100, 576) * (scale * 64), scale=scale)
    case.check(backend, scale=SCALE / (scale * 64))


@every_backend
@pytest.mark.parametrize("layout", [64, "packed"])
def test_padded_mxfp4_scales(backend, layout):
    case = draw([70, 3], "mxfp4", layout)
    scales = case.options["cache_scale"].view(-1, 18)
    padded = torch.nn.functional.pad(scales, (0, 6, 0, -len(scales) % 256), value=255)
    case.cache = case.cache.view(torch.float4_e2m1fn_x2)
    case.check(backend, cache_scale=padded.view(torch.float8_e8m0fnu))


@every_backend
@every_format
def test_one_key_comes_back_exactly(backend, format):
    """Its blocks have scales from the bottom to the top of the dtype's range."""
    powers = torch.linspace(*((-110, 120) if GPU else (-12, 12)), 18, device=DEVICE).round().exp2()
    latents = (normal(18, 32, dtype=torch.float32) * powers[:, None]).view(1, 576).to(HALF)
    case = draw([1], format, latents=latents)
    case.q = torch.zeros_like(case.q)
    assert torch.equal(case.decode(backend)[0][0, 0], case.keys[0][:, :512].to(HALF).expand(16, 512))


@pytest.mark.gpu
@every_backend
@both_kernels
def test_bf16_queries_beyond_float16_over_fp8(backend, heads):
    for size in (2.0**40, 2.0**-40):
        case = draw([300, 5], "fp8", heads=heads)
        case.q *= size
        case.q[:, :, 1::2] *= 2.0**-30
        case.check(backend, scale=SCALE / size)


@every_backend
@both_kernels
@pytest.mark.parametrize("scale", [0.0, -SCALE, 8 * SCALE])
def test_flat_reversed_and_peaked_scores(backend, heads, scale):
    draw([130], heads=heads).check(backend, scale=scale)


@every_backend
@both_kernels
@pytest.mark.parametrize("shape", ["low", "spike", "climb"])
def test_extreme_scores(backend, heads, shape):
    length = 9000 if GPU else 150
    latents, keys = normal(length, 576), torch.arange(length, device=DEVICE)
    latents[:, 575] = {"low": keys * 0 - 120, "spike": (keys == length - 9) * 1e4, "climb": keys * 900 / length}[shape]
    case = draw([length], heads=heads, latents=latents)
    case.q[..., 575] = 24
    case.check(backend)


def test_the_check_rejects_zeros_and_a_mask_off_by_one():
    case = draw([8192], heads=4)
    out, lse = case.decode("reference")
    assert out.abs().mean() < 0.05 and not dict(case.verdicts(torch.zeros_like(out), lse))["out[0]"].ok
    case = draw([100], heads=4, queries=2)
    case.lengths -= 1
    assert not dict(case.verdicts(*case.decode("reference")))["out[0]"].ok


@pytest.mark.large
@every_backend
@every_format
def test_offsets_beyond_32_bits(backend, format):
    case = draw([1000, 479], format, 480)
    first = 32000 if format == "mxfp4" else 16000

    def moved(x):
        large = torch.zeros(first + len(x), *x.shape[1:], dtype=x.dtype, device=DEVICE)
        large[first:] = x
        return large

    case.cache = moved(case.cache)
    assert case.cache.numel() > 2**32
    if format == "mxfp4":
        case.options["cache_scale"] = moved(case.options["cache_scale"])
    case.options["block_table"] += first
    case.check(backend)


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_batch_beyond_a_grid_axis(backend, batch_invariant):
    cache, pages = normal(50, 64, 576), torch.arange(70000, dtype=torch.int32, device=DEVICE) % 50
    case = Case(normal(70000, 1, 1, 576), cache, torch.ones_like(pages), [], {"block_table": pages[:, None]})
    assert torch.equal(case.decode(backend, batch_invariant=batch_invariant)[0][:, 0, 0], cache[pages, 0, :512])


@pytest.mark.gpu
@every_backend
@both_kernels
def test_a_graph_follows_new_lengths_and_tables(backend, heads):
    case = draw([6000, 0, 100, 1], heads=heads)
    case.decode(backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.decode(backend)
    for lengths in ([6000, 0, 100, 1], [1, 5000, 0, 900], [0, 0, 0, 0], [64, 64, 64, 64]):
        other, table = draw(lengths, heads=heads, seed=sum(lengths)), case.options["block_table"]
        case.cache[: len(other.cache)] = other.cache
        table[:, : other.options["block_table"].shape[1]] = other.options["block_table"]
        case.lengths.copy_(other.lengths)
        case.keys = other.keys
        graph.replay()
        case.judge(*results)


@pytest.mark.gpu
@every_kernel
def test_streams_share_no_scratch(backend):
    cases = [draw([1000, 300], seed=seed) for seed in range(4)]
    expected, streams = [case.decode(backend) for case in cases], [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    results = []
    for i in list(range(4)) * 50:
        with torch.cuda.stream(streams[i]):
            results.append((i, cases[i].decode(backend)))
    torch.cuda.synchronize()
    assert all(all(map(same_bits, result, expected[i])) for i, result in results)


@pytest.mark.gpu
@every_kernel
@every_format
@both_kernels
def test_long_runs_repeat_bit_for_bit(backend, format, heads):
    """A race between the warps of a program would show here, where every ring goes round many times."""
    case = draw([30000, 77, 50000, 8191], format, heads=heads)
    first = case.check(backend)
    assert all(all(map(same_bits, case.decode(backend), first)) for _ in range(20))


@every_backend
def test_values_that_are_not_in_memory(backend):
    case = draw([70, 5])
    case.q, case.cache = torch._neg_view(-case.q), torch._neg_view(-case.cache)
    case.check(backend)
    with pytest.raises(ValueError, match="cache must hold its own values"):
        headway.append_latents(case.cache, normal(1, 576), ints([0]))
