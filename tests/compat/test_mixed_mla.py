import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import headway
from headway.bench.latent.standards import sequence_standards
from headway.compat import mixed_mla
from headway.compat.mixed_mla import custom_kernel
from tests.latent.harness import ints, normal


def task(q_lengths, kv_lengths, spare_queries=0):
    """The task's input, with mxfp4's scales padded as it pads them."""
    q = normal(sum(q_lengths) + spare_queries, 16, 576, dtype=torch.bfloat16)
    kv = normal(sum(kv_lengths), 1, 576, dtype=torch.bfloat16, seed=1)
    data, scales = headway.quantize_latents(kv, "mxfp4")
    scales = torch.nn.functional.pad(scales[:, 0], (0, 6, 0, -len(kv) % 256), value=255)
    mxfp4 = data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    kv_data = {"bf16": kv, "fp8": headway.quantize_latents(kv, "fp8"), "mxfp4": mxfp4}
    indptrs = (ints([0, *itertools.accumulate(lengths)]) for lengths in (q_lengths, kv_lengths))
    return q, kv_data, *indptrs, {"batch_size": len(q_lengths), "v_head_dim": 512, "sm_scale": 1 / 24}


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("q_lengths", [[1, 1, 1], [2, 0, 1], [35, 1, 4]])
def test_ragged_indptrs(format, q_lengths):
    kv_lengths = [130, 0, 45]
    data = q, kv_data, *_ = task(q_lengths, kv_lengths)
    out = custom_kernel(data, format=format)
    kv = kv_data["bf16"] if format == "bf16" else headway.dequantize_latents(*kv_data[format], torch.float32)
    assert (out.shape, out.dtype) == ((len(q), 16, 512), torch.bfloat16)
    for rows, result, keys in zip(q.split(q_lengths), out.split(q_lengths), kv[:, 0].split(kv_lengths), strict=True):
        assert sequence_standards(rows, keys, 1 / 24, 512, causal=False)["out"].judge(result).ok


def test_fp8_is_the_default():
    data = task([1], [70])
    assert torch.equal(custom_kernel(data), custom_kernel(data, format="fp8"))
    assert not torch.equal(custom_kernel(data), custom_kernel(data, format="bf16"))


def test_queries_of_no_sequence_give_zeros_with_and_without_the_kernel(monkeypatch):
    data = task([2, 0, 1], [9, 5, 7], spare_queries=2)
    out = custom_kernel(data)
    monkeypatch.setattr(mixed_mla, "card_of", lambda device: None)
    assert torch.equal(custom_kernel(data), out) and out[2].any() and not out[3:].any()


def test_a_traced_call_follows_new_indptrs():
    q, kv_data, *indptrs, config = task([1, 2], [70, 30])

    def call(*indptrs):
        return custom_kernel((q, kv_data, *indptrs, config))

    others = ints([0, 2, 3]), ints([0, 9, 100])
    assert torch.equal(make_fx(call)(*indptrs)(*others), call(*others))


@pytest.mark.gpu
def test_it_does_not_wait_on_the_gpu():
    data = task([1, 2], [70, 300])
    expected, graph = custom_kernel(data), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = custom_kernel(data)
    graph.replay()
    assert torch.equal(out, expected)


def test_bad_input():
    q, kv_data, qo_indptr, kv_indptr, config = task([1, 1], [3, 4])
    with pytest.raises(ValueError, match="format must be one of"):
        custom_kernel((q, kv_data, qo_indptr, kv_indptr, config), format="int8")
    with pytest.raises(TypeError, match="kv_indptr must be int32"):
        custom_kernel((q, kv_data, qo_indptr, kv_indptr.long(), config))
    with pytest.raises(ValueError, match=r"qo_indptr must be \(3,\)"):
        custom_kernel((q, kv_data, qo_indptr[1:], kv_indptr, config))
