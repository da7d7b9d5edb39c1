"""FlashAttention 3's functions, held to the accuracy rule."""

import pytest
import torch

from headway.compat import _steps
from headway.compat import flash_attn_3 as flash
from headway.compat.flash_attn_3 import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.compat.harness import DEVICE, assert_close, ints, normal, with_gradients
from tests.compat.sequences import Batch, bounds, pack, scatter, spelt
from tests.compat.test_flash_attn import rotate

E4M3 = torch.float8_e4m3fn
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="needs tensors on the CPU")


def test_signatures():
    descales = "q_descale=None k_descale=None v_descale=None"
    band = "window_size=(-1,-1) attention_chunk=0"
    tail = f"softmax_scale=None causal=False qv=None {descales} {band} softcap=0.0 num_splits=1 pack_gqa=None"
    tail += " deterministic=False sm_margin=0 return_attn_probs=False"
    assert {name: spelt(getattr(flash, name)) for name in flash.__all__} == {
        "flash_attn_func": f"q k v {tail}",
        "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {descales} {band} softcap=0.0"
        " deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False",
        "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None"
        f" seqused_k=None {tail}",
        "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None"
        " cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None"
        f" cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {descales} softmax_scale=None causal=False"
        f" {band} softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0"
        " return_softmax_lse=False",
        "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
        "get_scheduler_metadata": "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens"
        " qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None cache_leftpad=None"
        f" page_size=None max_seqlen_k_new=0 causal=False {band} has_softcap=False num_splits=0 pack_gqa=None"
        " sm_margin=0",
    }


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (9, {"causal": True}),
        (5, {"softmax_scale": 0.4, "window_size": (2, 1), "softcap": 1.5}),
        (5, {"attention_chunk": 4, "causal": True}),
        (9, {"attention_chunk": 4, "window_size": (-1, 1)}),
    ],
)
def test_padded(rows, options):
    batch = Batch([rows] * 2, [7] * 2, torch.float16, kv_heads=1)
    batch.check_training(lambda *qkv: flash_attn_func(*qkv, return_attn_probs=True, **options), **options)


@pytest.mark.parametrize("chunk", [2**63 - 1, 2**70])
def test_a_chunk_beyond_any_length_hides_nothing(chunk):
    batch = Batch([5], [7])
    batch.check(*flash_attn_func(batch.q, batch.k, batch.v, attention_chunk=chunk, return_attn_probs=True))


def test_the_check_fails_on_zeros_and_on_a_mask_that_is_off_by_one():
    batch = Batch([5], [7])
    out, lse = flash_attn_func(batch.q, batch.k, batch.v, attention_chunk=4, return_attn_probs=True)
    batch.check(out, lse, attention_chunk=4)
    for result, chunk in ((out * 0, 4), (out, 3), (out, 5)):
        with pytest.raises(AssertionError, match="out"):
            batch.check(result, lse, attention_chunk=chunk)


@pytest.mark.parametrize(
    ("q_form", "k_form", "options"),
    [
        ("packed", "packed", {"causal": True, "softcap": 2.0}),
        ("padded", "padded", {"window_size": (2, 1)}),
        ("packed", "spaced", {"causal": True, "attention_chunk": 3}),
        ("packed", "padded", {"causal": True}),
        ("padded", "packed", {"attention_chunk": 4}),
    ],
)
def test_sequences_of_their_own_lengths(q_form, k_form, options):
    batch = Batch([4, 0, 5], [7, 2, 3], kv_heads=1)

    def arrange(x, counts, form):
        if form == "packed":
            return pack(x, counts), bounds(counts), None
        return (x, None, ints(*counts)) if form == "padded" else (x.flatten(0, 1), bounds([7] * 3), ints(*counts))

    def call(q, k, v):
        (q, cu_q, used_q), (k, cu_k, used_k) = arrange(q, batch.rows, q_form), arrange(k, batch.keys, k_form)
        v = arrange(v, batch.keys, k_form)[0]
        return flash_attn_varlen_func(q, k, v, cu_q, cu_k, 5, 7, used_q, used_k, return_attn_probs=True, **options)

    batch.check_training(call, **options)


def descales_for(batch):
    return [normal(len(batch.q), batch.k.shape[2], seed=seed).abs() + 0.5 for seed in (4, 5, 6)]


@pytest.mark.parametrize("chunk", [0, 4])
def test_fp8(chunk):
    batch = Batch([5, 5], [7, 7], E4M3, dim=32, v_dim=32)
    descales = descales_for(batch)
    out, lse = flash_attn_func(
        batch.q, batch.k, batch.v, None, True, None, *descales, attention_chunk=chunk, return_attn_probs=True
    )
    batch.check(out, lse, causal=True, descales=descales, attention_chunk=chunk)
    assert out.dtype == torch.bfloat16


def test_stacked_inputs_pass_every_option_on():
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (2, -1), "attention_chunk": 4, "softcap": 2.0}
    grouped, even = Batch([6], [6]), Batch([6], [6], kv_heads=4)
    qkv = torch.cat([grouped.q, grouped.k, grouped.v], 2)
    grouped.check(*flash.flash_attn_qkvpacked_func(qkv, num_heads_q=4, return_attn_probs=True, **options), **options)
    qkv = torch.stack([even.q, even.k, even.v], 2)
    even.check(*flash.flash_attn_qkvpacked_func(qkv, return_attn_probs=True, **options), **options)
    for tensor, heads in ((qkv, 2), (qkv.flatten(2, 3), None), (qkv.flatten(2, 3), 5), (qkv.flatten(2, 3), 12)):
        with pytest.raises(ValueError, match="num_heads_q"):
            flash.flash_attn_qkvpacked_func(tensor, num_heads_q=heads)


def test_qv_has_gradients():
    def define(q, k, v, qv):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) + torch.einsum("bqhd,bkhd->bhqk", qv, v)
        return torch.einsum("bhqk,bkhd->bqhd", (scores / 32**0.5).softmax(-1), v)

    batch = Batch([3], [5], kv_heads=4)
    tensors = batch.q, batch.k, batch.v, batch.qv
    results = with_gradients(lambda q, k, v, qv: flash_attn_func(q, k, v, qv=qv), *tensors)
    assert_close(results, with_gradients(define, *tensors, dtype=torch.float64))


def latents(rows, keys):
    return Batch(rows, keys, torch.float16, kv_heads=1, dim=64, v_dim=512)


def test_qv_with_wide_heads():
    batch = latents([2, 2], [5, 5])
    results = flash_attn_func(batch.q, batch.k, batch.v, causal=True, qv=batch.qv, return_attn_probs=True)
    batch.check(*results, causal=True, qv=True)
    batch = latents([2, 1], [3, 5])
    k, v = pack(batch.k, batch.keys), pack(batch.v, batch.keys)
    places = None, bounds(batch.keys), 2, 5, ints(*batch.rows)
    batch.check(*flash_attn_varlen_func(batch.q, k, v, *places, qv=batch.qv, return_attn_probs=True), qv=True)
    with pytest.raises(ValueError, match="qv requires a gradient"):
        flash_attn_func(batch.q, batch.k, batch.v, qv=batch.qv.requires_grad_())


def over_pages(batch, page_size=4, qv=False, **options):
    """Packed, unless all sequences have as many rows. The hint of their number is too small."""
    (k, table), (v, _) = (scatter(x, batch.keys, page_size) for x in (batch.k, batch.v))
    q, own_qv = batch.q, batch.qv
    if len(set(batch.rows)) > 1:
        q, own_qv = pack(q, batch.rows), pack(own_qv, batch.rows)
        options |= {"cu_seqlens_q": bounds(batch.rows), "max_seqlen_q": 1}
    options |= {"qv": own_qv if qv else None, "cache_seqlens": ints(*batch.keys), "page_table": table}
    out, lse, *splits = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options)
    assert [x.numel() for x in splits] == [0, 0]
    return out, lse


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([2, 2, 2], {"softmax_scale": 0.3}),
        ([1, 0, 6], {"causal": True, "window_size": (3, -1), "softcap": 2.0}),
        ([1, 0, 6], {"causal": True, "attention_chunk": 4}),
        ([3, 3, 3], {"attention_chunk": 5}),
    ],
)
def test_queries_over_pages(rows, options):
    batch = Batch(rows, [9, 2, 7], kv_heads=1)
    batch.check(*over_pages(batch, **options), **options)


@pytest.mark.parametrize("rows", [[2, 2], [1, 3]])
def test_qv_over_pages(rows):
    batch = latents(rows, [6, 3])
    batch.check(*over_pages(batch, qv=True, causal=True), qv=True, causal=True)


def test_one_split_asks_for_bits_that_do_not_depend_on_the_batch(monkeypatch):
    batch, paged, asked = Batch([1], [5]), _steps._routes.api.paged_attention, []
    monkeypatch.setattr(
        "headway.api.paged_attention", lambda *x, **y: asked.append(y["batch_invariant"]) or paged(*x, **y)
    )
    plan = flash.get_scheduler_metadata(1, 1, 8, 4, 2, 16, ints(5), page_size=4)
    for splits in (0, 1):
        batch.check(*over_pages(batch, num_splits=splits, scheduler_metadata=plan))
    assert asked == [False, True] and plan.dtype == torch.int32


@pytest.mark.parametrize("length", [None, 4])
def test_a_cache_with_no_table(length):
    batch = Batch([1, 1], [6, 6])
    batch.keys = [length or 6] * 2
    batch.check(*flash_attn_with_kvcache(batch.q, batch.k, batch.v, cache_seqlens=length, return_softmax_lse=True)[:2])


@pytest.mark.parametrize(
    ("rows", "new", "extras", "options"),
    [
        ([2, 2], [2, 2], "paged rotary", {"causal": True}),
        ([2, 2], [3, 3], "indexed leftpad rotary halves", {}),
        ([3, 1], [3, 1], "paged indexed leftpad rotary", {"attention_chunk": 3, "causal": True}),
        ([2, 2], [0, 3], "rotary halves", {}),
        ([2, 2], [2, 2], "paged rotary shifted", {"window_size": (3, 0)}),
        ([1, 2], [1, 2], "paged fp8", {"causal": True}),
    ],
)
def test_append_rotate_and_attend(rows, new, extras, options):
    starts, pads = [7, 3], [2, 3] if "leftpad" in extras else [0, 0]
    ends = [start + n for start, n in zip(starts, new, strict=True)]
    batch = Batch(rows, ends, E4M3 if "fp8" in extras else torch.float32, dim=32, v_dim=32)
    angles, firsts = normal(16, 6, seed=3), [1, 12] if "shifted" in extras else starts
    given = {"q": batch.q.clone(), "cache_seqlens": ints(*starts)}
    for name, x in (("k", batch.k), ("v", batch.v)):
        given[name] = torch.cat([x[b, starts[b] : ends[b]] for b in range(2)])
    if len(set(new)) == 1:
        given |= {name: given[name].unflatten(0, (2, -1)) for name in "kv"}
    else:
        given["cu_seqlens_k_new"] = bounds(new)
    if len(set(rows)) > 1:
        given |= {"q": pack(batch.q, rows), "cu_seqlens_q": bounds(rows)}
    if "rotary" in extras:
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": "halves" not in extras}
        for b, first in enumerate(firsts):
            q, k = batch.q[b, : rows[b]], batch.k[b, starts[b] : ends[b]]
            q[:] = rotate(q, angles[first : first + (rows[b] if options else 1)], "halves" not in extras)
            k[:] = rotate(k, angles[first : first + new[b]], "halves" not in extras)
    if "shifted" in extras:
        given["rotary_seqlens"] = ints(*firsts)
    descales = descales_for(batch) if "fp8" in extras else [None] * 3
    given |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))

    page_size = 4 if "paged" in extras else max(ends)
    (k_after, table), (v_after, _) = (scatter(x, ends, page_size) for x in (batch.k, batch.v))
    caches = [scatter(x, starts, page_size)[0] for x in (batch.k, batch.v)]
    if "paged" in extras:
        given |= (
            {"page_table": table.flip(0), "cache_batch_idx": ints(1, 0)}
            if "indexed" in extras
            else {"page_table": table}
        )
    elif "indexed" in extras:
        given["cache_batch_idx"] = table[:, 0]
    else:
        k_after, v_after, *caches = (x[table[:, 0]] for x in (k_after, v_after, *caches))
    if "leftpad" in extras:
        given["cache_leftpad"] = ints(*pads)
        batch.keys = [end - pad for end, pad in zip(ends, pads, strict=True)]
        batch.k, batch.v = (torch.stack([x[b].roll(-pads[b], 0) for b in range(2)]) for x in (batch.k, batch.v))

    given["q"].requires_grad_()
    out, lse, *_ = flash_attn_with_kvcache(
        k_cache=caches[0], v_cache=caches[1], **given, **options, return_softmax_lse=True
    )
    batch.check(out, lse, descales=descales, **options)
    torch.testing.assert_close([x.float() for x in caches], [k_after.float(), v_after.float()], equal_nan=True)
    assert given["cache_seqlens"].tolist() == starts and not out.requires_grad


def step(**changes):
    """Two sequences, of two new tokens and of one."""
    q, k, v = normal(3, 4, 16).split([2, 1, 1], 1)
    caches = {"k_cache": normal(4, 3, 1, 16, seed=1), "v_cache": normal(4, 3, 1, 16, seed=2)}
    places = {"cache_seqlens": ints(2, 1), "page_table": ints([3, 0], [1, 2])}
    packing = {"cu_seqlens_q": ints(0, 2, 3), "cu_seqlens_k_new": ints(0, 2, 3), "causal": True}
    tables = {"rotary_cos": normal(6, 4).cos(), "rotary_sin": normal(6, 4).sin()}
    return {"q": q, "k": k, "v": v} | caches | places | packing | tables | changes


# Each spoils the first sequence.
LOST = [
    ({"cache_seqlens": ints(5, 1)}, "gives sequence 0 7 keys, but the cache has room for 6"),
    ({"cache_seqlens": ints(-1, 1)}, "cache_seqlens must not be negative"),
    ({"page_table": ints([3, -1], [1, 2])}, "page_table gives sequence 0 the page -1"),
    ({"page_table": ints([4, 0], [1, 2]), "attention_chunk": 2}, "page_table gives sequence 0 the page 4"),
    ({"cache_batch_idx": ints(2, 1), "cache_leftpad": ints(1, 0)}, "sequence 0 the page -1"),
    ({"rotary_seqlens": ints(5, 1)}, "rotary_cos has 6 rows, too few for sequence 0"),
]


@pytest.mark.parametrize("change", [change for change, _ in LOST])
@pytest.mark.usefixtures("unread_indices")
def test_a_sequence_that_does_not_fit_writes_nothing_and_gets_nan(change, monkeypatch):
    monkeypatch.setattr(_steps, "check_values", lambda *_: None)
    spoilt, sound = step(**change), step(attention_chunk=change.get("attention_chunk", 0))
    out, truth = flash_attn_with_kvcache(**spoilt), flash_attn_with_kvcache(**sound)
    assert out[:2].isnan().all()
    assert_close([out[2]], [truth[2]])
    for name in ("k_cache", "v_cache"):
        assert torch.equal(spoilt[name][[0, 3]], step()[name][[0, 3]]) and torch.equal(spoilt[name][1], sound[name][1])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        *(pytest.param(change, ValueError, words, marks=on_the_host) for change, words in LOST),
        pytest.param({"cu_seqlens_q": ints(0, 2, 4)}, ValueError, "cu_seqlens_q must rise", marks=on_the_host),
        pytest.param({"cu_seqlens_k_new": ints(0, 3, 2)}, ValueError, "cu_seqlens_k_new must rise", marks=on_the_host),
        pytest.param({"cache_leftpad": ints(-1, 0)}, ValueError, "cache_leftpad must not be", marks=on_the_host),
        ({"v": None}, ValueError, "k needs v"),
        ({"cache_seqlens": None}, ValueError, "need cache_seqlens"),
        ({"cache_seqlens": 7}, ValueError, "cache_seqlens is 7"),
        ({"cache_seqlens": [2, 1]}, TypeError, "cache_seqlens must be a tensor"),
        ({"cu_seqlens_k_new": None}, ValueError, "k must have shape"),
        ({"q": normal(3, 2, 8)}, ValueError, "k_cache must have shape"),
        ({"v": normal(3, 1, 16).half()}, TypeError, "v must have dtype"),
        ({"v_cache": normal(1, 3, 1, 16).expand(4, -1, -1, -1)}, ValueError, "v_cache must not be an expanded"),
        ({"page_table": ints([0, 1])}, ValueError, "page_table must have shape"),
        ({"rotary_cos": None, "rotary_sin": None, "rotary_seqlens": ints(0, 0)}, ValueError, "rotary_seqlens needs"),
        ({"k_descale": normal(2, 1)}, ValueError, "k_descale is for fp8"),
        ({"qv": normal(3, 2, 8)}, ValueError, "qv must have shape"),
        ({"qv": normal(3, 2, 16), "softcap": 1.0}, NotImplementedError, "softcap cannot be combined with qv"),
        ({"qv": normal(3, 2, 16), "window_size": (1, 0)}, NotImplementedError, "window_size cannot be"),
        ({"qv": normal(3, 2, 16), "attention_chunk": 3}, NotImplementedError, "attention_chunk cannot be"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q"),
        ({"pack_gqa": "yes"}, TypeError, "pack_gqa"),
        ({"scheduler_metadata": 1}, TypeError, "scheduler_metadata"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(change, error, words):
    arguments = step(**change)
    before = [arguments[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(error, match=words):
        flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before[0]) and torch.equal(arguments["v_cache"], before[1])


def test_a_page_behind_the_window_or_the_chunk_may_have_been_freed():
    for band in ({"window_size": (0, 0)}, {"attention_chunk": 3}):
        freed, kept = (step(cache_seqlens=ints(3, 1), page_table=ints([page, 0], [1, 2]), **band) for page in (-1, 3))
        assert torch.equal(flash_attn_with_kvcache(**freed), flash_attn_with_kvcache(**kept))


def test_a_step_compiles_whole():
    eager, compiled = (step(attention_chunk=2, max_seqlen_q=2) for _ in range(2))
    out = torch.compile(lambda x: flash_attn_with_kvcache(**x), fullgraph=True, backend="aot_eager")(compiled)
    assert torch.equal(out, flash_attn_with_kvcache(**eager)) and torch.equal(eager["k_cache"], compiled["k_cache"])


def test_combine():
    batch = Batch([3], [7])
    parts = [
        flash_attn_func(batch.q, batch.k[:, at], batch.v[:, at], return_attn_probs=True)
        for at in (slice(3), slice(3, 7))
    ]
    parts.append((parts[0][0] * torch.nan, parts[0][1] - torch.inf))
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = flash.flash_attn_combine(outs, lses.mT)
    batch.check(out, lse.mT)
    given = torch.empty_like(out, dtype=torch.float16)
    assert flash.flash_attn_combine(outs, lses.mT, given, torch.float16)[0] is given and torch.equal(given, out.half())
    with pytest.raises(TypeError, match="out must have dtype"):
        flash.flash_attn_combine(outs, lses.mT, given)
    with pytest.raises(ValueError, match="lse_partial must have shape"):
        flash.flash_attn_combine(outs, lses)
