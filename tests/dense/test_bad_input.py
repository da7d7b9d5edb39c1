"""Each mistake raises an error that names the argument."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_upper_left

import headway


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


GOOD = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 7, 2, 8), "v": zeros(2, 7, 2, 16)}
FP8 = {name: x.to(torch.float8_e5m2) for name, x in GOOD.items()}
LENGTHS = zeros(2, dtype=torch.int32)


@pytest.mark.parametrize("function", [headway.attention, headway.explain, headway.functional.forward])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor"),
        ({"q": zeros(5, 4, 8)}, ValueError, "q must have 4 axes"),
        ({"v": zeros(7)}, ValueError, "v must have 4 axes"),
        ({"q": zeros(2, 5, 4, 8, dtype=torch.int32)}, TypeError, "q must have dtype"),
        ({"k": zeros(2, 7, 2, 8, dtype=torch.float16)}, TypeError, "k must have dtype torch.float32"),
        ({"v": zeros(2, 7, 2, 16, device="meta")}, ValueError, "v must be on device cpu"),
        ({"k": zeros(1, 7, 2, 8)}, ValueError, r"k must have shape \(2, 7, 2, 8\)"),
        ({"k": zeros(2, 7, 2, 9)}, ValueError, r"k must have shape \(2, 7, 2, 8\)"),
        ({"v": zeros(2, 6, 2, 16)}, ValueError, r"v must have shape \(2, 7, 2, 16\) to match k"),
        ({"q": zeros(2, 5, 3, 8)}, ValueError, "q's 3 heads must be a multiple of the 2"),
        ({"v": zeros(2, 7, 2, 0)}, ValueError, "v must have a head size of 1 to 512"),
        ({"window": (-1, -1)}, ValueError, r"window\[0\] must be 0 or more, or None"),
        ({"window": (1, 2.5)}, TypeError, r"window\[1\] must be an int"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"causal": "yes"}, TypeError, "causal must be a bool"),
        ({"causal": np.True_}, TypeError, "causal must be a bool, got numpy.bool"),
        ({"q_lengths": [5, 5]}, TypeError, "q_lengths must be a tensor"),
        ({"kv_lengths": zeros(2)}, TypeError, "kv_lengths must have dtype torch.int32 or torch.int64"),
        ({"kv_lengths": LENGTHS[:1]}, ValueError, r"kv_lengths must have shape \(2,\)"),
        ({"q_lengths": LENGTHS.to("meta")}, ValueError, "q_lengths must be on device cpu"),
        ({"kv_lengths": LENGTHS, "causal": True}, ValueError, "q_offset is required.* pass 0.*kv_lengths - Lq"),
        ({"q_lengths": LENGTHS, "window": (1, None)}, ValueError, "q_offset is required"),
        ({"q_offset": 0}, ValueError, "q_offset .* needs causal=True, a window"),
        ({"q_offset": 0.5, "causal": True}, TypeError, "q_offset must be an int"),
        ({"q_offset": LENGTHS[0], "causal": True}, ValueError, r"q_offset must have shape \(2,\)"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a float"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": 1e300}, ValueError, "scale must be finite"),
        ({"layout": "sbhd"}, ValueError, "layout must be"),
        ({"backend": "cudnn"}, ValueError, "backend must be one of"),
        ({"backend": "hopper"}, ValueError, "backend='hopper' cannot serve this call: it needs"),
        ({"q": zeros(2, 5, 4, 513), "k": zeros(2, 7, 2, 513)}, ValueError, "q and k must have a head size of 1 to 512"),
        ({"mask": zeros(5, 7)}, TypeError, "mask must have dtype torch.bool.* as bias"),
        ({"mask": [True]}, TypeError, "mask must be a bool tensor or a headway.Mask"),
        ({"mask": zeros(2, 5, 7) == 0}, ValueError, r"mask must broadcast to .* = \(2, 4, 5, 7\)"),
        ({"mask": headway.Mask.from_dense(zeros(5, 6) == 0)}, ValueError, r"mask was made for shape \(1, 1, 5, 6\)"),
        ({"mask": headway.Mask.from_ranges(*zeros(2, 3, 5).int())}, ValueError, r"mask was made for shape \(3, 1, 5"),
        ({"mask": headway.Mask.from_dense(zeros(5, 7) == 0).to("meta")}, ValueError, "mask was made for device meta"),
        ({"bias": zeros(7, 5)}, ValueError, "bias must broadcast"),
        ({"bias": zeros(1, 2, 4, 5, 7)}, ValueError, "bias must broadcast"),
        ({"bias": zeros(7, dtype=torch.float16)}, TypeError, "bias must have dtype torch.float32"),
        ({"softcap": 0}, ValueError, "softcap must be positive, or None"),
        ({"alibi_slopes": zeros(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\)"),
        ({"alibi_slopes": zeros(4), "kv_lengths": LENGTHS}, ValueError, "q_offset is required"),
        ({"sinks": zeros(2, 4)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"dropout": 1}, ValueError, r"dropout must be in \[0, 1\)"),
        ({"dropout": -0.1}, ValueError, r"dropout must be in \[0, 1\)"),
        ({"dropout": 0.1, "dropout_seed": 3}, TypeError, "dropout_seed must be a tensor"),
        ({"dropout": 0.1, "dropout_seed": LENGTHS.long()}, ValueError, "dropout_seed must have one element"),
        ({"k_descale": zeros(1)}, ValueError, "k_descale is for fp8 inputs"),
        (FP8 | {"v_descale": zeros(2, 4)}, ValueError, r"v_descale must broadcast to \[B, Hkv\]"),
        (FP8 | {"out_dtype": torch.float32}, TypeError, "out_dtype must be torch.float16 or torch.bfloat16"),
        ({"deterministic": 1}, TypeError, "deterministic must be a bool"),
        ({"dropout_p": 0.1}, TypeError, "dropout_p"),
    ],
)
def test_attention(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": GOOD["q"]}, ValueError, r"q must have 3 axes, \[T, H, D\]"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": LENGTHS[:0]}, ValueError, r"cu_seqlens_q must have shape \(sequences \+ 1,\)"),
        ({"cu_seqlens_k": LENGTHS[:1]}, ValueError, r"cu_seqlens_k must have shape \(2,\)"),
        ({"cu_seqlens_k": zeros(2)}, TypeError, "cu_seqlens_k must have dtype"),
        ({"kv_lengths": LENGTHS}, ValueError, r"kv_lengths must have shape \(1,\)"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q must be 0 or more"),
        ({"max_seqlen_k": torch.tensor(7)}, TypeError, "max_seqlen_k must be an int"),
        ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
    ],
)
def test_attention_varlen(change, error, message):
    good = {name: x[0] for name, x in GOOD.items()} | {"cu_seqlens_q": LENGTHS, "cu_seqlens_k": LENGTHS}
    with pytest.raises(error, match=message):
        headway.attention_varlen(**good | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dout": zeros(2, 5, 4, 8)}, ValueError, r"dout must have shape \(2, 5, 4, 16\)"),
        ({"lse": zeros(2, 5, 4)}, ValueError, r"lse must have shape \(2, 4, 5\)"),
        ({"dlse": zeros(2, 4, 5, dtype=torch.float16)}, TypeError, "dlse must have dtype torch.float32"),
        ({"dk": zeros(2, 7, 4, 8)}, ValueError, r"dk must have shape \(2, 7, 2, 8\)"),
        ({"dv": zeros(1, 7, 2, 16).expand(2, -1, -1, -1)}, ValueError, "dv must not be an expanded tensor"),
        ({"dv": zeros(256).as_strided((2, 7, 2, 16), (32, 32, 16, 1))}, ValueError, "dv must not have axes that"),
        ({"dk": GOOD["k"]}, ValueError, "dk must not share memory with k"),
        ({"dbias": zeros(7)}, ValueError, "dbias needs bias"),
        ({"sinks": zeros(4), "dsinks": zeros(1, 4)}, ValueError, r"dsinks must have shape \(4,\)"),
        ({"dropout": 0.1}, ValueError, "dropout needs a dropout_seed"),
        ({"max_seqlen_q": 5}, ValueError, "max_seqlen_q and max_seqlen_k need cu_seqlens_q"),
        ({"cu_seqlens_q": LENGTHS}, TypeError, "cu_seqlens_k must be a tensor"),
        ({"cu_seqlens_q": LENGTHS, "layout": "bhsd"}, ValueError, "layout must be 'thd' or None"),
    ],
)
def test_backward_writes_nothing_before_it_refuses(change, error, message):
    dq = torch.ones(2, 5, 4, 8)
    good = GOOD | {"dout": zeros(2, 5, 4, 16), "out": zeros(2, 5, 4, 16), "lse": zeros(2, 4, 5), "dq": dq}
    with pytest.raises(error, match=message):
        headway.functional.backward(**good | change)
    assert (dq == 1).all()


@pytest.mark.parametrize("name", ["bias", "mask"])
@pytest.mark.parametrize("converted", [False, True])
def test_a_causal_bias_is_never_read_as_values(name, converted):
    """It has a shape that broadcasts, over memory that nothing has written."""
    given = {name: causal_upper_left(5, 7).clone() if converted else causal_upper_left(5, 7)}
    out, lse, cu = zeros(2, 5, 4, 16), zeros(2, 4, 5), torch.tensor([0, 5])
    calls = [
        lambda: headway.attention(**GOOD, **given),
        lambda: headway.attention(**GOOD, **given, return_max_score=True),
        lambda: headway.attention_varlen(*(x[0] for x in GOOD.values()), cu, cu, **given),
        lambda: headway.functional.forward(**GOOD, **given),
        lambda: headway.functional.backward(out, *GOOD.values(), out, lse, **given),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"{name} is a CausalBias.*causal=True"):
            call()


@pytest.mark.parametrize("name", ["k", "bias", "mask"])
def test_a_sparse_tensor_is_named(name):
    given = GOOD | {"bias": zeros(5, 7), "mask": zeros(5, 7, dtype=torch.bool)}
    with pytest.raises(TypeError, match=rf"{name} has the layout torch.sparse_coo: pass {name}.to_dense"):
        headway.attention(**given | {name: given[name].to_sparse()})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_named(layout):
    q = torch.nested.nested_tensor([zeros(5, 2, 8), zeros(3, 2, 8)], layout=layout)
    with pytest.raises(TypeError, match=r"q is a nested tensor.*attention_varlen"):
        headway.attention(q, q, q)


def test_slopes_have_no_gradient():
    with pytest.raises(NotImplementedError, match="alibi_slopes has no gradient"):
        headway.attention(**GOOD, alibi_slopes=zeros(4).requires_grad_())


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "message"),
    [
        ([], [], "bshd", "outs and lses must hold the same number"),
        ([zeros(1, 5, 2, 8)] * 2, [zeros(1, 2, 5)], "bshd", "outs and lses must hold the same number"),
        ([zeros(1, 5, 2, 8), zeros(1, 5, 2, 4)], [zeros(1, 2, 5)] * 2, "bshd", r"outs\[1\] must have shape"),
        ([zeros(1, 5, 2, 8)], [zeros(1, 2, 5)], "bhsd", r"lses\[0\] must have shape \(1, 5, 2\)"),
        ([zeros(1, 5, 2, 8)], [zeros(1, 2, 5)], "thd", r"outs\[0\] must have 3 axes"),
        ([zeros(1, 5, 2, 8)], [zeros(1, 2, 5)], "hsd", "layout must be"),
    ],
)
def test_merge_attention(outs, lses, layout, message):
    with pytest.raises(ValueError, match=message):
        headway.merge_attention(outs, lses, layout=layout)
