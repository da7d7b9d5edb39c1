"""Compilers, graphs, streams and gradients."""

import functools
import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import headway
from headway.bench.graphs import capture
from tests.compiling import ROOT
from tests.dense.harness import DEVICE
from tests.paged.harness import BACKENDS, E4M3, draw, normal

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(headway.paged_attention, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for lengths in ([40, 9], [20, 0, 33]):
        case = draw(lengths, queries=2, kv_heads=1, cache_dtype=E4M3)
        case.options = {"window": (20, None), "softcap": 3.0, "scale": 0.3, "sinks": normal(4), "layout": "bhsd"}
        case.options |= {"k_descale": normal(1).abs(), "q_offset": case.lengths - 3, "out_dtype": torch.float32}
        torch.testing.assert_close(case.attend(None, compiled), case.attend(None), rtol=0, atol=0)


@every_backend
def test_the_operator_passes_opcheck(backend):
    case = draw([40], kv_heads=1, v_dim=16)
    tensors = case.q, case.k_cache.nan_to_num(), case.v_cache.nan_to_num(), case.lengths, case.table
    options = {"layout": "bshd", "left": 7, "right": 0, "backend": backend, "batch_invariant": False, "captured": []}
    operator = torch.ops.headway.paged_attention.default
    rest = [options.get(argument.name) for argument in operator._schema.arguments[len(tensors) :]]
    torch.library.opcheck(operator, (*tensors, *rest))


def test_meta_tensors_give_shapes():
    case = draw([40, 9], v_dim=16)
    tensors = [x.to("meta") for x in (case.q, case.k_cache, case.v_cache, case.lengths)]
    out = headway.paged_attention(*tensors, block_table=case.table.to("meta"))
    assert out.is_meta and out.shape == (2, 1, 4, 16)


@pytest.mark.parametrize("name", ["q", "v_cache", "sinks"])
def test_a_gradient_is_refused_by_name(name):
    case = draw([9])
    case.options["sinks"] = normal(4)
    (case.options["sinks"] if name == "sinks" else getattr(case, name)).requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient.*inference"):
        case.attend(None)
    with torch.no_grad():
        assert not case.check(None)[0].requires_grad


@pytest.mark.parametrize(("meta", "keys"), [(False, 40 + 9), (True, 2 * 96)])
def test_its_operations_are_counted(meta, keys):
    case = draw([40, 9], queries=2, v_dim=16)
    *tensors, table = (
        x.to("meta") if meta else x for x in (case.q, case.k_cache, case.v_cache, case.lengths, case.table)
    )
    with FlopCounterMode(display=False) as counter:
        headway.paged_attention(*tensors, block_table=table)
    assert counter.get_total_flops() == 2 * 4 * 2 * keys * (32 + 16)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tangent_is_refused(compiled):
    torch.compiler.reset()
    case = draw([9], None)

    def attend(q):
        return headway.paged_attention(q, case.k_cache, case.v_cache, case.lengths)

    wrap = functools.partial(torch.compile, backend="aot_eager", disable=not compiled)
    wrap(attend)(case.q)
    with pytest.raises(ValueError, match="q requires a gradient"):
        wrap(lambda q: torch.func.jvp(attend, (q,), (q,)))(case.q)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="q requires a gradient"):
        wrap(attend)(forward_ad.make_dual(case.q, torch.ones_like(case.q)))
    traced = make_fx(attend)(case.q)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        traced(forward_ad.make_dual(case.q, torch.ones_like(case.q)))


def test_autocast_changes_nothing():
    case = draw([40], dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = case.attend("reference")
    assert not case.failures(*results)


def test_one_plan_follows_lengths_and_tables_that_change_in_place():
    _replay(lambda call: call)


@pytest.mark.gpu
@every_backend
def test_a_graph_follows_lengths_and_tables_that_change_in_place(backend):
    _replay(lambda call: capture(call, torch.device("cuda", torch.cuda.current_device())).replay, backend)


def _replay(record, backend="triton"):
    case, results = draw([300, 30, 0], heads=1, kv_heads=1), []
    replay = record(lambda: results.append(case.attend(backend)))
    for order in ([0, 1, 2], [2, 0, 1]):
        for x in (case.lengths, case.table, case.k, case.v):
            x.copy_(x[order])
        case.lengths.sub_(7).clamp_(min=0)
        replay()
        assert not case.failures(*results[-1])


@pytest.mark.gpu
def test_streams_share_no_scratch():
    cases = [draw([20000], dim=128, seed=seed) for seed in range(2)]
    expected, streams = [case.check("triton") for case in cases], [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    results = []
    for i in range(40):
        with torch.cuda.stream(streams[i % 2]):
            results.append(cases[i % 2].attend("triton"))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 20, rtol=0, atol=0)


def test_the_manuals_examples_run():
    _signature, *blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/paged.md").read_text(), re.DOTALL)
    names = {"torch": torch, "headway": headway, "device": DEVICE}
    for block in blocks:
        exec(block, names)
    assert (names["out8"].float() - names["out"].float()).norm() < 0.1 * names["out"].float().norm()
