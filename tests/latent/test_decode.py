"""What a server asks of decoding, on every back end."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headway
from tests.latent.harness import (
    BACKENDS,
    DEVICE,
    FORMATS,
    GPU,
    SCALE,
    draw,
    every_backend,
    every_format,
    every_kernel,
    normal,
    same_bits,
)

RAGGED = [65, 0, 1, 3000 if GPU else 200, 64, 0]


@every_backend
@every_format
@pytest.mark.parametrize("layout", [1, 64, "packed"])
def test_ragged_batches(backend, format, layout):
    draw(RAGGED, format, layout).check(backend)


@every_backend
@pytest.mark.parametrize(("format", "layout"), [("plain", 3), ("mxfp4", 480), ("mxfp4", "contiguous")])
def test_other_layouts(backend, format, layout):
    draw([130, 7], format, layout).check(backend)


@every_backend
@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (5, 3), (24, 1), (2, 16), (128, 1), (11, 7)])
def test_heads_and_causal_queries(backend, heads, queries):
    draw([5, 1030 if GPU else 70], heads=heads, queries=queries).check(backend)


@every_backend
@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("queries", [2, 4])
def test_many_rows_over_quantised_caches(backend, format, queries):
    draw([2, 1025 if GPU else 33], format, queries=queries).check(backend)


@pytest.mark.gpu
@every_kernel
@every_format
def test_the_most_rows(backend, format):
    draw([700, 0, 9, 130], format, heads=128, queries=16).check(backend)


@pytest.mark.gpu
@every_kernel
@every_format
@pytest.mark.parametrize("queries", [1, 4])
def test_float16(backend, format, queries):
    draw(RAGGED, format, queries=queries, dtype=torch.float16).check(backend)


@every_backend
@pytest.mark.parametrize("heads", [4, 24] if GPU else [4])
def test_without_the_causal_mask(backend, heads):
    draw([2, 66], heads=heads, queries=3).check(backend, causal=False)


@every_backend
@pytest.mark.parametrize("heads", [16, 64] if GPU else [1])
def test_more_sequences_than_programs_and_than_lengths_read_at_once(backend, heads):
    lengths = [b * 37 % 150 for b in range(300)] if GPU else [b % 3 for b in range(65)] + [400]
    draw(lengths, heads=heads, width=576 if GPU else 32).check(backend, v_dim=512 if GPU else 16)


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("parts", [2, 4, 5, 9, 17, 33, 65, 132, 300])
def test_any_number_of_parts(backend, heads, parts):
    draw([64 * parts - 1], heads=heads).check(backend)


@every_kernel
def test_a_late_part_that_outweighs_the_first_eight(backend):
    """The merge reads parts in rounds. With `batch_invariant` there are nine on any card."""
    case = draw([8 * 512 + 1], layout="contiguous", heads=1)
    case.cache[0, 8 * 512] = case.keys[0][-1] = case.q[0, 0, 0] / 2
    case.check(backend, batch_invariant=True)


@every_backend
@every_format
def test_latent_and_rotary_parts_as_two_tensors(backend, format):
    case = draw([70, 3], format)
    whole = case.decode(backend)
    case.q = tuple(part.contiguous() for part in case.q.split(512, -1))
    case.cache = tuple(part.contiguous() for part in case.cache.split(case.cache.shape[-1] * 8 // 9, -1))
    assert all(map(same_bits, case.check(backend), whole))


@every_backend
def test_views_are_read_as_their_copies(backend):
    case = draw([70, 3], heads=3, queries=2)
    expected = case.decode(backend)
    q, table = case.q, case.options["block_table"]
    case.cache = torch.stack([case.cache, case.cache * 2], 1)[:, 0]
    case.lengths = torch.stack([case.lengths, -case.lengths], 1)[:, 0]
    for case.q, case.options["block_table"] in [
        (q.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3), torch.cat([table, table], 1)[:, : table.shape[1]]),
        (torch.cat([q[..., :1], q], -1)[..., 1:], table.T.contiguous().T),
    ]:
        assert all(map(same_bits, case.decode(backend), expected))


@every_backend
def test_int64_lengths_and_starts(backend):
    case = draw([70, 3], layout="packed")
    case.lengths, case.options["kv_starts"] = case.lengths.long(), case.options["kv_starts"].long()
    case.check(backend)


@pytest.mark.parametrize("backend", [None, "triton"])
def test_a_cache_off_alignment(backend):
    case = draw([70, 3])
    case.cache = torch.cat([case.cache[..., :1], case.cache], -1)[..., 1:]
    case.check(backend)


@pytest.mark.parametrize(("backend", "width", "v_dim"), [("triton", 288, 256), ("reference", 96, 50)])
@pytest.mark.parametrize("format", ["plain", "mxfp4"])
def test_other_widths(backend, width, v_dim, format):
    out, _ = draw([70, 3], format, width=width).check(backend, v_dim=v_dim)
    assert out.shape == (2, 1, 16, v_dim)


def test_the_reference_in_float64_over_several_chunks():
    case = draw([9000], heads=2, dtype=torch.float64)
    out, lse = case.decode("reference")
    scores = case.q[0, 0] @ case.keys[0].T * SCALE
    torch.testing.assert_close(out[0, 0], scores.softmax(-1) @ case.keys[0][:, :512], rtol=0, atol=1e-13)
    torch.testing.assert_close(lse[0, :, 0], scores.logsumexp(-1), rtol=0, atol=1e-13)


@every_backend
def test_a_shared_prefix_merges_by_lse(backend):
    case = draw([100, 40, 45], layout="packed", queries=2, heads=8)
    starts = case.options["kv_starts"]
    lengths, case.lengths = case.lengths, torch.full_like(case.lengths, 40)
    prefix = case.decode(backend, causal=False)
    case.lengths = lengths - 40
    suffix = case.decode(backend, kv_starts=starts + 40)
    out, lse = headway.merge_attention(*zip(prefix, suffix, strict=True))
    assert same_bits(out[1], prefix[0][1]) and same_bits(lse[1], prefix[1][1])
    del case.keys[1]
    case.q = case.q[::2]
    case.judge(out[::2], lse[::2])


@every_backend
@pytest.mark.parametrize(("format", "heads"), [("plain", 16), ("fp8", 16), ("plain", 128)] if GPU else [("plain", 2)])
def test_batch_invariance(backend, format, heads):
    case = draw([700, 20000, 0, 3000] * 20 if GPU else [40, 600, 0], format, heads=heads)
    together = case.decode(backend, batch_invariant=True)
    q, lengths, table = case.q, case.lengths, case.options["block_table"]
    for b, keys in enumerate(case.keys[:4]):
        case.q, case.lengths, case.keys = q[b : b + 1], lengths[b : b + 1], [keys]
        alone = case.check(backend, batch_invariant=True, block_table=table[b : b + 1, : len(keys) // 64 + 1])
        assert all(same_bits(x[0], y[b]) for x, y in zip(alone, together, strict=True))


@every_backend
def test_compiled_as_eager(backend):
    case, new, slots = draw([70, 3], "fp8"), normal(1, 576), torch.ones(1, dtype=torch.int64, device=DEVICE)
    slots *= case.options["block_table"][1, 0] * 64

    def step(q, cache):
        headway.append_latents(cache, new, slots, cache_scale=case.options["cache_scale"])
        return headway.mla_decode(q, cache, case.lengths, scale=SCALE, backend=backend, **case.options)

    before = case.decode(backend)[0]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")(case.q, case.cache)
    assert same_bits(compiled, case.decode(backend)[0]) and not same_bits(compiled, before)


@settings(max_examples=40 if GPU else 8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.integers(0, 2000 if GPU else 100), min_size=1, max_size=8 if GPU else 3),
    format=st.sampled_from(FORMATS),
    heads=st.integers(1, 40 if GPU else 6),
    queries=st.integers(1, 5),
    causal=st.booleans(),
    seed=st.integers(0, 1000),
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_drawn_problems(backend, lengths, format, heads, queries, causal, seed):
    draw(lengths, format, heads=heads, queries=queries, seed=seed).check(backend, causal=causal)
