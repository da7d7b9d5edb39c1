import functools
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch

from headway.dense import untaped
from headway.testing.accuracy import attention_standards
from tests.compiling import ROOT
from tests.integrations.jax.harness import assert_close, jax, normal, reference, with_gradients  # noqa: F401

# isort: split
import jax.numpy as jnp

from headway.integrations.jax import dot_product_attention

pytestmark = pytest.mark.usefixtures("reference")
Q, K, V, BIAS = normal((2, 7, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), (2, 4, 7, 9))
MASK = (BIAS > -0.5) | (np.arange(9) == 0)


def compare(call, *args):
    """`call(attention, *args)` under jit, with its gradients, beside JAX's own."""
    ours, theirs = (
        jax.jit(with_gradients(jax.tree_util.Partial(call, attention)))(*args)
        for attention in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)
    return ours


def test_the_signature_is_jaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.0},
        {"local_window_size": 2, "scale": np.float32(-0.3)},
        {"local_window_size": (3, 1), "query_seq_lengths": np.int32([7, 3])},
        {"is_causal": True, "query_seq_lengths": np.int32([5, 7]), "key_value_seq_lengths": np.int32([9, 4])},
        {"mask": MASK[0, 0], "is_causal": True},
    ],
    ids="+".join,
)
def test_options(options):
    compare(lambda f, *qkv: f(*qkv, **options), Q, K, V)


@pytest.mark.parametrize("bias", [BIAS, BIAS[0, :, :1], BIAS[:, :1]], ids=lambda x: str(x.shape))
def test_a_bias_has_a_gradient(bias):
    compare(lambda f, *args: f(*args, MASK), Q, K, V, bias)


def test_no_batch_axis_and_a_learned_scale():
    compare(lambda f, q, k, v, scale: f(q, k, v, scale=scale), Q[0], K[0], V[0], np.float32(0.4))


def test_the_residual_has_no_gradient():
    def call(f, *qkv):
        out, residual = f(*qkv, return_residual=True)
        return out + residual[..., None]

    compare(call, Q, K, V)


def test_a_constant_bias_gets_no_gradient_buffer():
    def loss(q, bias):
        return dot_product_attention(q, K, V, bias).sum()

    assert "dbias" not in str(jax.make_jaxpr(jax.grad(loss))(Q, BIAS))
    assert "dbias" in str(jax.make_jaxpr(jax.grad(loss, 1))(Q, BIAS))


@pytest.mark.parametrize(
    ("batch", "axes", "calls"),
    [(2, (0, 0, 0), 1), (2, (1, None, 0), 1), (1, (0, 0, None), 1), (2, (0, 0, None), 3), (2, (None, None, 0), 1)],
)
def test_vmap(batch, axes, calls, monkeypatch):
    """The axes are of q, of k and v, and of the bias. Gradients are taken both outside the map and inside it."""
    axes = (axes[0], axes[1], axes[1], axes[2])
    args = [
        x[:batch] if axis is None else np.stack([x[:batch], -x[:batch], x[:batch] / 2], axis)
        for x, axis in zip((Q, K, V, BIAS), axes, strict=True)
    ]

    def call(f, *args):
        return f(*args, MASK[0], key_value_seq_lengths=np.int32([6, 9])[:batch])

    seen, forward = [], untaped.forward
    monkeypatch.setattr(untaped, "forward", lambda *args, **kwargs: seen.append(forward(*args, **kwargs)))
    _, gradients = compare(lambda f, *args: jax.vmap(lambda *args: call(f, *args), axes)(*args), *args)
    assert len(seen) == calls
    _, each = jax.jit(jax.vmap(with_gradients(lambda *args: call(dot_product_attention, *args)), axes))(*args)
    gathered = [x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in zip(each, axes, strict=True)]
    assert_close(tuple(gathered), gradients)
    assert not np.allclose(each[3][0], each[3][1])


def test_nested_vmaps_in_a_checkpointed_scan():
    def call(f, q, k, v):
        pairs = jax.vmap(jax.vmap(f, (None, 0, 0)), (0, None, None))
        return jax.lax.scan(jax.checkpoint(lambda q, _: (pairs(q, k, v).mean(1), None)), q, length=2)[0]

    compare(call, Q, K, V)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_meets_the_accuracy_rule(dtype):
    arrays = [jnp.asarray(x, dtype) for x in normal((1, 70, 2, 32), (1, 70, 1, 32), (1, 70, 1, 32), (1, 70, 2, 32))]
    # The interpreter has no bf16. In fp16 it runs the portable kernels on XLA's buffers.
    backend = "triton" if dtype == "float16" else None
    out, pull_back = jax.vjp(lambda *x: dot_product_attention(*x, is_causal=True, implementation=backend), *arrays[:3])
    q, k, v, dout, *results = (torch.from_dlpack(x).transpose(1, 2) for x in (*arrays, out, *pull_back(arrays[3])))
    standards = attention_standards(q, k, v, lambda i, j: j <= i, dout=dout)
    for name, x in zip(("out", "dq", "dk", "dv"), results, strict=True):
        assert x.dtype == q.dtype and standards[name].judge(x).ok, name


@pytest.mark.parametrize(
    "options",
    [
        {"mask": MASK & (np.arange(7)[:, None] != 2)},
        {"mask": np.arange(9) > 2, "is_causal": True},
        {"key_value_seq_lengths": np.int32([0, 4]), "query_seq_lengths": np.int32([3, 7])},
        {"key_value_seq_lengths": np.int32([9, 2]), "local_window_size": 1},
    ],
    ids="+".join,
)
def test_a_row_that_sees_no_key_gives_the_mean_of_the_values(options):
    compare(lambda f, *qkv: f(*qkv, **options), Q, K, V)
    assert_close(
        *(f(Q, K, V, **options, return_residual=True) for f in (dot_product_attention, jax.nn.dot_product_attention))
    )


def test_rows_that_a_window_leaves_beyond_the_keys():
    compare(lambda f, *qkv: f(*qkv, local_window_size=(1, 0)), Q, K[:, :4], V[:, :4])


@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_bias_at_its_minimum_is_added(dtype, backend):
    bias = jnp.zeros((7, 9), dtype).at[:3].set(jnp.finfo(dtype).min).at[:, 5].set(jnp.finfo(dtype).min)
    ours = with_gradients(lambda *x: dot_product_attention(*x, bias, implementation=backend))(Q[:1], K[:1], V[:1])
    assert_close(ours, with_gradients(lambda *x: jax.nn.dot_product_attention(*x, bias))(Q[:1], K[:1], V[:1]))
    assert_close(ours[0][0, 0], V[0].mean(0).repeat(2, 0))


def test_nan_past_a_length_reaches_no_result():
    def call(*qkv):
        return dot_product_attention(*qkv, key_value_seq_lengths=np.int32([9, 4]))

    spoilt = [jnp.asarray(x).at[1, 4:].set(jnp.nan) for x in (K, V)]
    assert_close(with_gradients(call)(Q, *spoilt), with_gradients(call)(Q, K, V))


@pytest.mark.parametrize("part", [(Q[:0], K[:0], V[:0]), (Q[:, :0], K, V), (Q, K[:, :0], V[:, :0])])
def test_empty_arrays(part):
    assert_close(jax.jit(with_gradients(dot_product_attention))(*part), jax.tree.map(np.zeros_like, (part[0], part)))


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_batch_and_heads(how):
    kind = jax.sharding.AxisType.Auto if how == "auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    specs = (*[jax.P("data", None, "model", None)] * 3, jax.P(None, "model", None, None))
    args = (Q, K, V, BIAS[:1])
    call = dot_product_attention
    if how == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=specs[0])
    placed = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    compiled = jax.jit(with_gradients(call)).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(with_gradients(jax.nn.dot_product_attention))(*args))
    assert ("all-gather" in compiled.as_text()) == (how == "auto")


def test_sharded_values_fill_the_rows_that_see_no_key():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    call = with_gradients(lambda *qkv: dot_product_attention(*qkv, mask=np.arange(9) > 1, is_causal=True))
    with jax.set_mesh(mesh):
        sharded = jax.jit(call)(*jax.device_put((Q, K, V), jax.P("data", None, "model")))
    assert_close(sharded, jax.jit(call)(Q, K, V))


@pytest.mark.parametrize("spec", [("data",), (None, None, ("data", "model")), ("model", "data")])
def test_explicit_shards_that_fit_in_part(spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    q, call = Q[:, :6], with_gradients(lambda *qkv: dot_product_attention(*qkv, mask=np.arange(9) > 1, is_causal=True))
    with jax.set_mesh(mesh):
        sharded = jax.jit(call)(jax.device_put(q, jax.P(*spec)), K, V)
    assert_close(sharded, jax.jit(call)(q, K, V))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": Q[None]}, ValueError, "query must be"),
        ({"query": Q.astype(np.int32)}, TypeError, "query must have dtype"),
        ({"query": Q[:, :, :3]}, ValueError, "3 heads must be a multiple"),
        ({"key": K.astype(np.float16)}, TypeError, "key must have query's dtype"),
        ({"key": K[:1]}, ValueError, "key must have the batch axes"),
        ({"value": V[:, :8]}, ValueError, "value must have key's shape"),
        ({"value": V.repeat(33, -1)}, ValueError, "value must have a head size of 1 to 512"),
        ({"mask": BIAS}, TypeError, "mask must have dtype bool"),
        ({"bias": BIAS[:, :2]}, ValueError, "bias must broadcast"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": np.ones(2)}, TypeError, "scale must be a scalar"),
        ({"local_window_size": (2, -1)}, ValueError, "local_window_size must not be negative"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size must be an int"),
        ({"query_seq_lengths": np.int32([1])}, ValueError, "query_seq_lengths must have shape"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "key_value_seq_lengths must have dtype"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be None or"),
    ],
)
def test_bad_input_is_refused_while_tracing(change, error, words):
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda: dot_product_attention(**{"query": Q, "key": K, "value": V} | change))


def derivatives(attend):
    """By name, programs over q, k, v and a bias."""

    def function(q, k, v, bias):
        return attend(q, k, v, bias, MASK, is_causal=True)

    def forward(*args):
        return jax.jvp(function, args, jax.tree.map(jnp.cos, args))

    def mean_flow(*args):
        out, tangent = forward(*args)
        return jnp.square(out - jax.lax.stop_gradient(tangent)).sum()

    return {
        "jvp": forward,
        "jit": jax.jit(forward),
        "along v alone": lambda q, k, v, bias: jax.jvp(lambda x: function(q, k, x, bias), (v,), (k,)),
        "jacfwd": lambda q, k, v, bias: jax.jacfwd(lambda x: function(q * x[0], k, v, bias * x[1]))(jnp.ones(2)),
        "vmap": lambda q, *rest: jax.vmap(lambda x: forward(x, *rest))(jnp.stack([q, -q])),
        "linearize": lambda *args: jax.linearize(function, *args)[1](*args),
        "grad beside a stopped tangent": jax.grad(mean_flow, (0, 1, 2, 3)),
    }


@pytest.mark.parametrize("name", derivatives(None))
def test_forward_mode(name):
    ours, theirs = (derivatives(x)[name](Q, K, V, BIAS) for x in (dot_product_attention, jax.nn.dot_product_attention))
    assert_close(ours, theirs)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_mapped_tangent_of_a_shared_bias(batch):
    q, bias = normal((batch, 5, 2, 8), (1, 2, 5, 5))
    ours, theirs = (
        jax.jacfwd(functools.partial(attend, q, q, q))(bias)
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_second_derivatives_raise():
    def total(q):
        return dot_product_attention(q, K, V).sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda q: jax.jvp(total, (q,), (Q,))[1])(Q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.jvp(lambda q: jax.jvp(total, (q,), (Q,))[1], (Q,), (Q,))
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda q: jax.grad(total)(q).sum())(Q)


def test_headway_imports_no_framework_and_a_missing_one_is_named():
    script = (
        "import sys, headway, headway.integrations, headway.cli\n"
        "assert not {'jax', 'flax', 'transformers', 'diffusers'} & set(sys.modules)\n"
        "sys.modules['jax'] = None\n"
        "import headway.integrations.jax"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "src", capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith("needs JAX: pip install jax flax")
