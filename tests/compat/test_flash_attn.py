"""flash-attn's functions, against their definitions in float64."""

import inspect
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from headway.compat import flash_attn as flash
from headway.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from headway.decode.append import ops
from tests.compat.harness import DEVICE, assert_close, ints, normal, watching, with_gradients
from tests.compiling import TRITONS, compile_all

SLOPES = torch.tensor([0.3, 0.1], device=DEVICE)


def define(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """The output and the LSE of one sequence, `[L, H, D]`."""
    q, k, v = q.double(), *(x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k), device=DEVICE) - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    empty = ~seen.any(1)
    scores = scores.masked_fill(~seen & ~empty[:, None], -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * seen, v)
    return out, scores.logsumexp(-1).masked_fill(empty, torch.inf)


def define_batch(q, k, v, **options):
    return [torch.stack(x) for x in zip(*map(partial(define, **options), q, k, v), strict=True)]


def define_packed(q, k, v, cu_q, cu_k, **options):
    spans = zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True)
    outs, lses = zip(*(define(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans), strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def test_signatures():
    tail = "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None"
    tail += " deterministic=False return_attn_probs=False"
    bounds = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "flash_attn_func": f"q k v {tail}",
        "flash_attn_qkvpacked_func": f"qkv {tail}",
        "flash_attn_kvpacked_func": f"q kv {tail}",
        "flash_attn_varlen_func": f"q k v {bounds} {tail} block_table=None",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {tail}",
        "flash_attn_varlen_kvpacked_func": f"q kv {bounds} {tail}",
        "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None"
        " cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1)"
        " softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
    }
    for name in flash.__all__:
        parameters = inspect.signature(getattr(flash, name)).parameters.values()
        assert " ".join(str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters) == expected.pop(name)
    assert not expected


@pytest.mark.parametrize(
    ("q_len", "options"),
    [
        (5, {"softmax_scale": 0.4}),
        (5, {"causal": True, "window_size": [2, 3]}),
        (9, {"causal": True}),
        (5, {"window_size": torch.tensor([-1, 1])}),
        (5, {"window_size": (1, -1), "softcap": 1.5, "alibi_slopes": SLOPES}),
    ],
)
def test_padded(q_len, options):
    tensors = normal(2, q_len, 2, 16), normal(2, 7, 1, 16, seed=1), normal(2, 7, 1, 16, seed=2)
    results = with_gradients(partial(flash_attn_func, **options), *tensors)
    assert_close(results, with_gradients(lambda *qkv: define_batch(*qkv, **options)[0], *tensors))
    out, lse, mask = flash_attn_func(*tensors, return_attn_probs=True, **options)
    assert_close([out, lse], define_batch(*tensors, **options))
    assert mask.numel() == 0 and lse.dtype == torch.float32


def test_the_lse_has_a_gradient():
    tensors = normal(1, 6, 1, 16), normal(1, 4, 1, 16, seed=1), normal(1, 4, 1, 16, seed=2)
    results = with_gradients(lambda *x: flash_attn_func(*x, causal=True, return_attn_probs=True)[1][..., 2:], *tensors)
    assert_close(results, with_gradients(lambda *x: define_batch(*x, causal=True)[1][..., 2:], *tensors))


def test_packed():
    tensors = (
        normal(9, 2, 16),
        normal(11, 1, 16, seed=1),
        normal(11, 1, 16, seed=2),
        ints(0, 4, 4, 9),
        ints(0, 6, 8, 11),
    )
    options = {"causal": True, "softcap": 2.0, "alibi_slopes": SLOPES}
    results = with_gradients(lambda *x: flash_attn_varlen_func(*x, ints(5)[0], 6, **options), *tensors)
    assert_close(results, with_gradients(lambda *x: define_packed(*x, **options)[0], *tensors))
    results = flash_attn_varlen_func(*tensors, 5, 6, return_attn_probs=True, **options)
    assert_close(results[:2], define_packed(*tensors, **options))


def test_stacked_inputs_pass_every_option_on():
    qkv, bounds = normal(1, 6, 3, 2, 16), ints(0, 2, 6)
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (2, -1), "softcap": 2.0, "alibi_slopes": SLOPES}
    tail = 0.0, *options.values(), True, True
    padded = with_gradients(lambda x: define_batch(*x.unbind(2), **options)[0], qkv)
    packed = with_gradients(lambda x: define_packed(*x.unbind(1), bounds, bounds, **options)[0], qkv[0])
    for run, x, truths in [
        (lambda x: flash.flash_attn_qkvpacked_func(x, *tail), qkv, padded),
        (lambda x: flash.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], *tail), qkv, padded),
        (lambda x: flash.flash_attn_varlen_qkvpacked_func(x, bounds, 4, *tail), qkv[0], packed),
        (
            lambda x: flash.flash_attn_varlen_kvpacked_func(x[:, 0], x[:, 1:], *[bounds] * 2, 4, 4, *tail),
            qkv[0],
            packed,
        ),
    ]:
        assert_close(with_gradients(lambda x, run=run: run(x)[0], x), truths)


def test_dropout_and_deterministic_reach_the_operator():
    q = normal(1, 8, 1, 16)
    with watching() as calls:
        assert not torch.allclose(flash_attn_func(q, q, q, 0.5, deterministic=True), flash_attn_func(q, q, q))
    assert [call.kwargs["deterministic"] for call in calls.call_args_list] == [True, None]


def paged(sequences, table, pages, page_size):
    """A cache of NaN, but for these sequences."""
    cache = torch.full((pages, page_size, *sequences[0].shape[1:]), torch.nan, device=DEVICE)
    for row, x in zip(table, sequences, strict=True):
        at = torch.arange(len(x), device=DEVICE)
        cache[row[at // page_size], at % page_size] = x
    return cache


def test_packed_queries_over_pages():
    q, k, v, cu_q, cu_k = (
        normal(6, 2, 16),
        normal(13, 1, 16, seed=1),
        normal(13, 1, 16),
        ints(0, 1, 1, 6),
        ints(0, 3, 4, 13),
    )
    table = ints([4, -1, 99, 0], [1, 0, 0, 0], [5, 0, 2, -1])
    caches = [paged(x.split([3, 1, 9]), table, 6, 4) for x in (k, v)]
    results = flash_attn_varlen_func(
        q, *caches, cu_q, cu_k, 5, 9, causal=True, return_attn_probs=True, block_table=table
    )
    assert_close(results[:2], define_packed(q, k, v, cu_q, cu_k, causal=True))
    with pytest.raises(ValueError, match="block_table must be an int tensor with a row"):
        flash_attn_varlen_func(q, *caches, cu_q, cu_k, 5, 9, block_table=table[:2])
    with mock.patch("headway.compat._pages._gather", None):  # the pages are read in place, whatever the hint
        in_place = flash_attn_varlen_func(q, *caches, cu_q, cu_k, 5, 8, causal=True, block_table=table)
    assert_close([in_place], results[:1])
    gathered = with_gradients(lambda x: flash_attn_varlen_func(x, *caches, cu_q, cu_k, 5, 9, block_table=table), q)
    assert_close(gathered, with_gradients(lambda x: flash_attn_varlen_func(x, k, v, cu_q, cu_k, 5, 9), q))


def over_pages(table, cu_seqlens_k, longest=12, gathers=True, **options):
    """Two sequences of two queries. The first page holds NaN."""
    q, (k, v) = normal(4, 2, 16), normal(2, 6, 4, 1, 16, seed=1)
    k[0] = v[0] = torch.nan
    q.requires_grad_(gathers)
    return flash_attn_varlen_func(q, k, v, ints(0, 2, 4), cu_seqlens_k, 2, longest, block_table=table, **options)


MISSING = [
    (ints([1, -1], [3, 4]), ints(0, 5, 11), 12, "block_table gives sequence 0 the page -1"),
    (ints([6, 2], [3, 4]), ints(0, 5, 11), 12, "block_table gives sequence 0 the page 6"),
    (ints([1, 2], [3, 4]), ints(0, 9, 15), 12, "sequence 0 9 keys, but block_table has room for 8"),
    (ints([1, 2], [3, 4]), ints(0, 8, 14), 6, "sequence 0 8 keys, but max_seqlen_k has room for 6"),
]


@pytest.mark.parametrize("arguments", [x[:3] for x in MISSING] + [(*x[:3], False) for x in MISSING[:3]])
@pytest.mark.usefixtures("unread_indices")
def test_a_packed_sequence_that_lacks_a_key_gets_nan(arguments):
    out, lse, _ = over_pages(*arguments, return_attn_probs=True)
    truths = over_pages(ints([1, 2], [3, 4]), ints(0, 5, 11), return_attn_probs=True)
    assert out[:2].isnan().all() and lse[:, :2].isnan().all()
    assert_close([out[2:], lse[:, 2:]], [truths[0][2:], truths[1][:, 2:]])


@pytest.mark.skipif(DEVICE != "cpu", reason="needs tensors on the CPU")
@pytest.mark.parametrize("arguments", MISSING)
def test_on_the_host_a_packed_sequence_that_lacks_a_key_is_an_error(arguments):
    with pytest.raises(ValueError, match=arguments[3]):
        over_pages(*arguments[:3], gathers="max_seqlen_k" in arguments[3])


@pytest.mark.parametrize("gathers", [False, True])
def test_bounds_and_a_longest_length_over_pages_must_be_ints(gathers):
    with pytest.raises(TypeError, match="cu_seqlens_k must be int32 or int64"):
        over_pages(ints([1, 2], [3, 4]), ints(0, 5, 11).float(), gathers=gathers)
    with pytest.raises(ValueError, match="max_seqlen_k must be an int"):
        over_pages(ints([1, 2], [3, 4]), ints(0, 5, 11), 6.5)


@pytest.mark.parametrize("gathers", [False, True])
def test_packed_queries_ignore_the_pages_behind_their_window(gathers):
    tables = ints([-1, 2], [0, 4]), ints([1, 2], [3, 4])
    assert torch.equal(*(over_pages(table, ints(0, 7, 15), 12, gathers, window_size=(1, 0)) for table in tables))


@pytest.mark.parametrize("paged", [False, True])
def test_a_longest_length_that_depends_on_data_compiles_whole(paged):
    q, keys, table = normal(6, 1, 16), normal(3, 2, 1, 16, seed=1), ints([0, 0], [1, 2])
    cache = {"k": keys, "v": keys, "block_table": table} if paged else dict.fromkeys("kv", keys.flatten(0, 1))

    def call(bounds):
        longest = bounds.diff().max().item()
        sizes = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
        return flash_attn_varlen_func(q, **cache, **sizes, causal=True)

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_close([torch.compile(call, fullgraph=True, backend="aot_eager")(ints(0, 2, 6))], [call(ints(0, 2, 6))])


def test_it_takes_tensors_for_numbers_and_slopes_made_in_inference_mode():
    with torch.inference_mode():
        slopes = SLOPES.clone()
    numbers, q = (0.0, 0.5, True, (2, 0), 2.0), normal(1, 6, 2, 16)
    results = with_gradients(lambda x: flash_attn_func(x, x, x, *map(torch.tensor, numbers), slopes), q)
    assert_close(results, with_gradients(lambda x: flash_attn_func(x, x, x, *numbers, SLOPES), q))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"window_size": 4}, TypeError, "window_size"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"softmax_scale": torch.nan}, ValueError, "softmax_scale"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, NotImplementedError, "return_attn_probs"),
        ({"qkv": normal(1, 4, 2, 1, 16)}, ValueError, r"qkv must have shape \[B, L, 3, H, D\]"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=words):
        flash.flash_attn_qkvpacked_func(**{"qkv": normal(1, 4, 3, 1, 16)} | change)


def rotate(x, angles, interleaved):
    """As complex numbers. `angles` is `[L, pairs]`."""
    head, rest = x.double().split([2 * angles.shape[1], x.shape[2] - 2 * angles.shape[1]], 2)
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, 2)
    z = torch.complex(a, b) * (1j * angles.double()[:, None]).exp()
    return torch.cat([torch.view_as_real(z).flatten(2) if interleaved else torch.cat([z.real, z.imag], 2), rest], 2)


@pytest.fixture(params=["kernel", "reference"])
def appender(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(ops, "card_of", lambda device: None)


@pytest.mark.parametrize(
    ("place", "pairs", "interleaved", "options"),
    [
        ("plain", 0, True, {"causal": True}),
        ("plain", 12, True, {}),
        ("paged", 6, False, {"causal": True, "softmax_scale": 0.3, "softcap": 2.0}),
        ("indexed", 6, True, {"window_size": (3, 1), "alibi_slopes": SLOPES}),
        ("leftpad", 12, False, {"causal": True, "alibi_slopes": SLOPES}),
        ("indexed leftpad", 0, True, {}),
    ],
)
@pytest.mark.usefixtures("appender")
def test_append_rotate_and_attend(place, pairs, interleaved, options):
    q, k, v = normal(2, 3, 4, 24).split([2, 1, 1], 2)
    old_k, old_v, angles = normal(2, 12, 1, 24, seed=1), normal(2, 12, 1, 24, seed=2), normal(12, pairs, seed=3)
    starts, pads = [9, 2], [4, 2] if "leftpad" in place else [0, 0]
    table = (
        ints([3, 0, 4], [1, 5, -1]) if place == "paged" else ints([2], [0]) if "indexed" in place else ints([0], [1])
    )
    size = (6, 4) if place == "paged" else (3, 12)
    for b in range(2):
        old_k[b, : pads[b]] = old_v[b, : pads[b]] = torch.nan
    caches = [paged([x[b, : starts[b]] for b in range(2)], table, *size) for x in (old_k, old_v)]

    keys, values, truths = [], [], []
    for b, start in enumerate(starts):
        rows, new, moving = q[b], k[b], options.get("causal") or "window_size" in options
        if pairs:
            rows = rotate(rows, angles[start : start + (3 if moving else 1)], interleaved)
            new = rotate(new, angles[start : start + 3], interleaved).float()
        keys.append(torch.cat([old_k[b, :start], new]))
        values.append(torch.cat([old_v[b, :start], v[b]]))
        truths.append(define(rows, keys[b][pads[b] :], values[b][pads[b] :], **options))

    results = flash_attn_with_kvcache(
        q.clone().requires_grad_(),
        *caches,
        k,
        v,
        *((angles.cos(), angles.sin()) if pairs else ()),
        cache_seqlens=(lengths := ints(*starts)),
        cache_batch_idx=table[:, 0] if "indexed" in place else None,
        cache_leftpad=ints(*pads) if "leftpad" in place else None,
        block_table=table if place == "paged" else None,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )
    assert_close(results, [torch.stack(x) for x in zip(*truths, strict=True)])
    assert lengths.tolist() == starts and not results[0].requires_grad
    for cache, sequences in zip(caches, (keys, values), strict=True):
        torch.testing.assert_close(cache, paged(sequences, table, *size), equal_nan=True)


@pytest.mark.parametrize("length", [None, 0, 4])
def test_a_cache_with_no_new_keys(length):
    q, k, v = normal(2, 1, 2, 16), normal(2, 6, 1, 16, seed=1), normal(2, 6, 1, 16, seed=2)
    results = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)
    assert_close(results, define_batch(q, k[:, :length], v[:, :length]))


def step(**changes):
    q, k, v = normal(2, 2, 4, 16).split([2, 1, 1], 2)
    caches = {"k_cache": normal(2, 6, 1, 16, seed=1), "v_cache": normal(2, 6, 1, 16, seed=2)}
    tables = {"rotary_cos": normal(6, 4).cos(), "rotary_sin": normal(6, 4).sin()}
    return {"q": q, "k": k, "v": v, "cache_seqlens": ints(1, 4)} | caches | tables | changes


def test_the_kernel_rounds_half_precision_once_over_many_heads():
    q, k, v = normal(2, 3, 40, 16, dtype=torch.float16).split([20, 10, 10], 2)
    caches = normal(2, 2, 10, 6, 16, dtype=torch.float16).transpose(2, 3)
    tables, expected = (normal(6, 8).cos().half(), normal(6, 8).sin().half()), caches.clone()
    truths = ops.reference(ops.Step(q[:, :2], *expected, k, v, *tables, ints(0, 3)), False, 1)
    results = ops.append(ops.Step(q[:, :2], *caches, k, v, *tables, ints(0, 3)), None, False, 1)
    torch.testing.assert_close([*results, caches], [*truths, expected], rtol=2**-10, atol=1e-7)


@pytest.mark.parametrize("start", [5, -1, 2**31 - 1])
@pytest.mark.usefixtures("appender", "unread_indices")
def test_a_sequence_with_no_room_writes_nothing_and_gets_nan(start):
    tensors, before = ops.Step(**step(cache_seqlens=ints(start, 4))), step()
    out = flash_attn_with_kvcache(**tensors._asdict())
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert torch.equal(tensors.k_cache[0], before["k_cache"][0])
    assert torch.equal(
        tensors.v_cache, torch.stack([before["v_cache"][0], torch.cat([before["v_cache"][1, :4], tensors.v[1]])])
    )


# Each spoils the first of two sequences, which write their keys to rows 2 and 3 of two pages of three.
LOST = [
    ({"block_table": ints([0, -1], [1, 2])}, "block_table gives sequence 0 the page -1 for its keys from 3 on"),
    ({"block_table": ints([4, 0], [1, 2])}, "block_table gives sequence 0 the page 4 for its keys from 0 on"),
    ({"cache_batch_idx": ints(-1, 1)}, "cache_batch_idx gives sequence 0 the page -1"),
    ({"cache_batch_idx": ints(-1, 1), "cache_leftpad": ints(0, 1)}, "cache_batch_idx gives sequence 0 the page -1"),
    ({"cache_seqlens": ints(5, 2), "cache_leftpad": ints(0, 1)}, "cache_seqlens is 5"),
]


def losing_step(change):
    caches = normal(2, 4, 3 if "block_table" in change else 6, 1, 16, seed=1)
    options = {"cache_seqlens": ints(2, 2), "causal": True, "window_size": (0, 0)}
    return step(k_cache=caches[0], v_cache=caches[1], **options | change)


@pytest.mark.parametrize("change", [change for change, _ in LOST])
@pytest.mark.usefixtures("appender", "unread_indices")
def test_a_token_with_no_page_gives_nan_and_its_sequence_writes_nothing(change):
    both, alone = losing_step(change), losing_step(change)
    for name in {"q", "k", "v", "cache_seqlens", *change}:
        alone[name] = alone[name][[1, 1]]
    if "block_table" not in change:
        alone["cache_batch_idx"] = ints(1, 1)
    results, truths = (flash_attn_with_kvcache(**x, return_softmax_lse=True) for x in (both, alone))
    assert all(x[0].isnan().all() for x in results)
    assert_close([x[1] for x in results], [x[1] for x in truths])
    assert torch.equal(both["k_cache"], alone["k_cache"]) and torch.equal(both["v_cache"], alone["v_cache"])


@pytest.mark.skipif(DEVICE != "cpu", reason="needs tensors on the CPU")
@pytest.mark.parametrize(("change", "words"), [*LOST, ({"cache_leftpad": ints(-1, 0)}, "cache_leftpad must not be")])
def test_on_the_host_a_token_with_no_page_is_an_error(change, words):
    arguments = losing_step(change)
    with pytest.raises(ValueError, match=words):
        flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["v_cache"], losing_step(change)["v_cache"])


def test_a_page_behind_the_window_may_have_been_freed():
    freed, kept = (
        losing_step({"block_table": ints([page, 0], [1, 2]), "cache_seqlens": ints(3, 2)}) for page in (-1, 3)
    )
    assert torch.equal(flash_attn_with_kvcache(**freed), flash_attn_with_kvcache(**kept))


def test_a_step_refuses_a_tangent_before_it_writes():
    arguments = step()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda k: flash_attn_with_kvcache(**arguments | {"k": k}), *[(arguments["k"].clone(),)] * 2)
    assert torch.equal(arguments["k_cache"], step()["k_cache"])


def test_a_traced_step_follows_new_lengths():
    traced = make_fx(lambda x: flash_attn_with_kvcache(**x))(step())
    given, expected = step(cache_seqlens=ints(3, 0)), step(cache_seqlens=ints(3, 0))
    assert torch.equal(traced(given), flash_attn_with_kvcache(**expected))
    assert torch.equal(given["k_cache"], expected["k_cache"])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"v": None}, ValueError, "k needs v"),
        ({"k": None, "v": None}, ValueError, "rotary_cos and rotary_sin need k"),
        ({"rotary_sin": None}, ValueError, "rotary_cos needs rotary_sin"),
        ({"cache_seqlens": None}, ValueError, "need cache_seqlens"),
        ({"cache_seqlens": 5}, ValueError, "cache_seqlens is 5 with 2 new keys"),
        ({"cache_seqlens": [1, 2]}, TypeError, "cache_seqlens must be a tensor"),
        ({"cache_seqlens": ints(1)}, ValueError, r"cache_seqlens must have shape \(2,\)"),
        ({"cache_seqlens": 4, "q": normal(2, 3, 2, 16), "causal": True}, ValueError, "rotary_cos has 6 rows"),
        ({"q": normal(2, 2, 2, 8)}, ValueError, "k_cache must have shape"),
        ({"v": normal(2, 2, 1, 16).half()}, TypeError, "v must have dtype"),
        ({"v": normal(2, 1, 1, 16)}, ValueError, "v must have shape"),
        ({"v": normal(2, 2, 1, 16).to("meta")}, ValueError, "v must be on device .*, got meta"),
        ({"v_cache": normal(1, 6, 1, 16).expand(2, -1, -1, -1)}, ValueError, "v_cache must not be an expanded"),
        ({"rotary_cos": normal(6, 9), "rotary_sin": normal(6, 9)}, ValueError, "rotary_cos must have rows of 1 to 8"),
        ({"alibi_slopes": normal(3)}, ValueError, "alibi_slopes must have shape"),
        ({"block_table": ints([0], [1]), "cache_leftpad": ints(0, 0)}, ValueError, "cannot be combined"),
        ({"block_table": ints([0], [1]).float()}, TypeError, "block_table must have dtype"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"num_splits": -1}, ValueError, "num_splits"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(change, error, words):
    arguments = step(**change)
    before = [arguments[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(error, match=words):
        flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before[0]) and torch.equal(arguments["v_cache"], before[1])


def test_a_step_compiles_whole():
    eager, compiled = step(), step()
    out = torch.compile(lambda x: flash_attn_with_kvcache(**x), fullgraph=True, backend="aot_eager")(compiled)
    assert torch.equal(out, flash_attn_with_kvcache(**eager)) and torch.equal(eager["k_cache"], compiled["k_cache"])


@pytest.mark.gpu
def test_a_step_replays_with_new_lengths():
    arguments, graph = step(), torch.cuda.CUDAGraph()
    flash_attn_with_kvcache(**step())
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(**arguments)
    arguments["cache_seqlens"].copy_(ints(3, 0))
    graph.replay()
    assert torch.equal(out, flash_attn_with_kvcache(**step(cache_seqlens=ints(3, 0))))


def launches():
    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    for arch, dim, pairs, interleaved in [(80, 96, 24, True), (90, 128, 64, False), (90, 256, 0, True)]:
        tensors = blank(4, 1, 32, dim), *[blank(9, 256, 8, dim)] * 2, *[blank(4, 1, 8, dim)] * 2
        tables = [blank(512, pairs) if pairs else None] * 2
        table = None if interleaved else blank(4, 2, dtype=torch.int32)
        views = ops._views(ops.Step(*tensors, *tables, blank(4, dtype=torch.int32), block_table=table))
        yield f"{dim} on sm_{arch}", ops.launch_for(views, interleaved, 1), arch


@pytest.mark.parametrize("triton", TRITONS)
def test_the_append_kernel_compiles(triton):
    for name, cost in compile_all(launches, triton).items():
        assert not cost.spilled_bytes, name
