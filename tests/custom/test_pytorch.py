"""Score functions under PyTorch's machinery, and what is compiled again."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import headway
from headway.bench.graphs import capture
from headway.call.arguments import named_settings
from headway.call.custom.calls import with_function
from headway.call.custom.source import mods_of
from headway.call.problem import describe
from tests.custom.harness import check, run
from tests.custom.test_attention import relative, relative_tensors
from tests.dense.harness import draw
from tests.paged import harness as paged
from tests.paged.harness import normal

SETTINGS = {"scale": 2.0}


def device_functions(score_mod):
    q = draw(1, 4)[0]
    return mods_of(with_function(describe(q, q, q, *named_settings(q, {})), score_mod, q))


def test_new_closures_tensors_and_numbers_share_their_device_code():
    def make(cap, width, table):
        return lambda s, b, h, i, j: torch.where(i - j < width, cap * torch.tanh(s / cap), -1e4) + table[j // width]

    first, *others = (make(cap, width, normal(width)) for cap, width in ((30.0, 5), (1.0, 1), (7, 4096), (0.5, 64)))
    assert all(device_functions(other) is device_functions(first) for other in others)


def test_a_function_is_what_it_computes_now(monkeypatch):
    """One code object, whose globals and closure change between calls."""
    problem, steps = draw(1, 20, dim=16), [torch.sin]

    def score_mod(s, b, h, i, j):
        return steps[0](s * SETTINGS["scale"])

    for steps[0], scale in ((torch.sin, 2.0), (torch.cos, 2.0), (torch.cos, 0.5)):
        monkeypatch.setitem(SETTINGS, "scale", scale)
        check("triton", lambda: score_mod, problem)


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.reach, self.cap = torch.nn.Parameter(normal(2, 17)), 8, 3.0

    def forward(self, q, k, v):
        gate = self.table.mean(1).exp()

        def score_mod(s, b, h, i, j):
            s = self.cap * torch.tanh(s / self.cap) * gate[h]
            return s + self.table[h][(i - j).clamp(-self.reach, self.reach)] + j / q.shape[1]

        return headway.attention(q, k, v, score_mod=score_mod, causal=True)


def gradients(model, function, length):
    q, k, v, dout = (x.requires_grad_() for x in draw(1, length, dim=16, dtype=torch.float32))
    out = function(q, k, v)
    return out, *torch.autograd.grad(out, (q, k, v, model.table), dout)


@pytest.mark.parametrize(("backend", "dynamic"), [("eager", False), ("aot_eager", False), ("aot_eager", True)])
def test_it_compiles_whole(backend, dynamic):
    torch.compiler.reset()
    model = Biased()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    for length, model.cap in ((9, 3.0), (12, 1.5)):
        torch.testing.assert_close(gradients(model, compiled, length), gradients(model, model, length))


@pytest.mark.parametrize("selective", [False, True])
def test_checkpoints_compile_whole(selective):
    def twice(q, k, v):
        for _ in range(2):
            q = checkpoint(model, q, k, v, use_reentrant=False, **options)
        return q

    torch.compiler.reset()
    model, kept = Biased(), [torch.ops.headway.custom_attention.default]
    options = {"context_fn": functools.partial(create_selective_checkpoint_contexts, kept)} if selective else {}
    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model, compiled, 9), gradients(model, twice, 9))


def test_short_vectors_of_a_dynamic_size():
    def attend(q, points):
        def score_mod(s, b, h, i, j):
            return s - ((points[i] - points[j]) ** 2).sum() + (2 / (1 + points[j].square())).sum()

        return headway.attention(q, q, q, score_mod=score_mod, backend="reference")

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, width in ((9, 3), (12, 3), (12, 4)):
        inputs = normal(1, length, 2, 16), normal(length, width)
        torch.testing.assert_close(compiled(*inputs), attend(*inputs))


def test_a_graph_break_in_the_function_leaves_the_call_to_python():
    def score_mod(s, b, h, i, j):
        return s * table[j] if table.sum() > 0 else s

    def attend(q, score_mod):
        return headway.attention(q, q, q, score_mod=score_mod, backend="reference").sin()

    torch.compiler.reset()
    q, table, compiled = normal(1, 9, 2, 16), normal(9), torch.compile(attend, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(q, score_mod), attend(q, score_mod))
        table.neg_()
    with pytest.raises(TypeError, match="branches on a value"):
        compiled(q, lambda s, b, h, i, j: s if i > j else -s)


def test_a_function_is_first_met_in_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        check("reference", lambda: lambda s, *_: (s * 0.731).sin(), draw(1, 9, dim=16))
        assert torch.is_anomaly_enabled()


def test_a_paged_call_compiles_whole():
    torch.compiler.reset()
    case, slopes = paged.draw([40, 9], queries=[3, 1]), normal(4)
    case.options["score_mod"] = lambda s, b, h, i, j: s + slopes[h] * (i - j)
    compiled = torch.compile(headway.paged_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(case.attend(None, compiled), case.attend(None), rtol=0, atol=0)


def test_checkpointing_export_inference_and_func_grad():
    model, qkv = Biased(), draw(1, 9, dim=16, dtype=torch.float32)
    expected, inputs = gradients(model, model, 9), tuple(qkv[:3])
    torch.testing.assert_close(gradients(model, functools.partial(checkpoint, model, use_reentrant=False), 9), expected)
    for strict in (False, True):
        torch.testing.assert_close(torch.export.export(model, inputs, strict=strict).module()(*inputs), expected[0])
    with torch.inference_mode():
        torch.testing.assert_close(model(*inputs), expected[0])

    def loss(table):
        return (torch.func.functional_call(model, {"table": table}, inputs) * qkv[3]).sum()

    torch.testing.assert_close(torch.func.grad(loss)(model.table.detach()), expected[-1])


@pytest.mark.gpu
def test_a_graph_follows_tensors_that_change_in_place():
    problem, tensors, results = draw(1, 300), relative_tensors(), []
    graph = capture(
        lambda: results.append(run(None, relative, problem, tensors, deterministic=True)), problem[0].device
    )
    tensors["table"].neg_()
    graph.replay()
    torch.testing.assert_close(results[-1], run(None, relative, problem, tensors, deterministic=True), rtol=0, atol=0)
