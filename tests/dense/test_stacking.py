"""One query's grouped heads, served as the rows of their KV head."""

import pytest
import torch

import headway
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
        {"causal": True, "q_offset": 0},
        {"window": (5, 0)},
        {"q_lengths": ints(1, 0)},
        {"sinks": normal(6)},
        {"alibi_slopes": normal(6)},
        {"bias": normal(6, 1, 20)},
        {"mask": normal(6, 1, 20) > 0},
        {"dropout": 0.5, "dropout_seed": ints(1, dtype=torch.int64)},
    ],
)
def test_what_tells_heads_or_rows_apart_is_not_stacked(options):
    assert not is_stacked("triton", *draw(2, 1, 20, 6, 2, dim=32), **options)


def test_a_trace_follows_the_stacked_rows():
    trace = headway.trace(*draw(1, 1, 300, 8, 2)[:3])
    assert "heads 2, 4 rows x 300 keys" in str(trace)
