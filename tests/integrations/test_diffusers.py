"""Small random diffusers models, against themselves before the switch."""

import copy
import pickle

import pytest
import torch

from tests.compat.harness import DEVICE, assert_close, ints, normal, watching

diffusers = pytest.importorskip("diffusers")
from diffusers import hooks  # noqa: E402
from diffusers.models import attention_processor  # noqa: E402
from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from headway.integrations.diffusers import disable, enable  # noqa: E402


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """Rounding to TF32 would make far more of a last bit than attention does."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(1, 4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes)
    inputs = normal(2, 9, 4), normal(2, 5, 8), normal(2, 8), normal(2), normal(9, 3), normal(5, 3)
    return model, inputs, {}


def masked_flux():
    model, inputs, _ = flux()
    return model, inputs, {"joint_attention_kwargs": {"attention_mask": normal(2, 14) > -0.5}}


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    model = diffusers.UNet2DConditionModel(**blocks, layers_per_block=1, cross_attention_dim=8, attention_head_dim=2)
    return model, (normal(2, 4, 4, 4), 3, normal(2, 5, 8)), {"encoder_attention_mask": ints([1] * 5, [1, 1, 0, 0, 0])}


def vae():
    """The middle of a VAE's encoder or decoder, with its one head of 512."""
    model = diffusers.models.unets.unet_2d_blocks.UNetMidBlock2D(512, None, attention_head_dim=512)
    model.resnets.requires_grad_(False)
    return model, (normal(1, 512, 3, 3),), {}


def small_vae():
    return diffusers.AutoencoderKL(block_out_channels=[32]), (normal(1, 3, 4, 4),), {}


def wan_vae_layer():
    """It has no processor."""
    return diffusers.models.autoencoders.autoencoder_kl_wan.WanAttentionBlock(16), (normal(1, 16, 2, 3, 3),), {}


def cosmos_vae_layer():
    """It has a processor, but no `set_processor`."""
    cosmos = diffusers.models.autoencoders.autoencoder_kl_cosmos
    layer = cosmos.CosmosCausalAttention(1, 16, processor=cosmos.CosmosSpatialAttentionProcessor2_0())
    return layer, (normal(1, 16, 2, 3, 3),), {}


def build(make):
    torch.manual_seed(0)
    model, inputs, options = make()

    def run(model):
        out = model(*inputs, **options)
        out = getattr(out, "sample", out)
        weights = [x for x in model.parameters() if x.requires_grad]
        return out, *torch.autograd.grad(out, weights, normal(*out.shape), allow_unused=True, materialize_grads=True)

    return model.to(DEVICE), run


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (flux, [(14, 14, 16)] * 2),
        (masked_flux, [(14, 14, 16)] * 2),
        (unet, [(16, 16, 16), (16, 5, 16)]),
        (vae, [(9, 9, 512)]),
        (small_vae, [(16, 16, 32)] * 2),
        (wan_vae_layer, [(9, 9, 16)]),
        (cosmos_vae_layer, [(9, 9, 16)]),
    ],
)
def test_one_call_switches_every_layer_and_another_undoes_it(make, shapes):
    model, run = build(make)
    names, expected = list(model.state_dict()), run(model)
    enable(model)
    enable(model)
    with watching() as calls:
        assert_close(run(model), expected, 1e-4)
        assert list(model.state_dict()) == names
        disable(model)
        assert_close(run(model), expected, 1e-4)
    seen = [
        (*(x.shape[2 if "layout" in c.kwargs else 1] for x in c.args[:2]), c.args[0].shape[3]) for c in calls.mock_calls
    ]
    assert seen == shapes


def test_heads_too_wide_for_headway_stay_with_pytorch():
    layer = diffusers.models.autoencoders.autoencoder_kl_wan.WanAttentionBlock(640).to(DEVICE)
    x, q = normal(1, 640, 1, 2, 2), normal(1, 3, 1, 640)
    expected = layer(x), dispatch_attention_fn(q, q, q, backend="native")
    enable(layer)
    with pytest.warns(UserWarning, match="heads of size 640") as warned:
        assert_close([layer(x), dispatch_attention_fn(q, q, q, backend="headway")], expected)
    assert sum("headway" in str(warning.message) for warning in warned) == 1


def test_an_additive_mask_is_added_even_at_its_minimum():
    q, mask = normal(1, 5, 1, 16), torch.zeros(1, 1, 5, 5, device=DEVICE)
    mask[:, :, :3] = torch.finfo(torch.float32).min
    with watching():
        assert_close([dispatch_attention_fn(q, q, q, mask, backend="headway")[0, 0]], [q[0].mean(0)])


@pytest.mark.parametrize("make", [flux, unet])
def test_copies_stay_switched_and_other_models_do_not(make):
    model, run = build(make)
    other = copy.deepcopy(model)
    enable(model)
    for candidate, count in [(other, 0), (copy.deepcopy(model), 2), (pickle.loads(pickle.dumps(model)), 2)]:
        with watching() as calls:
            run(candidate)
        assert calls.call_count == count


@pytest.mark.parametrize("make", [flux, unet])
def test_checkpointing(make):
    model, run = build(make)
    expected = run(model)
    enable(model)
    model.enable_gradient_checkpointing()
    with watching():
        assert_close(run(model), expected, 1e-4)


@pytest.mark.parametrize("kind", ["dispatcher", "processor"])
def test_compile_follows_the_switch(kind):
    graphs, x = [], normal(1, 5, 32)
    flux_attention = diffusers.models.transformers.transformer_flux.FluxAttention
    layer = (flux_attention if kind == "dispatcher" else attention_processor.Attention)(32, heads=2, dim_head=16)

    def keep(graph, _):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(layer.to(DEVICE), fullgraph=True, backend=keep)
    expected = compiled(x)
    enable(layer)
    assert_close([compiled(x)], [expected], 1e-4)
    assert ["headway.attention_forward" in code for code in graphs] == [False, True]


@pytest.mark.parametrize("way", ["enable first", "skip first", "compiled"])
@pytest.mark.parametrize("kind", ["dispatcher", "processor"])
def test_guidance_that_skips_the_scores(kind, way):
    """Self-attention then gives its values. Over keys of another length it attends as ever."""
    flux = diffusers.models.transformers.transformer_flux
    layer = (flux.FluxAttention if kind == "dispatcher" else attention_processor.Attention)(32, heads=2, dim_head=16)
    layer.is_cross_attention = False
    theirs, x, context = torch.nn.Module(), normal(1, 5, 32), normal(1, 3, 32, seed=1)
    theirs.blocks = torch.nn.ModuleList([layer.to(DEVICE)])
    ours, unskipped = copy.deepcopy(theirs), layer(x)

    def skip(model):
        options = {"skip_attention": False, "skip_ff": False, "skip_attention_scores": True}
        hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], "blocks", **options))

    skip(theirs)
    for step in (skip, enable) if way == "skip first" else (enable, skip):
        step(ours)
    assert not torch.allclose(layer(x), unskipped, atol=1e-2)
    if way == "compiled":
        torch.compiler.reset()
        whole = kind == "processor"  # under the guider's mode, PyTorch cannot trace Flux's `unflatten`
        assert_close([torch.compile(ours.blocks[0], backend="aot_eager", fullgraph=whole)(x)], [layer(x)])
        return
    with watching() as calls:
        assert_close([ours.blocks[0](x)], [layer(x)])
        if kind == "processor":
            assert_close([ours.blocks[0](x, context)], [layer(x, context)])
    assert calls.call_count == (kind == "processor")


def test_a_processor_that_needs_flex_attention_keeps_it():
    model, _ = build(flux)
    flex = diffusers.models.autoencoders.ltx2_diffusion_decoder.LTX2VideoVaeNeighborhoodAttnProcessor()
    model.transformer_blocks[0].attn.set_processor(flex)
    with pytest.warns(UserWarning, match="LTX2VideoVaeNeighborhoodAttnProcessor"):
        enable(model)
    assert flex._attention_backend == "flex"


def test_a_layer_that_a_wrapper_keeps_from_switching_is_named():
    def hook(layer):
        hooks.HookRegistry.check_if_exists_or_initialize(layer).register_hook(hooks.ModelHook(), "offload")

    def subclass(layer):
        layer.__class__ = type("Sharded", (type(layer),), {})

    layer, _ = build(wan_vae_layer)
    hook(layer)
    with pytest.raises(ValueError, match="WanAttentionBlock with hooks that were added before enable"):
        enable(layer)
    for wrap in (hook, subclass):
        layer, run = build(wan_vae_layer)
        enable(layer)
        wrap(layer)
        cls = type(layer)
        enable(layer)
        with pytest.warns(UserWarning, match="stay with headway.*WanAttentionBlock"):
            disable(layer)
        with watching() as calls:
            run(layer)
        assert type(layer) is cls and calls.call_count == 1


def test_a_pipeline():
    model = diffusers.UNet2DModel(
        4, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32]
    )
    pipeline = diffusers.DDIMPipeline(model, diffusers.DDIMScheduler()).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)

    def run():
        return torch.tensor(pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images)

    expected = run()
    enable(pipeline)
    with watching() as calls:
        assert_close([run()], [expected], 1e-3)
    assert calls.call_count == 2


def test_the_dispatcher_takes_it_by_name():
    q, k, v = normal(2, 5, 4, 16), normal(2, 7, 2, 16, seed=1), normal(2, 7, 2, 16, seed=2)
    options = {"is_causal": True, "scale": 0.4, "enable_gqa": True}
    with watching() as calls:
        results = [dispatch_attention_fn(q, k, v, **options, backend=name) for name in ("headway", "native")]
    assert_close(results[:1], results[1:], 1e-4)
    assert calls.call_count == 1
    with pytest.raises(NotImplementedError, match="return_lse"):
        dispatch_attention_fn(q, q, q, attention_kwargs={"return_lse": True}, backend="headway")
    with pytest.raises(NotImplementedError, match="parallel_config"):
        dispatch_attention_fn(q, q, q, backend="headway", parallel_config=diffusers.ParallelConfig())


def test_what_is_not_switched_is_named():
    model, _ = build(unet)
    model.mid_block.attentions[0].transformer_blocks[0].attn2.set_processor(attention_processor.AttnProcessor())
    with pytest.warns(UserWarning, match=r"AttnProcessor \(at mid_block.*attn2\)"):
        enable(model)
    model.set_attention_slice(1)
    with pytest.raises(ValueError, match="only SlicedAttnProcessor"):
        enable(model)
    with pytest.raises(TypeError, match="model must be"):
        enable("unet")
