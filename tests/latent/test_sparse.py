"""`sparse_mla`: each token attends to its own list of slots."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import headway
from tests.latent.harness import DEVICE, FORMATS, GPU, HALF, TOKEN_WIDTHS, ints, normal, same_bits, with_the_default
from tests.latent.lists import Sparse, draw_source


def sinks_of(heads):
    sinks = normal(heads, dtype=torch.float32, seed=5) + 3
    sinks[1] = -torch.inf
    return sinks


@with_the_default
@pytest.mark.parametrize(("format", "width"), [*((x, w) for x in FORMATS for w in (576, 512)), *TOKEN_WIDTHS.items()])
def test_every_format(backend, format, width):
    Sparse(draw_source((3,), 70, format, width, counts=[70, 9, 33])).check(backend)


@with_the_default
@pytest.mark.parametrize(
    ("tokens", "heads", "pages", "top_k"), [((), 3, (150,), 140), ((2, 3), 20, (150, 1), 33), ((70,), 1, (3, 16), 3)]
)
def test_any_axes_of_tokens(backend, tokens, heads, pages, top_k):
    out, lse = Sparse(draw_source(tokens, top_k, pages=pages), heads=heads, sinks=sinks_of(20)[:heads]).check(backend)
    assert out.shape == (*tokens, heads, 512) and lse.shape == (*tokens[:-1], heads, *tokens[-1:])


def test_the_check_fails_on_zeros_and_on_an_index_that_is_off_by_one():
    case = Sparse(draw_source((3,), 70, "fp8_blocks", pages=(4, 6)))
    out, lse = case.check("triton")
    assert len(case.wrong(out * 0, lse * 0)) == 6
    indices = case.sources[0].indices.clone()
    indices[1, ((indices[1] > 0) & (indices[1] < 23)).nonzero()[0]] += 1
    assert case.wrong(*case.attend("triton", indices=indices)) == {(1, "out"), (1, "lse")}


@with_the_default
@pytest.mark.parametrize(
    ("first", "second", "width"),
    [
        ("fp8_v4", "fp8_v4", 512),
        ("fp8", "fp8", 576),
        ("fp8", "plain", 512),
        ("fp8_blocks", "mxfp4", 576),
        ("mxfp4", "fp8_blocks", 576),
        ("fp8_v4", "mxfp4", 512),
    ],
)
def test_a_second_cache_joins_the_softmax(backend, first, second, width):
    window = draw_source((4,), 40, first, width, counts=[40, 0, 32, 5])
    extra = draw_source((4,), 130, second, width, (40, 2), counts=[130, 7, 0, 1], seed=3)
    if second == "fp8":  # unlike the first cache's scale
        extra.scale, extra.values = extra.scale * 3, extra.values * 3
    Sparse(window, extra, sinks=sinks_of(4)).check(backend)


@with_the_default
@pytest.mark.parametrize("with_sinks", [False, True])
def test_a_token_with_no_keys_gives_zero_and_its_sink(backend, with_sinks):
    source = draw_source((4,), 100, counts=[100, 0, -7, 2**31 - 1])
    source.indices[0], source.counts = -1, source.counts.long()
    source.indices[0, 5], source.indices[3, :70] = -(2**31), -1
    case = Sparse(source, sinks=sinks_of(4) if with_sinks else None)
    out, lse = case.check(backend)
    assert not out[:3].any() and out[3].any()
    expected = case.sinks if with_sinks else torch.full((4,), -torch.inf, device=DEVICE)
    assert torch.equal(lse[:, :3], expected[:, None].expand(4, 3))


@with_the_default
@pytest.mark.parametrize(("tokens", "top_k", "pages"), [(0, 3, (2, 2)), (2, 0, (2, 2)), (2, 3, (0, 2)), (2, 3, (2, 0))])
def test_nothing_to_attend_to(backend, tokens, top_k, pages):
    indices = torch.full((tokens, top_k), -1, dtype=torch.int32, device=DEVICE)
    options = {"scale": 1.0, "return_lse": True, "backend": backend}
    out, lse = headway.sparse_mla(normal(tokens, 4, 576), normal(*pages, 576), indices, **options)
    assert out.shape == (tokens, 4, 512) and not out.any() and lse.shape == (4, tokens) and lse.isneginf().all()


@with_the_default
@pytest.mark.parametrize(("format", "width"), [("plain", 576), ("fp8_v4", 512)])
@pytest.mark.usefixtures("unread_indices")
def test_an_index_beyond_the_cache_spoils_its_token_alone(backend, format, width):
    first, second = draw_source((5,), 70, format, width), draw_source((5,), 9, format, width, (2, 6), seed=1)
    case = Sparse(first, second, sinks=sinks_of(4))
    clean = case.attend(backend)
    first.indices[0, 69], first.indices[2, 0], second.indices[3, 4] = 150, 2**31 - 1, 12
    out, lse = case.attend(backend)
    for result, expected in ((out, clean[0]), (lse.T, clean[1].T)):
        assert result[[0, 2, 3]].isnan().all() and not expected.isnan().any()
        assert same_bits(result[[1, 4]], expected[[1, 4]])


@pytest.mark.skipif(GPU, reason="needs tensors on the CPU")
@pytest.mark.parametrize(("source", "prefix"), [(0, "^"), (1, "extra_")])
def test_on_the_cpu_such_an_index_is_an_error(source, prefix):
    case = Sparse(draw_source((2,), 5), draw_source((2,), 5, seed=1))
    case.sources[source].indices[1, 2] = 150
    with pytest.raises(ValueError, match=f"{prefix}indices gives token 1 the slot 150, .* has 150 slots"):
        case.attend(None)


@with_the_default
def test_any_strides(backend):
    source = draw_source((2, 2), 9, counts=[9, 3, 4, 8])
    case = Sparse(source, sinks=sinks_of(8).to(HALF)[::2])
    strided = {"indices": source.indices.mT.contiguous().mT, "counts": source.counts.T.contiguous().T}
    pair = tuple(x.mT.contiguous().mT for x in case.q.split(512, -1))
    case.check(backend, q=pair, cache=source.cache.split(512, -1), **strided)


@with_the_default
@pytest.mark.parametrize("columns", [slice(512), slice(1, 513)])
def test_the_output_goes_to_out(backend, columns):
    case, memory = Sparse(draw_source((2,), 70)), normal(4, 4, columns.stop)
    before, out = memory.clone(), memory[1:3, :, columns]
    assert case.check(backend, out=out)[0] is out
    before[1:3, :, columns] = out
    assert same_bits(memory, before)


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_traced_call_follows_new_lists(tracer):
    def step(q, cache, indices, counts, out):
        options = {"scale": 0.04, "counts": counts, "return_lse": True, "backend": "triton"}
        lse = headway.sparse_mla(q, cache, indices, extra=(cache, indices[:, :2], None), out=out, **options)[1]
        return lse, headway.sparse_mla(q, cache, indices, **options)[0]

    def inputs(tokens):
        x = draw_source((tokens,), 9, "fp8_blocks", counts=[5] * tokens, seed=tokens)
        return normal(tokens, 4, 576), x.cache, x.indices, x.counts, normal(tokens, 4, 512)

    torch.compiler.reset()
    if tracer == "compile":
        traced = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        traced = make_fx(step, tracing_mode="symbolic")(*inputs(2))
    given, expected = inputs(3), inputs(3)
    assert all(map(same_bits, (*traced(*given), given[-1]), (*step(*expected), expected[-1])))


def test_its_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        Sparse(draw_source((2,), 9, counts=[3, 5]), draw_source((2,), 7)).attend("reference")
    assert counter.get_total_flops() == 2 * 4 * (3 + 5 + 2 * 7) * (576 + 512)


Q, CACHE, INDICES = normal(2, 4, 576), normal(3, 8, 576), ints([[0, 1], [2, 3]])
BLOCKS = headway.quantize_latents(CACHE, "fp8_blocks")[0]
V4 = headway.quantize_latents(CACHE[..., :512], "fp8_v4")[0]
REFUSED = [
    ({"indices": INDICES.long()}, "indices must have dtype torch.int32"),
    ({"indices": INDICES[:1]}, r"indices must have shape \(2, top_k\)"),
    ({"indices": [[0], [1]]}, "indices must be a tensor"),
    ({"indices": INDICES.to("meta")}, "indices must be on device"),
    ({"counts": ints([1])}, "counts must have shape"),
    ({"counts": normal(2)}, "counts must have dtype"),
    ({"q": Q[0, 0]}, r"q must be \[..., heads"),
    ({"q": (Q[..., :512], Q[:1, :, 512:])}, "parts of q must agree"),
    ({"q": Q.clone().requires_grad_()}, "q requires a gradient"),
    ({"cache": BLOCKS[..., :650]}, "cache has width 650.*mxfp4.*fp8_blocks.*fp8_v4.*mxfp8"),
    ({"cache": V4}, r"584 bytes \(fp8_v4, for a width of 512\)"),
    ({"cache": BLOCKS, "cache_scale": normal(1)}, "cache_scale was given, .* holds its own scales"),
    ({"cache": V4.flatten(0, 1), "q": Q[..., :512]}, r"cache must be \[pages, page_size, 584\]"),
    ({"cache": V4[:, ::2], "q": Q[..., :512]}, "each page of cache must be contiguous"),
    ({"sinks": normal(3)}, "sinks must have shape"),
    ({"sinks": ints([1] * 4)}, "sinks must have dtype"),
    ({"sinks": normal(4).requires_grad_()}, "sinks requires a gradient"),
    ({"extra": (CACHE, INDICES)}, r"extra must be \(cache, indices, counts\)"),
    ({"extra": (CACHE, INDICES[0], None)}, "extra_indices must have shape"),
    ({"extra": (CACHE[..., :512], INDICES, None)}, "extra_cache has width 512"),
    ({"extra": (CACHE.to(torch.float8_e4m3fn), INDICES, None)}, "extra_cache_scale is required"),
    ({"out": normal(2, 4, 576)}, "out must have shape"),
    ({"out": normal(2, 4, 512).float()}, "out must have dtype"),
    ({"out": normal(512).expand(2, 4, 512)}, "out must not be an expanded tensor"),
    ({"out": normal(2, 1280).unfold(-1, 512, 256)}, "out must not have axes that overlap"),
    ({"out": Q[..., :512]}, "out must not share memory"),
    ({"backend": "hopper", "cache": BLOCKS, "v_dim": 448}, "backend='hopper' cannot serve this call"),
    ({"backend": "triton", "cache": BLOCKS, "v_dim": 448}, "backend='triton' cannot serve"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        headway.sparse_mla(**{"q": Q, "cache": CACHE, "indices": INDICES, "scale": 1.0} | change)


@with_the_default
@pytest.mark.parametrize("format", ["plain", "fp8_blocks"])
@pytest.mark.usefixtures("unread_indices")
def test_many_heads_over_one_cache_with_an_index_beyond_it(backend, format):
    source = draw_source((3,), 200, format, counts=[200, 130, 64])
    case = Sparse(source, heads=70 if GPU else 18)
    clean = case.check(backend)[0]
    source.indices[1, 77] = 25 * 6
    out = case.attend(backend)[0]
    assert out[1].isnan().all() and torch.equal(out[::2], clean[::2])
