"""Grouped heads, served as the rows of their KV head: in every kernel for one query, and in the forward for a few."""

import pytest
import torch

import headway
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.plan.planner import plan
from headway.runtime.card import A100, H100
from tests.dense.harness import (
    HALF,
    assert_accurate,
    check,
    differentiate,
    draw,
    every_kernel,
    every_plain_kernel,
    ints,
)
from tests.paged.harness import normal


def is_stacked(backend, q, k, v, *_, **options):
    return headway.explain(q, k, v, backend=backend, **options).stacked


def stacked_forwards(backend, q, k, v, *_, **options):
    """Each such candidate, without its splits."""
    names = headway.explain(q, k, v, backend=backend, **options).candidates
    own = [name for name in names if ":stacked/" in name and name.startswith("hopper") == (backend == "hopper")]
    return list(dict.fromkeys(name.partition("/")[0] for name in own))


def check_forward(backend, name, q, k, v, *_, **options):
    assert headway.explain(q, k, v, backend=backend, plan=name, **options).forward.stacked
    out, lse = headway.attention(q, k, v, return_lse=True, backend=backend, plan=name, **options)
    assert_accurate({"out": out, "lse": lse}, q, k, v, None, **options)


@every_plain_kernel
@pytest.mark.parametrize(
    ("heads", "kv_heads", "options"), [(6, 2, {"causal": True}), (71, 1, {"kv_lengths": ints(150, 9)})]
)
def test_results_and_gradients(backend, heads, kv_heads, options):
    problem = draw(2, 1, 150, heads, kv_heads, dim=32)
    assert is_stacked(backend, *problem, **options)
    check(backend, *problem, dlse=normal(2, heads, 1), **options)


@every_kernel
def test_a_mask_and_a_bias_that_the_heads_share(backend):
    problem = draw(2, 1, 150, 6, 2, dim=32)
    options = {"mask": normal(2, 1, 1, 150) > 0, "bias": normal(150, seed=1), "softcap": 2.0}
    assert is_stacked(backend, *problem, **options)
    check(backend, *problem, **options)


@every_kernel
@pytest.mark.parametrize("how", ["bhsd", "a slice", "expanded"])
def test_any_strides(backend, how):
    q, k, v, dout = draw(2, 1, 70, 6, 2, dim=32)
    if how == "expanded":
        q, dout = (x[:, :, :1].expand_as(x) for x in (q, dout))
    elif how == "a slice":
        q, dout = (torch.stack([x, x], 3)[:, :, :, 1] for x in (q, dout))

    def attend(*qkv):
        if how != "bhsd":
            return headway.attention(*qkv, return_lse=True, backend=backend)
        out, lse = headway.attention(*(x.transpose(1, 2) for x in qkv), layout=how, return_lse=True, backend=backend)
        return out.transpose(1, 2), lse

    assert_accurate(differentiate(attend, q, k, v, dout), q, k, v, dout)


def test_each_kv_head_keeps_its_descales():
    q, k, v = (x.to(torch.float8_e4m3fn) for x in draw(2, 1, 70, 6, 2, dim=32)[:3])
    options = {f"{name}_descale": normal(2, 2, seed=i).abs() for i, name in enumerate("qkv")} | {"out_dtype": HALF}
    assert is_stacked("triton", q, k, v, **options)
    out, lse = headway.attention(q, k, v, return_lse=True, backend="triton", **options)
    assert_accurate({"out": out, "lse": lse}, q, k, v, None, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"q_lengths": ints(1, 0)},
        {"sinks": normal(6)},
        {"alibi_slopes": normal(6)},
        {"bias": normal(6, 1, 20)},
        {"mask": normal(6, 1, 20) > 0},
        {"dropout": 0.5, "dropout_seed": ints(1, dtype=torch.int64)},
    ],
)
def test_what_tells_heads_or_rows_apart_is_not_stacked(options):
    for queries in (1, 3):
        problem = draw(2, queries, 20, 6, 2, dim=32)
        assert not is_stacked("triton", *problem, **options) and not stacked_forwards("triton", *problem, **options)


@every_plain_kernel
@pytest.mark.parametrize("options", [{"causal": True, "q_offset": 70}, {"window": (5, 0)}])
def test_one_query_with_a_band_is_stacked_in_the_forward_alone(backend, options):
    problem = draw(2, 1, 150, 6, 2, dim=32)
    chosen = headway.explain(*problem[:3], backend=backend, **options)
    assert chosen.forward.stacked and not chosen.stacked
    check(backend, *problem, **options)


def test_a_trace_follows_the_stacked_rows():
    trace = headway.trace(*draw(1, 1, 300, 8, 2)[:3])
    assert "heads 2, 4 rows x 300 keys" in str(trace)


BANDS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window": (70, 3)},
    "hidden rows": {"causal": True, "q_offset": -4},
    "on the device": {"window": (100, 0), "q_offset": ints(130, 9), "kv_lengths": ints(140, 20)},
}


@every_kernel
@pytest.mark.parametrize("options", BANDS.values(), ids=BANDS)
def test_few_queries_in_every_forward(backend, options):
    """Each KV head has 85 rows, so the fourth head's cross from one strip to the next."""
    problem = draw(2, 17, 150, 10, 2, dim=128)
    names = stacked_forwards(backend, *problem, **options)
    assert len(names) >= (6 if backend == "hopper" else 1)
    for i, name in enumerate(names):
        check_forward(backend, f"{name}/{1 if 'lean' in name else 1 + i % 2}", *problem, **options)


@every_kernel
@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"), [(20, 44, HALF), (80, 80, HALF), (320, 320, HALF), (24, 24, torch.float32)]
)
def test_few_queries_with_other_heads(backend, dim, v_dim, dtype):
    problem = draw(1, 45, 70, 6, 2, dim, v_dim, dtype)
    for splits in (1, 2):
        check_forward(backend, f"{stacked_forwards(backend, *problem)[0]}/{splits}", *problem, causal=True)


@every_kernel
def test_few_queries_with_options_and_their_gradients(backend):
    """The backward takes the same LSE, and tables of its own for the mask."""
    problem = draw(2, 50, 150, 6, 2, dim=32)
    options = {"mask": normal(2, 1, 1, 150) > 0, "bias": normal(150, seed=1), "softcap": 2.0, "causal": True}
    for splits in (1, 3):
        check(backend, *problem, plan=f"{stacked_forwards(backend, *problem, **options)[0]}/{splits}", **options)
    for name in ("mask", "bias"):
        by_rows = {name: options[name].expand(2, 1, 50, 150)}
        assert not stacked_forwards(backend, *problem, **options | by_rows)


@every_kernel
def test_few_queries_in_fp8(backend):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in draw(2, 5, 150, 6, 2)[:3])
    options = {f"{name}_descale": normal(2, 2, seed=i).abs() for i, name in enumerate("qkv")}
    options |= {"out_dtype": HALF, "causal": True, "backend": backend}
    name = stacked_forwards(q=q, k=k, v=v, **options)[0]
    stacked, plain = (
        headway.attention(q, k, v, plan=f"{x}/1", **options) for x in (name, name.removesuffix(":stacked"))
    )
    assert torch.equal(stacked, plain) and stacked.abs().max() > 0


@every_kernel
@pytest.mark.parametrize("how", ["contiguous", "transposed", "some rows", "expanded"])
def test_few_queries_with_heads_first(backend, how):
    problem = draw(2, 5, 70, 6, 2, dim=32)
    if how == "expanded":
        problem[0] = problem[0][:, :, :1].expand_as(problem[0])
    name, (q, k, v) = stacked_forwards(backend, *problem)[0], (x.transpose(1, 2) for x in problem[:3])
    q = {"contiguous": q.contiguous(), "some rows": torch.cat([q, q], 2)[:, :, :5]}.get(how, q)
    around = torch.zeros(2, 6, 9 if how == "some rows" else 5, 32, dtype=q.dtype, device=q.device)
    options = {"layout": "bhsd", "causal": True, "backend": backend, "plan": f"{name}/1"}
    out, lse = headway.functional.forward(q, k, v, out=around[:, :, :5], **options)
    assert_accurate({"out": out.transpose(1, 2), "lse": lse}, *problem[:3], None, causal=True)
    assert not around[:, :, 5:].any()


def launched(card, batch, queries, keys, layout="bshd", **options):
    """The kernels of a forward with Llama-3-8B's heads, and whether those are stacked."""
    order = 1 if layout == "bshd" else -1
    q, k = (torch.empty(batch, *x[::order], 128, dtype=HALF, device="meta") for x in ((queries, 32), (keys, 8)))
    problem = describe(q, k, k, *named_settings(k, options | {"causal": True, "layout": layout}))
    call = Operands(
        problem, plan(problem, card), {"q": q.stride(), "k": k.stride(), "v": k.stride(), "out": q.stride()}
    )
    return [x.kernel.__name__ for x in sequence.forward(call)], call.plan.forward.stacked


@pytest.mark.parametrize("card", [H100, A100])
def test_the_planner_stacks_where_that_repays_its_copies(card):
    assert launched(card, 64, 4, 8192)[1] and launched(card, 8, 16, 8192)[1]
    assert not any(launched(card, *sizes)[1] for sizes in [(1, 4, 256), (8, 128, 128), (8, 4096, 4096)])


def test_only_what_is_out_of_order_is_copied():
    kernel, name = "hopper_short_forward", "hopper_short_forward:64x64:stacked"
    assert launched(H100, 8, 4, 8192, plan=f"{name}/1")[0] == ["copy_rows", kernel, "copy_rows"]
    assert launched(H100, 8, 4, 8192, plan=f"{name}/2")[0] == ["copy_rows", kernel, "combine_splits"]
    assert launched(H100, 8, 4, 8192, "bhsd", plan=f"{name}/1")[0] == [kernel]
    assert launched(H100, 8, 1, 8192, window=(99, 0), plan=f"{name}/1")[0] == [kernel]


def test_a_pinned_name_holds_for_any_lengths():
    name = "hopper_short_forward:64x64"
    assert [launched(H100, 64, n, 8192, plan=f"{name}:stacked/1")[1] for n in (1, 4, 4096)] == [False, True, True]
    assert not launched(H100, 64, 4, 8192, plan=f"{name}/1")[1]
    with pytest.raises(ValueError, match=r"plan names 'hopper_dq:128x64:stacked/1'.*64x64:stacked/N"):
        launched(H100, 64, 4, 8192, plan="hopper_dq:128x64:stacked/1")
    with pytest.raises(ValueError, match="plan names 'hopper_dq:128x64:stacked/1'"):
        launched(H100, 64, 1, 8192, plan="hopper_dq:128x64:stacked/1")


@pytest.mark.parametrize("name", ["hopper_forward:128x64:stacked/1", "portable_forward:64x64:stacked/1"])
def test_a_trace_of_few_queries(name):
    q, k, v, _ = (x.cpu() for x in draw(1, 20, 150, 8, 2, dim=128, dtype=torch.float16))  # so as on an H100
    trace = headway.trace(q, k, v, causal=True, plan=name)
    assert "heads 2, 80 rows x 150 keys" in str(trace) and trace.sheet(0).patches
    assert trace.totals.flops - trace.totals.wasted_flops == 4 * 128 * 8 * torch.ones(20, 150).tril(130).sum()
    values = trace.values(0)
    assert all(error < 1e-2 * largest for error, largest in values.errors.values())
