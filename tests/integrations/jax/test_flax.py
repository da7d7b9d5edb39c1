import functools
import runpy

import numpy as np
import pytest

from tests.compiling import ROOT
from tests.integrations.jax.harness import assert_close, jax, normal, reference, with_gradients  # noqa: F401
from tests.test_docs import examples

pytest.importorskip("flax")

import jax.numpy as jnp
from flax import linen

from headway.integrations.jax import flax_attention

pytestmark = pytest.mark.usefixtures("reference")
X, MEMORY, Q, K = normal((2, 3, 6, 32), (2, 3, 9, 32), (2, 16, 2, 16), (2, 16, 2, 16))
KEY = jax.random.key(0)


@pytest.mark.parametrize("rate", [0.0, 0.6])
def test_linen_with_two_batch_axes_and_a_float_mask(rate):
    """Flax's default dropout has the very same pattern. At this rate it empties some rows."""
    mask = linen.make_attention_mask(np.ones((2, 1, 6)), np.arange(9) < np.array([9, 2])[:, None, None])
    ours, theirs = (
        linen.MultiHeadAttention(2, dropout_rate=rate, deterministic=False, attention_fn=f)
        for f in (flax_attention, linen.dot_product_attention)
    )
    weights = jax.jit(theirs.init)(KEY, X, MEMORY)
    results = [
        jax.jit(with_gradients(functools.partial(m.apply, mask=mask, rngs={"dropout": KEY})))(weights, X, MEMORY)
        for m in (ours, theirs)
    ]
    assert_close(*results)


@pytest.mark.parametrize("rate", [0.0, 0.4])
@pytest.mark.parametrize("hiding", ["mask", "bias"])
def test_rows_of_padding_are_flaxs(hiding, rate):
    real = np.arange(16) < np.array([16, 11])[:, None]
    seen = linen.make_attention_mask(real, real)
    options = {"mask": seen} if hiding == "mask" else {"bias": jnp.where(seen, 0, jnp.finfo(jnp.float32).min)}
    options |= {"dropout_rng": KEY, "dropout_rate": rate}
    ours, theirs = (
        jax.jit(with_gradients(functools.partial(f, **options)))(Q, K, -Q)
        for f in (flax_attention, linen.dot_product_attention)
    )
    if hiding == "bias" and rate:  # Flax differentiates scores that its bias has swallowed.
        ours, theirs = ((out, gradients[2]) for out, gradients in (ours, theirs))
    assert_close(ours, theirs)


@pytest.fixture
def nnx():
    """Flax 0.12.12's NNX reads a private name that JAX 0.12.2 lacks."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_pair(nnx, **options):
    return (
        nnx.MultiHeadAttention(4, 32, num_kv_heads=2, attention_fn=f, rngs=nnx.Rngs(0), **options)
        for f in (flax_attention, nnx.dot_product_attention)
    )


@pytest.mark.parametrize("deterministic", [True, False])
def test_nnx_with_grouped_heads_and_a_causal_mask(deterministic, nnx):
    @nnx.jit
    @nnx.value_and_grad
    def step(module):
        return jnp.sin(module(X[0], is_causal=True)).mean()

    assert_close(*map(step, nnx_pair(nnx, decode=False, dropout_rate=0.3, deterministic=deterministic)))


def test_nnx_decodes_from_its_cache(nnx):
    outs, step = [], nnx.jit(lambda module, x: module(x))
    for module in nnx_pair(nnx, decode=True):
        module.init_cache(X[0].shape)
        outs.append([step(module, X[0, :, i : i + 1]) for i in range(3)])
    assert_close(*outs)


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.float16}, {"force_fp32_for_softmax": True}], ids=str)
def test_dtypes_are_flaxs(options):
    arrays = [jax.ShapeDtypeStruct(Q.shape, jnp.bfloat16)] * 3
    ours, theirs = (
        jax.eval_shape(functools.partial(f, **options), *arrays) for f in (flax_attention, linen.dot_product_attention)
    )
    assert ours == theirs


def dropped(key, q, k, v):
    return flax_attention(q, k, v, dropout_rng=key, dropout_rate=0.25, broadcast_dropout=False)


# With these values, the output is the weights themselves.
EYE = np.broadcast_to(np.eye(16, dtype=np.float32)[:, None], K.shape)


def patterns(weights):
    """The distinct ones among the batch entries and heads."""
    return {x.tobytes() for x in np.moveaxis(np.asarray(weights) != 0, -2, -3).reshape(-1, 16, 16)}


def test_the_kernels_dropout_has_the_gradient_of_its_own_pattern():
    kept = np.asarray(dropped(KEY, Q, K, EYE)) != 0
    assert 0.7 < kept.mean() < 0.8 and len(patterns(kept)) == 4

    def definition(q, k, v):
        return jnp.einsum("bqhk,bkhd->bqhd", jax.nn.dot_product_attention(q, k, EYE) * kept / 0.75, v)

    assert_close(*(jax.jit(with_gradients(f))(Q, K, -K) for f in (functools.partial(dropped, KEY), definition)))


def test_dropout_under_vmap_follows_the_keys():
    keys = jax.random.split(KEY)
    each = jax.vmap(dropped, (0, None, None, None))(keys, Q, K, EYE)
    assert_close(each, jnp.stack([dropped(key, Q, K, EYE) for key in keys]))
    assert len(patterns(each)) == 8
    assert len(patterns(jax.vmap(dropped, (None, 0, None, None))(KEY, np.stack([Q, -Q]), K, EYE))) == 4


def test_dropout_differs_between_shards():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        weights = jax.jit(dropped)(KEY, jax.device_put(Q, jax.P("data", None, "model")), K, EYE)
    assert len(patterns(weights)) == 4


@pytest.mark.parametrize(
    ("fields", "call", "words"),
    [
        ({}, {"sow_weights": True}, "sow_weights"),
        ({"qk_attn_weights_einsum_cls": lambda: jnp.einsum}, {}, "qk_attn_weights_einsum"),
        ({"precision": "TF32_TF32_F32"}, {}, "precision must be"),
        ({"dropout_rate": 1.0, "deterministic": False}, {}, "dropout_rate must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, call, words):
    module = linen.MultiHeadAttention(2, attention_fn=flax_attention, **fields)
    with pytest.raises((NotImplementedError, ValueError), match=words):
        jax.eval_shape(lambda: module.init(KEY, X, **call))


def test_dropout_needs_a_key():
    with pytest.raises(ValueError, match="dropout_rng is required"):
        flax_attention(Q, K, K, dropout_rate=0.1)


def test_the_manuals_examples_run(nnx):
    names = {}
    for block in examples("docs/jax.md"):
        exec(block, names)
    assert names["dq"].any() and names["y"].shape == names["x"].shape


def test_the_example_learns(nnx):
    losses = runpy.run_path(str(ROOT / "examples/flax_training.py"))["main"](steps=20)
    assert losses[-1] < 0.9 * losses[0]
