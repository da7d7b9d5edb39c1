"""`mla_decode` with packed queries, sinks, `out`, no rotary part, and tokens that hold their scales."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import headway
from tests.latent import harness
from tests.latent.harness import FORMATS, GPU, SCALE, TOKEN_WIDTHS, draw, ints, normal, same_bits, with_the_default
from tests.latent.lists import wrong_tokens


def mixed(rows, lengths, heads=4, before=0, after=0, **options):
    """With so many tokens `before` the first sequence and `after` the last."""
    case = draw(lengths, heads=heads, **options)
    case.q = normal(before + sum(rows) + after, heads, case.q.shape[-1])
    case.options["cu_seqlens_q"] = ints(list(itertools.accumulate(rows, initial=before)))
    return case


def wrong(case, out, lse, causal=True, sinks=None):
    bounds, keys = case.options["cu_seqlens_q"].tolist(), [case.keys[0][:0]] * len(case.q)
    for own, (first, end) in zip(case.keys, itertools.pairwise(bounds), strict=True):
        keys[first:end] = [own[: max(0, len(own) - (end - 1 - token) * causal)] for token in range(first, end)]
    return wrong_tokens(case.q, keys, out, lse, sinks=sinks)


@with_the_default
@pytest.mark.parametrize(
    ("heads", "layout", "hint", "options"),
    [
        (4, 16, None, {}),
        (5, "packed", 2, {"causal": False, "sinks": normal(5) + 2}),
        (20, "contiguous", 0, {"sinks": normal(20).float()}),
    ],
)
def test_packed_queries(backend, heads, layout, hint, options):
    case = mixed([1, 0, 6, 3], [100, 9, 34, 2], heads, 1, 2, layout=layout)
    out, lse = case.decode(backend, max_seqlen_q=hint, **options)
    assert lse.shape == (heads, 13) and not wrong(case, out, lse, **options)


@with_the_default
def test_a_packed_sequence_is_split_over_programs(backend):
    case = mixed([3], [200], format="fp8_blocks")
    out, lse = case.decode(backend, sinks=normal(4) + 5)
    assert not wrong(case, out, lse, sinks=normal(4) + 5) and len(wrong(case, out * 0, lse * 0)) == 6
    case.lengths -= 1
    assert {(token, "out") for token in range(3)} <= wrong(case, *case.decode(backend))


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_packed_token_has_the_bits_of_its_own_decoding(backend):
    case = mixed([3, 1], [66, 5], layout="contiguous")
    out, lse = case.decode(backend, batch_invariant=True)
    assert not wrong(case, out, lse)
    options = {"scale": SCALE, "batch_invariant": True, "backend": backend}
    assert same_bits(out[1], headway.mla_decode(case.q[None, 1:2], case.cache, ints([65]), **options))


@with_the_default
def test_tokens_with_no_sequences_give_zero(backend):
    options = {"scale": 1.0, "cu_seqlens_q": ints([0]), "return_lse": True, "backend": backend}
    out, lse = headway.mla_decode(normal(3, 4, 576), normal(2, 8, 576), ints([]), **options)
    assert not out.any() and lse.isneginf().all()


@with_the_default
@pytest.mark.usefixtures("unread_indices")
def test_a_bad_bound_length_or_page_spoils_only_its_sequences(backend):
    case = mixed([2, 6, 1, 2, 1, 2, 0], [5, 5, 5, 5, 5, 5, 5], layout=8)
    case.options["block_table"] = case.options["block_table"][:, :1]
    clean = case.decode(backend)[0]
    case.lengths[1], case.lengths[6], case.options["block_table"][2], case.options["cu_seqlens_q"][4] = 9, 99, -1, 77
    out, lse = case.decode(backend)
    assert out[2:12].isnan().all() and lse[:, 2:12].isnan().all()
    assert same_bits(out[:2], clean[:2]) and same_bits(out[12:], clean[12:])


@pytest.mark.skipif(GPU, reason="needs tensors on the CPU")
def test_on_the_cpu_a_bad_bound_is_an_error():
    with pytest.raises(ValueError, match="cu_seqlens_q must rise within q's 3 rows, but entry 2 is 4"):
        mixed([1, 2], [5, 5]).decode(None, cu_seqlens_q=ints([0, 1, 4]))


@with_the_default
def test_sinks_with_padded_queries(backend):
    case, sinks = draw([150, 0, 1], heads=10, queries=2), normal(10).float() + 3
    keys = [own[: max(0, len(own) - later)] for own in case.keys for later in (1, 0)]
    results = case.decode(backend, sinks=sinks)
    assert not wrong_tokens(case.q, keys, *results, sinks=sinks) and len(wrong_tokens(case.q, keys, *results)) >= 6


@with_the_default
@pytest.mark.parametrize(("format", "width"), [*((name, 512) for name in FORMATS), *TOKEN_WIDTHS.items()])
@pytest.mark.usefixtures("unread_indices")
def test_formats_with_no_rotary_part_or_with_their_own_scales(backend, format, width):
    case = draw([70, 3], format, 6, heads=4, queries=2, width=width)
    clean = case.check(backend)[0]
    case.options["block_table"][0, 2] = -1
    out = case.decode(backend)[0]
    assert out[0].isnan().all() and same_bits(out[1], clean[1])


@harness.every_backend
@pytest.mark.parametrize("shift", [0, 1])
def test_the_output_goes_to_out(backend, shift):
    case, memory = draw([70, 3], heads=4), normal(2 * 4 * 512 + 1)
    out, spare = memory[shift:][:4096].view(2, 1, 4, 512), memory[shift - 1].item()
    assert case.check(backend, out=out)[0] is out and memory[shift - 1] == spare


def test_a_packed_call_compiles():
    case, sinks = mixed([1, 3], [9, 5]), normal(4)

    def step(q, out):
        options = {"scale": SCALE, "sinks": sinks, "max_seqlen_q": q.shape[0], "backend": "triton", **case.options}
        return headway.mla_decode(q, case.cache, case.lengths, return_lse=True, out=out, **options)[1]

    torch.compiler.reset()
    out = normal(4, 4, 512)
    lse = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(case.q, out)
    assert not wrong(case, out, lse, sinks=sinks)


def test_a_packed_call_s_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        mixed([1, 3], [9, 5], after=2).decode("reference")
    assert counter.get_total_flops() == 2 * 4 * (9 + 3 * 5) * (576 + 512)
