"""The drop-in and the patch, against PyTorch's own function in float64."""

import contextlib
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import CausalBias, CausalVariant, causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.utils.checkpoint import checkpoint

from headway.compat.sdpa import patch
from headway.compat.sdpa import scaled_dot_product_attention as sdpa
from tests.compat.harness import DEVICE, assert_close, normal, watching, with_gradients


def inputs(q=(2, 4), k=None, v=None, q_len=5, kv_len=7):
    k = q if k is None else k
    return normal(*q, q_len, 16), normal(*k, kv_len, 16, seed=1), normal(*(k if v is None else v), kv_len, 8, seed=2)


def check(*tensors, **options):
    truths = with_gradients(partial(pytorch_sdpa, **options), *tensors, dtype=torch.float64)
    assert_close(with_gradients(partial(sdpa, **options), *tensors), truths)


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 2)],
        [(2, 1, 2)],
        [(2, 1, 2, 1)],
        [(2, 2), (1, 2)],
        [(2, 2), (2, 1)],
        [(2, 1), (2, 2)],
        [(2, 2), (), (2,)],
        [(2,), (2, 1, 1), (2, 2)],
        [(0, 2)],
        [(2, 0)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading):
    check(*inputs(*leading))


@pytest.mark.parametrize("leading", [[(1, 4), (1, 2)], [(4,), (2,)], [(1, 6), (1, 2), (1, 3)]], ids=str)
def test_grouped_heads(leading):
    check(*inputs(*leading), enable_gqa=True, scale=0.4)
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa(*inputs(*leading))


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 6), (4, 6), (6, 4)])
def test_causal_is_top_left(q_len, kv_len):
    check(*inputs((1, 2), q_len=q_len, kv_len=kv_len), is_causal=True)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (5, 7)),
        ((2,), (2, 1, 7)),
        ((2, 2), (2, 5, 7)),
        ((2, 2), (2, 1, 1, 7)),
        ((2, 2, 1), (2, 1, 5, 7)),
        ((2, 2, 1), (2, 1, 1, 1, 7)),
        ((2, 1, 2), (1, 1, 2, 5, 7)),
    ],
    ids=str,
)
def test_masks_broadcast(leading, shape, kind):
    values = normal(*shape, seed=3)
    check(*inputs(leading), values > -0.5 if kind == "bool" else values.masked_fill(values < -0.5, -torch.inf))


def test_a_mask_and_is_causal_both_hold():
    seen, tensors = normal(5, 7) > -0.5, inputs((1, 1))
    assert_close([sdpa(*tensors, seen, is_causal=True)], [pytorch_sdpa(*tensors, seen.tril())])


class OwnBias(CausalBias):
    pass


@pytest.mark.parametrize(
    ("make", "diagonal"),
    [(causal_upper_left, 0), (causal_lower_right, 2), (partial(OwnBias, CausalVariant.UPPER_LEFT), 0)],
)
def test_causal_bias(make, diagonal):
    tensors, seen = inputs((1, 1)), torch.ones(5, 7, dtype=torch.bool, device=DEVICE).tril(diagonal)
    assert_close([sdpa(*tensors, make(5, 7))], [pytorch_sdpa(*tensors, seen)])
    with pytest.raises(ValueError, match="attn_mask was made for"):
        sdpa(*tensors, make(5, 6))


def test_a_parameter_as_the_mask_compiles_whole():
    tensors = (*inputs((1, 1)), nn.Parameter(normal(5, 7)))
    assert_close([torch.compile(sdpa, fullgraph=True, backend="aot_eager")(*tensors)], [pytorch_sdpa(*tensors)])


def test_a_row_that_sees_no_key_is_zero():
    bias = torch.zeros(5, 7, device=DEVICE)
    bias[2] = -torch.inf
    results = with_gradients(sdpa, *inputs((1, 1)), bias)
    assert all(x.isfinite().all() for x in results) and not results[0][0, 0, 2].any() and results[0][0, 0, 1].all()


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_of_the_minimum_are_a_mean_of_the_values(transposed):
    q, k, v = inputs((1, 2))
    q, bias = q.transpose(1, 2).contiguous().transpose(1, 2) if transposed else q, normal(5, 7)
    bias[:3] = bias[:, 5:] = torch.finfo(bias.dtype).min
    check(q, k, v, bias)
    assert_close([sdpa(q, k, v, bias)[:, :, 0]], [v.mean(2)])


def test_autocast_rounds_the_mask_as_pytorchs_does():
    bias = torch.zeros(5, 7, device=DEVICE)
    bias[2] = torch.finfo(bias.dtype).min  # which is -inf in 16 bits
    with torch.autocast(DEVICE, torch.bfloat16), watching():
        assert not sdpa(*inputs(), bias)[:, :, 2].any()


@pytest.mark.parametrize("kind", ["changed", "inference", "additive inference"])
def test_masks_that_autograd_could_not_keep(kind):
    with torch.inference_mode(kind != "changed"):
        mask = (normal(1, 7) if "additive" in kind else normal(1, 7) > -0.5).expand(5, 7)
    truths = with_gradients(partial(pytorch_sdpa, attn_mask=mask.clone()), *inputs((1, 1)))

    def run(*qkv):
        out = sdpa(*qkv, mask)
        if kind == "changed":
            mask[0].logical_not_()
        return out

    assert_close(with_gradients(run, *inputs((1, 1))), truths)


def test_tensors_as_numbers():
    check(*inputs((1, 1)), scale=torch.tensor(0.3), dropout_p=torch.tensor(0.0))
    assert not sdpa(*inputs((1, 1)), dropout_p=torch.tensor(1.0)).any()
    with pytest.raises(TypeError, match="scale must be a float"):
        sdpa(*inputs(), scale=torch.ones((), requires_grad=True))


def test_dropout():
    q = torch.zeros(1, 1, 32, 32, device=DEVICE)
    weights = sdpa(q, q, torch.eye(32, device=DEVICE)[None, None], dropout_p=0.25)
    assert 0.18 < (weights == 0).float().mean() < 0.32
    assert torch.allclose(weights[weights != 0], torch.tensor(1 / 32 / 0.75, device=DEVICE), rtol=0.01)
    assert not any(x.any() for x in with_gradients(partial(sdpa, dropout_p=1.0), *inputs((1, 1))))


def test_the_output_is_laid_out_as_the_query_is():
    x = normal(2, 5, 2, 16).transpose(1, 2)
    check(x, x, x, is_causal=True)
    assert sdpa(x, x, x).transpose(1, 2).is_contiguous() and sdpa(x.contiguous(), x, x).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(dtype):
    tensors = [x.to(dtype) for x in (*inputs(), normal(5, 7))]
    with torch.autocast(DEVICE, torch.bfloat16), watching():
        out, expected = sdpa(*tensors), pytorch_sdpa(*tensors)
    assert out.dtype == expected.dtype == torch.bfloat16
    assert_close([out], [expected], 2**-6)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"query": normal(16)}, ValueError, "at least 2 axes"),
        ({"key": normal(3, 4, 7, 16)}, ValueError, "leading axes that broadcast"),
        ({"key": normal(2, 3, 7, 16), "enable_gqa": True}, ValueError, "a multiple of key's"),
        ({"attn_mask": normal(5, 6)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": normal(1, 1, 1, 5, 7)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": normal(5, 7).long()}, TypeError, "attn_mask must be bool or floating"),
        ({"attn_mask": [[True]]}, TypeError, "attn_mask must be a tensor"),
        ({"attn_mask": causal_upper_left(5, 7), "is_causal": True}, ValueError, "is_causal must be False"),
        ({"attn_mask": normal(5, 7).double()}, TypeError, "^attn_mask must have dtype torch.float32"),
        ({"attn_mask": normal(5, 7).bool().to("meta")}, ValueError, "^attn_mask must be on device"),
        ({"key": normal(2, 4, 7, 16).half()}, TypeError, "^key must have dtype"),
        ({"value": normal(2, 4, 6, 16)}, ValueError, "^value must have shape"),
        ({"is_causal": 1}, TypeError, "^is_causal must be a bool"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a float"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p"),
        ({"value": torch.nested.nested_tensor([normal(3, 8)], layout=torch.jagged)}, NotImplementedError, "nested"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=words):
        sdpa(**dict(zip(("query", "key", "value"), inputs(), strict=True)) | change)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_patch_reaches_a_name_imported_before_it(mode):
    with mode(), watching() as calls:
        tensors, options = inputs((2, 4), (2, 2)), {"is_causal": True, "scale": 0.3, "enable_gqa": True}
        with patch():
            out = pytorch_sdpa(*tensors, **options)
        assert_close([out], [pytorch_sdpa(*tensors, **options)])
    assert calls.call_count == 1


def test_the_patch_nests_and_ends_after_an_error():
    tensors = inputs()
    with watching() as calls:
        with pytest.raises(ZeroDivisionError), patch():
            with patch():
                pytorch_sdpa(*tensors)
            thread = threading.Thread(target=pytorch_sdpa, args=tensors)
            thread.start()
            thread.join()
            raise ZeroDivisionError
        pytorch_sdpa(*tensors)
    assert calls.call_count == 2


def test_checkpointing_repeats_the_patched_call():
    with patch(), watching() as calls:
        results = with_gradients(partial(checkpoint, pytorch_sdpa, use_reentrant=False), *inputs())
    assert calls.call_count == 2
    assert_close(results, with_gradients(pytorch_sdpa, *inputs(), dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_own_layers(training):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True, device=DEVICE)
    encoder = nn.TransformerEncoder(layer, 2).train(training)
    attention = layer.train(training).self_attn
    x, padded = normal(2, 6, 32), torch.arange(6, device=DEVICE) >= torch.tensor([[6], [4]], device=DEVICE)
    future = torch.ones(6, 6, dtype=torch.bool, device=DEVICE).triu(1)
    runs = [
        (1, lambda x: attention(x, x, x, need_weights=False)[0]),
        (1, lambda x: attention(x, x, x, padded, need_weights=False, attn_mask=future)[0]),
        (0, lambda x: attention(x, x, x)[1]),
        (1, lambda x: layer(x, future, is_causal=True)),
        (1, lambda x: layer(x, src_key_padding_mask=padded)),
        (2, encoder),
        (2 * training, lambda x: encoder(x, src_key_padding_mask=padded)),
    ]
    for count, run in runs:
        with torch.set_grad_enabled(training):
            expected = with_gradients(run, x) if training else [run(x)]
            with patch(), watching() as calls:
                assert_close(with_gradients(run, x) if training else [run(x)], expected)
        assert calls.call_count == count


def compiled(function):
    """A fresh compilation, and the list that gets the code of its forward and backward graphs."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    graphs = []
    return torch.compile(lambda *x: function(*x), fullgraph=True, backend=aot_autograd(fw_compiler=keep)), graphs


def test_compile():
    tensors, (run, graphs) = (*inputs((1, 1, 2)), normal(5, 7)), compiled(sdpa)
    assert_close(with_gradients(run, *tensors), with_gradients(pytorch_sdpa, *tensors, dtype=torch.float64))
    assert "headway.attention_forward" in graphs[0] and "headway.attention_backward" in graphs[1]


def test_each_compilation_follows_the_patch():
    tensors = inputs((1, 1))
    truths = with_gradients(pytorch_sdpa, *tensors, dtype=torch.float64)
    for patched in (False, True, False):
        run, graphs = compiled(pytorch_sdpa)
        with patch() if patched else contextlib.nullcontext():
            assert_close(with_gradients(run, *tensors), truths)
        assert ["headway.attention" in code for code in graphs] == [patched] * 2
