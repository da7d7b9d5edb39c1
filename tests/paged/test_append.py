"""`append_kv` writes just its slots, with the bits that PyTorch's own conversion gives."""

import pytest
import torch

import headway
from headway.decode.paged.append import launch_for
from headway.runtime.build import build
from tests.compiling import TRITONS, compile_all
from tests.dense.harness import DEVICE, GPU, HALF
from tests.paged.harness import BACKENDS, E4M3, FP8, ints, normal
from tests.paged.test_plans import meta

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("heads", "dim", "v_dim", "dtype"), [(3, 32, 32, HALF), (5, 300, 7, torch.float32)])
def test_it_writes_its_slots_and_nothing_else(backend, layout, heads, dim, v_dim, dtype):
    """The caches are halves of one tensor, k has its columns apart, and v is a slice."""
    cache = normal(4, 5, heads, dim + v_dim, dtype=dtype)
    k, v = normal(dim, heads, 6, dtype=dtype, seed=1).permute(2, 1, 0), normal(6, heads, 9 + v_dim, seed=2).to(dtype)
    slots, expected = ints([[19, 0], [-1, 0], [0, 0], [7, 0], [-(2**31), 0], [5, 0]])[:, 0], cache.clone()
    for token in (0, 2, 3, 5):
        expected.flatten(0, 1)[slots[token]] = torch.cat([k[token], v[token, :, 9:]], -1)
    caches = (cache if layout == "bshd" else cache.transpose(1, 2)).split([dim, v_dim], -1)
    assert headway.append_kv(*caches, k, v[..., 9:], slots, layout=layout, backend=backend) is None
    assert torch.equal(cache, expected)


@every_backend
@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("descale", [None, [0.37], [[1e-3, 64.0]]])
def test_every_float16_is_rounded_to_nearest_and_saturates(backend, dtype, descale):
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(64, 2, 512)
    descale = descale and torch.tensor(descale, device=DEVICE)
    k_cache, v_cache = torch.zeros(2, 8, 8, 2, 512, device=DEVICE).to(dtype)
    slots, largest = torch.arange(64, device=DEVICE), torch.finfo(dtype).max
    headway.append_kv(k_cache, v_cache, every, every, slots, k_descale=descale, backend=backend)
    for cache, factor in ((k_cache, 1 if descale is None else descale.view(-1, 1)), (v_cache, 1)):
        expected = (every.float() / factor).clamp(-largest, largest).to(dtype)
        torch.testing.assert_close(cache.flatten(0, 1).float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@every_backend
def test_zeros_over_a_descale_of_zero_are_zeros(backend):
    cache, zeros = torch.ones(2, 1, 1, 1, 16, device=DEVICE).to(E4M3), torch.zeros(1, 1, 16, device=DEVICE)
    headway.append_kv(*cache, zeros, zeros, ints([0]), k_descale=zeros[0, 0, 0], backend=backend)
    assert not cache.float().any()


@every_backend
@pytest.mark.parametrize(("pages", "slots"), [(2, []), (0, [-1])])
def test_nothing_to_write(backend, pages, slots):
    cache, new = normal(2, pages, 4, 1, 16), normal(len(slots), 1, 16, seed=1)
    before = cache.clone()
    headway.append_kv(*cache, new, new, ints(slots), backend=backend)
    assert torch.equal(cache, before)


def test_a_compiled_step_attends_to_what_it_has_just_written():
    def step(cache, q, k, v, slots, lengths):
        headway.append_kv(*cache.chunk(2, -1), k, v, slots)
        return headway.paged_attention(q, *cache.chunk(2, -1), lengths)

    torch.compiler.reset()
    given = normal(2, 1, 4, 16), normal(2, 2, 16, seed=1), normal(2, 2, 16, seed=2), ints([2, 8]), ints([3, 4])
    caches = [normal(2, 5, 2, 32, seed=3) for _ in range(2)]
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(caches[0], *given), step(caches[1], *given))
    assert torch.equal(*caches) and torch.equal(caches[0][1, 3, :, 16:], given[2][1])


@every_backend
def test_autograd_learns_of_the_write(backend):
    k_cache, v_cache, new = normal(1, 2, 1, 16), normal(1, 2, 1, 16), normal(1, 1, 16)
    loss = (v_cache * torch.ones_like(v_cache, requires_grad=True)).sum()
    headway.append_kv(k_cache, v_cache, new, new, ints([0]), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


FP8_CACHES = {name: normal(2, 4, 2, 16).to(E4M3) for name in ("k_cache", "v_cache")}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slots": [0, 1, 2]}, TypeError, "slots must be a tensor"),
        ({"slots": normal(3)}, TypeError, "slots must have dtype"),
        ({"slots": ints([[0, 1, 2]])}, ValueError, r"slots must have shape \(T,\)"),
        ({"v": normal(2, 2, 16)}, ValueError, r"v must have shape \(3, 2, 16\) to match slots and v_cache"),
        ({"v": normal(3, 2, 16).half()}, TypeError, "v must have dtype torch.float32"),
        ({"v": normal(3, 2, 16).requires_grad_()}, ValueError, "v requires a gradient"),
        ({"v_cache": normal(8, 2, 16)}, ValueError, "v_cache must have 4 axes"),
        ({"v_cache": normal(1, 4, 2, 16).expand(2, -1, -1, -1)}, ValueError, "v_cache must not be an expanded"),
        ({"v_cache": normal(2, 4, 2, 16)._neg_view()}, ValueError, "v_cache must hold its own values"),
        ({"v_descale": normal(1)}, ValueError, "v_descale is for fp8 caches"),
        (FP8_CACHES | {"v_descale": 2.0}, TypeError, "v_descale must be a tensor"),
        (FP8_CACHES | {"v_descale": normal(3, 2)}, ValueError, r"v_descale must broadcast to \[Hkv\]"),
        ({"layout": "thd"}, ValueError, "layout must be"),
        ({"backend": "hopper"}, ValueError, "backend must be"),
        *[({"slots": ints([0, 8, 1])}, IndexError, "slots holds 8, but k_cache has 8 slots")] * (not GPU),
    ],
)
def test_bad_input_is_named_and_writes_nothing(changes, error, message):
    given = {"k_cache": normal(2, 4, 2, 16), "v_cache": normal(2, 4, 2, 16), "slots": ints([0, 1, 2])}
    given |= {"k": normal(3, 2, 16, seed=1), "v": normal(3, 2, 16)} | changes
    before = given["k_cache"].float().clone()
    with pytest.raises(error, match=message):
        headway.append_kv(**given)
    assert torch.equal(given["k_cache"].float(), before)


def launches():
    for name, dtype, arch in (("bf16", torch.bfloat16, 90), ("fp8", E4M3, 80)):
        tensors = dict.fromkeys(("k_cache", "v_cache"), meta(dtype, 99, 16, 8, 128)) | {"slots": meta(torch.int64, 5)}
        tensors |= dict.fromkeys("kv", meta(torch.bfloat16, 5, 8, 128))
        launch = launch_for(tensors | ({"k_descale": meta(torch.float32)} if dtype in FP8 else {}), "bshd")
        ptx = build(launch.variant, arch).asm["ptx"]
        assert ptx.count("ld.global.v4") == ptx.count("st.global.v") == 2 and "__assertfail" in ptx, name
        yield name, launch, arch


@pytest.mark.parametrize("triton", TRITONS)
def test_the_kernel_compiles_and_fits(triton):
    assert not any(cost.spilled_bytes for cost in compile_all(launches, triton).values())
