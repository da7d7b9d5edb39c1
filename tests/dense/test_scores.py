"""Bias, softcap, ALiBi, sinks, fp8 and wide heads, alone and together, against float64."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import headway
from headway.check import jobs
from headway.check.dice import calls_for
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    check,
    differentiate,
    draw,
    every_backend,
    every_kernel,
    ints,
    learned_of,
    on_hopper,
    run,
    standards_for,
    verdicts,
)

not_hopper = pytest.mark.parametrize("backend", ["triton", "reference"])


def normal(*shape, dtype=torch.float32, seed=2):
    return torch.randn(shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(seed)).to(dtype)


@every_backend
@pytest.mark.parametrize("shape", [(2, 2, 70, 80), (1, 2, 70, 80), (2, 1, 1, 80), (70, 1), ()], ids=str)
def test_bias_and_its_gradient(backend, shape):
    dlse = normal(2, 2, 70, seed=3)  # without which a bias that is the same along a row has no gradient
    check(backend, *draw(2, 70, 80, kv_heads=1, dim=16), dlse, bias=normal(*shape, dtype=HALF), causal=True)


@every_backend
def test_bias_is_read_through_its_strides(backend):
    problem = draw(1, 20, 40, dim=16)
    for bias in (normal(2, 40, 20).mT, normal(20, 41)[:, 1:], normal(40).expand(2, 20, 40)):
        check(backend, *problem, bias=bias)


@every_backend
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_padding_by_bias(backend, dtype):
    bias = normal(140, 140, dtype=dtype)
    bias[:3], bias[:, :130:2], bias[70:, :128] = torch.finfo(dtype).min, -torch.inf, torch.finfo(dtype).min
    results = check(backend, *draw(1, 140, heads=1, dim=16), bias=bias)
    assert (results["lse"][..., :3] == -torch.inf).all() and not results["out"][:, :3].any()
    assert not results["dbias"][bias <= torch.finfo(dtype).min].any()


@every_backend
def test_nothing_past_a_length_reaches_the_gradients_of_bias_and_sinks(backend):
    (q, k, v, dout), bias = draw(1, 40, dim=16), normal(40, 40)
    options = {"q_lengths": ints(30), "kv_lengths": ints(20), "sinks": normal(2)}
    clean = check(backend, q, k, v, dout, bias=bias, **options)
    q[:, 30:] = dout[:, 30:] = k[:, 20:] = v[:, 20:] = bias[30:] = bias[:, 20:] = torch.nan
    for name, x in run(backend, q, k, v, dout, bias=bias, **options).items():
        assert torch.equal(x, clean[name]), name


@not_hopper
@pytest.mark.parametrize("softcap", [0.5, 30, 1e5])
def test_softcap_in_float32(backend, softcap):
    check(backend, *draw(1, 30, heads=1, dim=16, dtype=torch.float32), softcap=softcap, scale=1.0)


@every_backend
@pytest.mark.parametrize("q_offset", [None, -9, "tensor"])
def test_alibi(backend, q_offset):
    slopes, q_offset = (normal(2, 2), ints(100, 3)) if q_offset == "tensor" else (normal(2, dtype=HALF), q_offset)
    check(backend, *draw(2, 40, 140, dim=16), alibi_slopes=slopes.abs() / 8, q_offset=q_offset)


@every_backend
def test_sinks(backend):
    sinks, problem = torch.tensor([3.0, -torch.inf, -200.0, 200.0], device=DEVICE), draw(2, 30, 20, heads=4, dim=16)
    results = check(backend, *problem, normal(2, 4, 30), sinks=sinks, causal=True)
    assert (results["lse"][..., :10] == sinks[:, None]).all() and not results["out"][:, :10].any()
    assert (run(backend, *draw(2, 30, 0, heads=4, dim=16), sinks=sinks)["lse"] == sinks[:, None]).all()


@every_backend
def test_merged_calls_of_which_one_has_the_sinks(backend):
    def halves(q, k, v, sinks):
        first = headway.attention(q, k[:, :9], v[:, :9], sinks=sinks, return_lse=True, backend=backend)
        second = headway.attention(q, k[:, 9:], v[:, 9:], return_lse=True, backend=backend)
        return headway.merge_attention(*zip(first, second, strict=True))

    problem, sinks = draw(1, 30, dim=16), normal(2) + 2
    assert_accurate(differentiate(halves, *problem, sinks=sinks), *problem, sinks=sinks)


def test_float64_passes_gradcheck():
    tensors = [*draw(2, 3, 4, kv_heads=1, dim=2, dtype=torch.float64)[:3], normal(2, 1, 4).double(), normal(2).double()]
    options = {"softcap": 1.5, "alibi_slopes": normal(2), "dropout": 0.3, "dropout_seed": ints(5, dtype=torch.int64)}

    def call(q, k, v, bias, sinks):
        return headway.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, backend="reference", **options)

    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in tensors])


def test_the_rule_fails_each_option_that_is_left_out():
    problem, options = draw(1, 30, dim=16, dtype=torch.float16), {"bias": normal(30) / 8, "softcap": 5.0}
    options |= {"sinks": normal(2), "alibi_slopes": ints(1, -1) / 100}
    options |= {"dropout": 0.1, "dropout_seed": ints(1, dtype=torch.int64)}
    for name in options.keys() - {"dropout_seed"}:
        results = run("reference", *problem, **{key: x for key, x in options.items() if key != name})
        assert not any(verdicts(results, *problem, **options)[result].ok for result in ("out", "dq", "dv")), name


@every_backend
@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (320, 40)])
def test_wide_heads(backend, dim, v_dim):
    check(backend, *draw(1, 300 if GPU else 40, heads=1, dim=dim, v_dim=v_dim), causal=True)


@every_backend
@pytest.mark.parametrize("dim", [32, 128, 256])
def test_every_option_in_each_shape_of_kernel(backend, dim):
    dtype = HALF if backend == "triton" else torch.bfloat16
    problem, ids = draw(1, 150, heads=2, kv_heads=1, dim=dim, dtype=dtype), (normal(1, 150) > 2.2).cumsum(1)
    options = {"softcap": 9.0, "sinks": normal(2), "causal": True, "mask": ids[0, :, None] == ids[0]}
    if dim == 128:  # these leave the softmax anchored
        results = run(backend, *problem, **options | {"mask": headway.Mask.from_segments(ids, ids)})
        assert_accurate(results, *problem, **options)
    options |= {"bias": normal(150), "alibi_slopes": normal(2) / 99, "dropout_seed": ints(1, dtype=torch.int64)}
    check(backend, *problem, normal(1, 2, 150), dropout=0.2, **options)


@not_hopper
def test_output_in_float32(backend):
    q, k, v, dout = draw(1, 30, dim=16)
    assert check(backend, q, k, v, dout.float(), out_dtype=torch.float32)["out"].dtype == torch.float32


@not_hopper
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8(backend, dtype):
    q, k, v = ((x.float() * 30).to(dtype) for x in draw(2, 30, 140, heads=4, kv_heads=2, dim=40)[:3])
    descales = {"q_descale": normal(2, 2) / 30, "k_descale": normal(1) / 30, "v_descale": normal(2, 1, seed=3)}
    transposed = v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    for values, options in ((v, descales), (transposed, {"scale": 1e-4, "out_dtype": torch.float16, "causal": True})):
        out, lse = headway.attention(q, k, values, return_lse=True, backend=backend, **options)
        assert out.dtype == options.get("out_dtype", torch.bfloat16)
        assert_accurate({"out": out, "lse": lse}, q, k, v, None, **options)
    with pytest.raises(NotImplementedError, match="no backward for fp8"):
        headway.attention(q.requires_grad_(), k, v, backend=backend)
    with pytest.raises(NotImplementedError, match="no backward for fp8"):
        headway.functional.backward(out, q, k, v, out, lse)


@on_hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(32, 32), (128, 72), (256, 256)])
@pytest.mark.parametrize("parts", [1, 2])
def test_the_pair_of_hopper_backward_kernels(backend, dim, v_dim, parts):
    problem = draw(2, 200, 330, kv_heads=1, dim=dim, v_dim=v_dim)
    options = {"window": (150, 20), "q_offset": 90, "q_lengths": ints(200, 70), "kv_lengths": ints(301, 330)}
    pair = headway.explain(*problem[:3], backend=backend, deterministic=True).backward
    assert [x.kernel for x in pair] == ["hopper_dkdv", "hopper_dq"]
    results = run(backend, *problem, plan="+".join(x._replace(splits=parts).name for x in pair), **options)
    assert_accurate(results, *problem, **options)


@on_hopper
@pytest.mark.parametrize(("dim", "shape"), [(64, (1, 4)), (128, (3, 1)), (32, ())])
def test_a_bias_that_comes_in_tiles(backend, dim, shape):
    """It is NaN wherever no sequence sees it, and hides some keys and all of one row."""
    problem = draw(3, 200, 328, heads=4, kv_heads=2, dim=dim, dtype=torch.bfloat16)
    bias = normal(*shape, 200, 328, dtype=torch.bfloat16)
    bias[..., 7, :] = bias[..., 100:140:3] = torch.finfo(bias.dtype).min
    options = {"q_lengths": ints(150, 0, 190), "kv_lengths": ints(300, 9, 131), "causal": True, "q_offset": 100}
    if dim == 32:
        options["mask"] = normal(200, 328) > -1
    given = bias.clone()
    given[..., 190:, :] = given[..., 300:] = torch.nan
    assert headway.explain(*problem[:3], bias=given, backend=backend).bias_backward.kernel == "hopper_dbias"
    assert_accurate(run(backend, *problem, bias=given, **options), *problem, bias=bias, **options)


@every_kernel
@pytest.mark.parametrize(("shape", "packed"), [((2, 9, 9), False), ((9,), False), ((9, 9), True)])
def test_a_small_bias_under_a_large_batch_is_summed_in_splits(backend, shape, packed):
    batch, bias = 4000 if GPU else 19, normal(*shape)
    problem, lengths = draw(batch, 9, dim=16), ints(*(9 - i % 5 for i in range(batch)))
    assert headway.explain(*problem[:3], bias=bias, backend=backend).bias_backward.splits > 1

    def attend(*qkv, bias):
        options = {"bias": bias, "kv_lengths": lengths, "return_lse": True, "backend": backend}
        if not packed:
            return headway.attention(*qkv, **options)
        bounds = ints(*range(0, 9 * batch + 1, 9))
        out, lse = headway.attention_varlen(*(x.flatten(0, 1) for x in qkv), bounds, bounds, **options)
        return out.unflatten(0, (batch, 9)), lse.unflatten(1, (batch, 9)).transpose(0, 1)

    assert_accurate(differentiate(attend, *problem, bias=bias), *problem, bias=bias, kv_lengths=lengths)


@every_backend
def test_deterministic_gradients_repeat(backend):
    problem = draw(2, 2000, heads=4, kv_heads=2) if GPU else draw(1, 30, kv_heads=1, dim=16)
    options = {"deterministic": True, "causal": True, "bias": normal(problem[0].shape[1])}
    first, second = check(backend, *problem, **options), run(backend, *problem, **options)
    assert all(torch.equal(x, second[name]) for name, x in first.items())


@every_backend
def test_functional_fills_the_learned_gradients(backend):
    (q, k, v, dout), options = draw(1, 20, 30, dim=16), {"bias": normal(20, 30), "sinks": normal(2)}
    out, lse = headway.functional.forward(q, k, v, backend=backend, **options)
    room = {"dbias": torch.empty(30, 20, device=DEVICE).T, "dsinks": torch.empty(2, device=DEVICE)}
    headway.functional.backward(dout, q, k, v, out, lse, backend=backend, **room, **options)
    assert_accurate(room, q, k, v, dout, **options)


def draw_options(data, batch, heads, q_len, kv_len):
    """Options, and those of them that the accuracy rule takes in another form."""

    def shape():
        return [n if data.draw(st.booleans()) else 1 for n in (batch, heads, q_len, kv_len)]

    kinds = ("bias", "softcap", "alibi_slopes", "sinks", "dropout", "causal", "window", "kv_lengths", "deterministic")
    chosen = [kind for kind in kinds if data.draw(st.booleans())]
    values = {"bias": normal(*shape()), "softcap": 3.0, "alibi_slopes": normal(batch, heads).abs() / 16}
    values |= {"sinks": normal(heads), "dropout": 0.25, "causal": True, "window": (50, 20), "deterministic": True}
    values["kv_lengths"] = ints(*(data.draw(st.integers(0, kv_len)) for _ in range(batch)))
    options = {name: values[name] for name in chosen}
    if "dropout" in options:
        options["dropout_seed"] = ints(data.draw(st.integers(-(2**63), 2**63 - 1)), dtype=torch.int64)
    if options.keys() & {"alibi_slopes", "causal", "window"}:
        options["q_offset"] = data.draw(st.integers(-5, kv_len))
    kind = data.draw(st.sampled_from(["bools", "segments", None]))
    if kind == "bools":
        options["mask"] = normal(*shape(), seed=4) < 1
    if kind == "segments":
        q_ids, kv_ids = ((normal(batch, n, seed=n) > 2).cumsum(1) for n in (q_len, kv_len))
        truth = {"mask": (q_ids[..., None] == kv_ids[:, None])[:, None]}
        return options | {"mask": headway.Mask.from_segments(q_ids, kv_ids)}, truth
    return options, {}


def assert_accurate_over_calls(judge, options):
    """A bias of a few numbers needs several calls, as in `headway check`: one baseline's error can be small by luck."""
    calls = calls_for(options["bias"].numel()) if "bias" in options else [0]
    failed = {name: verdict for name, verdict in jobs.together(map(judge, calls)).items() if not verdict.ok}
    assert not failed, failed


def together(examples):
    """Shrinking would take the interpreter many minutes."""
    return settings(
        max_examples=examples,
        phases=[Phase.generate],
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )


@every_backend
@together(10 if GPU else 6)
@given(data=st.data())
def test_padded_options_together(backend, data):
    batch, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    q_len, kv_len = (data.draw(st.integers(1, 600 if GPU else 100)) for _ in range(2))
    options, truth = draw_options(data, batch, group, q_len, kv_len)

    def judge(seed):
        problem = (*draw(batch, q_len, kv_len, group, 1, 64 if GPU else 16, seed=seed), normal(batch, group, q_len))
        return verdicts(run(backend, *problem, **options), *problem, **options | truth)

    assert_accurate_over_calls(judge, options)


@every_backend
@together(8 if GPU else 6)
@given(data=st.data())
def test_packed_options_together(backend, data):
    """Against the padded call of the same sequences, which has the same indices into masks, biases and dropout."""
    q_len, kv_len = (data.draw(st.integers(2, 400 if GPU else 70)) for _ in range(2))
    sizes = [[data.draw(st.integers(0, n)) for _ in range(2)] for n in (q_len, kv_len)]
    options, truth = draw_options(data, 2, 2, q_len, kv_len)
    real_q, real_k = (
        torch.arange(n, device=DEVICE) < ints(*own)[:, None] for n, own in zip((q_len, kv_len), sizes, strict=True)
    )
    cu, dlse = [ints(0, *itertools.accumulate(own)) for own in sizes], normal(2, q_len, 2) * real_q[..., None]
    lengths = {"q_lengths": cu[0].diff(), "kv_lengths": cu[1].diff().minimum(options.get("kv_lengths", cu[1][-1]))}

    def call(*qkv, **learned):
        return headway.attention_varlen(*qkv, *cu, return_lse=True, backend=backend, **options | learned)

    def judge(seed):
        q, k, v, dout = draw(2, q_len, kv_len, 2, 1, 64 if GPU else 16, seed=seed)
        packed = (q[real_q], k[real_k], v[real_k], dout[real_q], dlse[real_q].T)
        results = differentiate(call, *packed, **learned_of(options))
        results["lse"] = results["lse"].T
        standards = standards_for(q, k, v, dout, dlse.mT, **options | truth | lengths)
        for name in standards.keys() - {"dbias", "dsinks"}:
            standards[name].truth = standards[name].truth.transpose(1, 2)[real_k if name in ("dk", "dv") else real_q]
        return {name: standard.judge(results[name]) for name, standard in standards.items()}

    assert_accurate_over_calls(judge, options)


@every_backend
def test_what_a_packed_bias_does_not_cover_is_hidden(backend):
    (q, k, v, _), bias, cu = draw(1, 30, dim=16), normal(10, 20), ints(0, 30)
    out = headway.attention_varlen(q[0], k[0], v[0], cu, cu, bias=bias, backend=backend)[None]
    assert_accurate({"out": out[:, :10]}, q[:, :10], k[:, :20], v[:, :20], None, bias=bias)
    assert not out[:, 10:].any()
