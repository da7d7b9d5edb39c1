"""Dense attention among PyTorch's other machinery."""

import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import headway
from headway.call.arguments import named_settings
from headway.dense import ops
from headway.runtime import build, launch
from headway.runtime.stand_in import older_card
from tests.compiling import ROOT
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
    run,
    sums_dq_in_any_order,
)

# Inductor on a CPU needs a C++ compiler and most of a minute, and adds nothing around an opaque operator.
COMPILER = "inductor" if GPU else "aot_eager"


def test_import_compiles_nothing_and_leaves_the_gpu_alone(tmp_path):
    program = "import headway, torch; assert not torch.cuda.is_initialized()"
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "src", env=env, check=True)
    assert not list(tmp_path.iterdir())


@every_backend
def test_autocast(backend):
    q, k, v, dout = draw(1, 70)
    with torch.autocast(DEVICE, HALF):
        results = run(backend, q.float(), k, v.float(), dout)
    assert (results["out"].dtype, results["lse"].dtype, results["dq"].dtype) == (HALF, torch.float32, torch.float32)
    assert_accurate(results, q, k, v, dout)


def test_autocast_leaves_float64_alone():
    q, k, v, _ = draw(1, 5, dtype=torch.float64)
    with torch.autocast(DEVICE, HALF):
        assert headway.attention(q, k, v, backend="reference").dtype == torch.float64


@every_backend
def test_one_compiled_graph_serves_every_length(backend):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend=COMPILER)
    def compiled(q, k, v, lengths):
        offset = k.shape[1] - q.shape[1] - 1
        options = {"window": (50, 3), "q_offset": offset, "kv_lengths": lengths, "scale": 0.2}
        return headway.attention(q, k, v, return_lse=True, backend=backend, **options)

    for i, (batch, q_len, kv_len) in enumerate([(3, 20, 70), (4, 9, 33)]):
        problem, lengths = draw(batch, q_len, kv_len), ints(*range(kv_len - batch, kv_len))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = differentiate(lambda *qkv, lengths=lengths: compiled(*qkv, lengths), *problem)
        options = {"window": (50, 3), "q_offset": kv_len - q_len - 1, "kv_lengths": lengths, "scale": 0.2}
        assert_accurate(results, *problem, **options)


def test_compiled_packed_calls_merge_under_autocast():
    torch.compiler.reset()

    def model(q, k, v):
        cu, q, k, v = ints(0, 40), q[0].float(), k[0], v[0]
        with torch.autocast(DEVICE, HALF):
            parts = [
                headway.attention_varlen(q, k[at], v[at], cu, cu // 2, max_seqlen_q=q.shape[0], return_lse=True)
                for at in (slice(0, 20), slice(20, 40))
            ]
            out, lse = headway.merge_attention([part[0] for part in parts], [part[1] for part in parts], layout="thd")
        return out[None], lse[None]

    problem = draw(1, 40)
    assert_accurate(differentiate(torch.compile(model, fullgraph=True, backend=COMPILER), *problem), *problem)


def test_compiled_functional_fills_its_buffers():
    torch.compiler.reset()

    def passes(q, k, v, dout, out, dq):
        _, lse = headway.functional.forward(q, k, v, out=out, causal=True)
        headway.functional.backward(dout, q, k, v, out, lse, dq=dq, causal=True)

    problem = draw(1, 40)
    results = {name: torch.empty(1, 40, 2, 64, dtype=HALF, device=DEVICE) for name in ("out", "dq")}
    torch.compile(passes, fullgraph=True, backend=COMPILER)(*problem, **results)
    assert_accurate(results, *problem, causal=True)


@every_backend
@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(backend, packed):
    q, k, v, dout = (x[0] if packed else x for x in draw(1, 20, 30, heads=2, kv_heads=1))
    generator = torch.Generator(DEVICE).manual_seed(0)
    bias, sinks = (torch.randn(shape, device=DEVICE, generator=generator) for shape in ((20, 30), (2,)))
    learned = {"bias": bias, "sinks": sinks, "mask": bias < 1} if packed else {}
    options = {"layout": "thd"} if packed else {"kv_lengths": ints(25), "q_offset": ints(3)}
    packing = (ints(0, 5, 20), ints(0, 9, 30), None, None) if packed else None
    settings = sum(named_settings(k, options | learned | {"causal": True, "backend": backend}, packing), ())
    out, lse = ops.attention_forward(q, k, v, *settings)
    checks = torch.library.opcheck(ops.attention_backward, (dout, q, k, v, out, lse, None, [packed] * 2, *settings))
    assert set(checks.values()) == {"SUCCESS"}
    bias.requires_grad_(), sinks.requires_grad_()
    checks = torch.library.opcheck(ops.attention_forward, (*(x.requires_grad_() for x in (q, k, v)), *settings))
    assert set(checks.values()) == {"SUCCESS"}


def test_meta_tensors():
    q = torch.empty(2, 5, 4, 8, device="meta")
    out, lse = headway.attention(q, q[:, :, :2], q[:, :, :2, :3], return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 5, 4, 3), (2, 4, 5), "meta")


@every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    *inputs, dout = draw(1, 70)
    q, k, v = (x.requires_grad_() for x in inputs)
    out = checkpoint(
        lambda *qkv: headway.attention(*qkv, causal=True, backend=backend), q, k, v, use_reentrant=reentrant
    )
    out.backward(dout)
    assert_accurate({"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}, q, k, v, dout, causal=True)


@every_backend
def test_values_that_are_not_in_memory(backend):
    q, k, v, dout = draw(1, 20)
    assert_accurate(run(backend, q, k, torch._neg_view(v), torch._neg_view(dout)), q, k, -v, -dout)
    out, lse = headway.attention(q.requires_grad_(), k, v, return_lse=True, backend=backend)
    (out.sgn().sum() + lse.sgn().sum()).backward()  # whose gradients are zeros without storage
    assert not q.grad.any()


def test_inference_mode():
    with torch.inference_mode():
        problem = draw(1, 20)
        out = headway.attention(*problem[:3])
    assert_accurate({"out": out}, *(x.clone() for x in problem))


def test_lengths_changed_before_the_backward_are_an_error():
    q, k, v, dout = draw(1, 20)
    lengths = ints(10)
    out = headway.attention(q.requires_grad_(), k, v, kv_lengths=lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(dout)


def test_autograd_sees_that_a_callers_buffer_was_overwritten():
    q, k, v, buffer = draw(1, 20)
    loss = (torch.ones_like(buffer, requires_grad=True) * buffer).sum()
    headway.functional.forward(q, k, v, out=buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_keeps_the_tangent():
    q, k, v, dout = draw(1, 20)
    expected = torch.func.jvp(lambda q: headway.attention(q, k, v), (q,), (dout,))[1]
    with forward_ad.dual_level():
        out = headway.attention(forward_ad.make_dual(q, dout), k.as_subclass(type("Subclass", (torch.Tensor,), {})), v)
        assert expected.any() and torch.equal(forward_ad.unpack_dual(out).tangent, expected)


def test_a_ring_sums_the_gradients_of_its_parts():
    q, k, v, dout = problem = draw(1, 40, 80)
    parts = [(k[:, at : at + 40], v[:, at : at + 40]) for at in (0, 40)]
    out, lse = headway.merge_attention(*zip(*(headway.functional.forward(q, *kv) for kv in parts), strict=True))
    dq, dk, dv = zip(*(headway.functional.backward(dout, q, *kv, out, lse) for kv in parts), strict=True)
    assert_accurate({"out": out, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}, *problem)


@pytest.mark.gpu
@every_kernel
def test_what_is_bitwise_repeatable(backend):
    problem = draw(4, 1500, heads=8, dim=128)
    first = run(backend, *problem, causal=True)
    sums_dq = sums_dq_in_any_order(*problem[:3], {"causal": True, "backend": backend})
    for _ in range(20):
        for name, x in run(backend, *problem, causal=True).items():
            assert (sums_dq and name == "dq") or torch.equal(x, first[name]), name


@pytest.mark.gpu
@every_backend
def test_graph_replays_follow_the_lengths(backend):
    problem, lengths = draw(2, 300), ints(300, 20)
    options = {"q_lengths": lengths, "kv_lengths": lengths, "causal": True}
    run(backend, *problem, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(backend, *problem, **options)
    for values in ((129, 300), (0, 64)):
        lengths.copy_(ints(*values))
        graph.replay()
        assert_accurate(results, *problem, **options)


@pytest.mark.gpu
@every_backend
def test_nothing_waits_for_the_gpu(backend):
    problem, lengths, cu = draw(2, 70), ints(5, 70), ints(0, 9, 70)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(backend, *problem, kv_lengths=lengths, causal=True, q_offset=lengths)
        headway.attention_varlen(*(x[0] for x in problem[:3]), cu, cu, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(results, *problem, kv_lengths=lengths, causal=True, q_offset=lengths)


@pytest.mark.gpu
@every_kernel
def test_the_current_stream(backend):
    problem = draw()
    run(backend, *problem)
    late = [torch.zeros_like(x) for x in problem]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = run(backend, *(x.copy_(y) for x, y in zip(late, problem, strict=True)))
    torch.cuda.synchronize()
    assert_accurate(results, *problem)


@pytest.mark.gpu
@every_kernel
def test_a_thread_that_has_not_used_the_gpu(backend, poisoned_empty):
    poisoned_empty.close()  # poisoning the outputs would give the thread a context
    problem, other, results = draw(), draw(seed=1), []
    run(backend, *other)
    thread = threading.Thread(target=lambda: results.append(headway.attention(*problem[:3], backend=backend)))
    thread.start()
    thread.join()
    assert_accurate({"out": results[0]}, *problem)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_kernel
def test_a_device_that_is_not_current(backend):
    check(backend, *(x.to("cuda:1") for x in draw()))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@every_kernel
def test_new_shapes_compile_nothing_under_one_plan(backend):
    first = draw(2, 128, heads=4, kv_heads=2, dim=128)
    pinned = {"plan": headway.explain(*first[:3], backend=backend)}
    run(backend, *first, **pinned)
    compiled = build.build.cache_info().misses
    for problem, options in (
        (draw(1, 1, 17, heads=1, dim=128), {"causal": True}),
        (draw(3, 333, 1, heads=6, kv_heads=3, dim=128), {"kv_lengths": ints(1, 0, 1)}),
    ):
        assert_accurate(run(backend, *problem, **pinned, **options), *problem, **options)
    assert build.build.cache_info().misses == compiled


@pytest.mark.gpu
@pytest.mark.skipif(bool(older_card()), reason="that launcher would load the older card's binary")
@every_kernel
def test_the_public_launcher_serves_an_unknown_triton(backend, monkeypatch):
    monkeypatch.setattr(launch, "KNOWN_TRITONS", ())
    check(backend, *draw(3, 77, 201), kv_lengths=ints(200, 7, 130))


@pytest.mark.gpu
def test_falling_to_the_reference_warns_once():
    with pytest.warns(UserWarning, match="no kernel for torch.float64"):
        check(None, *draw(1, 20, dtype=torch.float64))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(None, *draw(2, 30, dtype=torch.float64))
