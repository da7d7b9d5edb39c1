import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from headway.nn import AttentionResiduals
from headway.testing import depth_definition
from tests.depth.checks import DEVICE, GPU, HALF, assert_accurate, every_backend, normals

DIM = 32


class Model(nn.Module):
    def __init__(self, sublayers, block_size, backend="triton", norm=functools.partial(nn.RMSNorm, DIM, 1e-5)):  # noqa: B008
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.ModuleList(norm() for _ in range(sublayers))
        self.sublayers = nn.ModuleList(nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh()) for _ in range(sublayers))
        self.residuals = AttentionResiduals(DIM, sublayers, block_size, backend=backend)
        for parameter in (*self.norms.parameters(), self.residuals.gains):
            nn.init.normal_(parameter, 1, 0.3)
        nn.init.normal_(self.residuals.queries, std=DIM**-0.5)
        self.to(DEVICE)

    def layers(self, stream, first, last):
        for i in range(first, last):
            stream.add(self.sublayers[i](stream.read(self.norms[i])))

    def forward(self, x, way="stream"):
        count, residuals = len(self.sublayers), self.residuals
        if way == "definition":
            steps = [nn.Sequential(*pair) for pair in zip(self.norms, self.sublayers, strict=True)]
            return depth_definition.run_model(x, steps, residuals.queries * residuals.gains, residuals.block_size)
        stream = residuals.start(x)
        if way == "checkpoint layers":
            for first in range(0, count, 2):
                stream.checkpoint(self.layers, first, min(first + 2, count))
        elif way == "checkpoint sublayers":
            for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
                stream.add(checkpoint(sublayer, stream.read(norm), use_reentrant=False))
        else:
            self.layers(stream, 0, count)
        return stream.finish()


def check(model, tokens=(2, 3), dtype=torch.float32):
    """The output and every gradient, against one softmax for each sublayer."""

    def compute(way, x, **parameters):
        return {"out": torch.func.functional_call(model, parameters, (x, way))}

    normal = normals(dtype)
    inputs = {"x": normal(*tokens, DIM), **dict(model.to(dtype).named_parameters())}
    ours, defined = (functools.partial(compute, way) for way in ("stream", "definition"))
    return assert_accurate(ours, defined, inputs, {"out": normal(*tokens, DIM)})


def results(model, call, tokens=5):
    x = normals(torch.float32)(tokens, DIM).requires_grad_()
    out = call(x)
    return out.detach(), *torch.autograd.grad(out.float().square().sum(), [x, *model.parameters()])


@every_backend
@pytest.mark.parametrize(("sublayers", "block_size"), [(4, 1), (6, 3), (7, 3), (10, 8), (2, 8)])
def test_two_phases_equal_one_softmax(backend, sublayers, block_size):
    check(Model(sublayers, block_size, backend))


@every_backend
def test_half_precision(backend):
    check(Model(5, 3, backend), (8, 8), HALF)


def test_decoding_one_token():
    model, x = Model(5, 3), normals(torch.float32)(1, 4, DIM)
    with torch.inference_mode():
        torch.testing.assert_close(model(x[:, -1:]), model(x, "definition")[:, -1:])


class Doubled(nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    norm = nn.RMSNorm(DIM)
    norm.register_forward_hook(lambda module, args, out: 2 * out)
    return norm


def with_its_own_forward():
    norm = nn.RMSNorm(DIM)
    norm.forward = lambda x: 2 * nn.RMSNorm.forward(norm, x)
    return norm


@pytest.mark.parametrize(
    "norm",
    [
        nn.Identity,
        lambda: nn.LayerNorm(DIM),
        lambda: nn.RMSNorm(DIM, elementwise_affine=False),
        lambda: Doubled(DIM),
        hooked,
        with_its_own_forward,
    ],
    ids=["none", "layer norm", "no gain", "subclass", "hook", "own forward"],
)
def test_other_norms(norm):
    check(Model(3, 3, norm=norm))


def test_a_norm_is_called_if_its_class_is_patched_or_every_module_is_hooked(monkeypatch):
    x, norm = normals(torch.float32)(3, DIM), nn.RMSNorm(DIM, device=DEVICE)
    residuals = AttentionResiduals(DIM, 1, 1, device=DEVICE)
    with nn.modules.module.register_module_forward_hook(lambda module, _, out: 2 * out if module is norm else None):
        torch.testing.assert_close(residuals.start(x).read(norm), norm(x))
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: x + 1)
    torch.testing.assert_close(residuals.start(x).read(norm), x + 1)


def through_one_buffer(model, x):
    buffer = x.clone()
    stream = model.residuals.start(buffer)
    for norm, sublayer in zip(model.norms, model.sublayers, strict=True):
        stream.add(buffer.copy_(sublayer(stream.read(norm))))
    return stream.finish()


@every_backend
@pytest.mark.parametrize("block_size", [1, 3])
@torch.no_grad()
def test_one_buffer_for_every_output_is_an_error_or_right(backend, block_size):
    model, x = Model(4, block_size, backend), normals(torch.float32)(3, DIM)
    expected = model(x, "definition")
    with pytest.raises(RuntimeError, match="changed in place"):
        through_one_buffer(model, x)
    with torch.inference_mode():
        torch.testing.assert_close(through_one_buffer(model, x), expected)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(through_one_buffer, backend="aot_eager", fullgraph=True)(model, x), expected
    )


@pytest.mark.parametrize(
    ("block_size", "changed", "needed"), [(1, 0, True), (4, 1, True), (4, 0, False), (2, 0, False)]
)
def test_an_output_may_change_only_once_it_has_been_added(block_size, changed, needed):
    x, *outputs = (y.clone() for y in normals(torch.float32)(5, 3, DIM))
    residuals = AttentionResiduals(DIM, 4, block_size, device=DEVICE)

    def run(outputs, change):
        stream = residuals.start(x)
        for i, y in enumerate(outputs):
            stream.read()
            stream.add(y)
            if change and i == 2:
                outputs[2 * changed].zero_()
        return stream.finish()

    expected = run(outputs, False)
    if needed:
        with pytest.raises(RuntimeError, match="changed in place"):
            run(outputs, True)
    else:
        torch.testing.assert_close(run(outputs, True), expected)


def test_a_norm_with_no_eps_takes_pytorchs():
    x, norm = normals()(3, DIM, std=1e-3), nn.RMSNorm(DIM, device=DEVICE, dtype=HALF)
    stream = AttentionResiduals(DIM, 1, 1, backend="triton", device=DEVICE).start(x)
    torch.testing.assert_close(stream.read(norm), norm(x))


def test_it_starts_as_the_mean():
    x, y = normals(torch.float32)(2, 3, DIM)
    stream = AttentionResiduals(DIM, 2, 2, device=DEVICE).start(x)
    stream.add(y)
    torch.testing.assert_close(stream.read(), (x + y) / 2)


def test_reads_may_be_repeated_or_skipped():
    model = Model(4, 4)

    def run(x):
        stream = model.residuals.start(x)
        for y in (x.sin(), x.cos(), x.tanh()):
            stream.add(y)
        stream.add(stream.read() * stream.read())
        return stream.finish()

    x = normals(torch.float32)(3, DIM).requires_grad_()
    steps = [lambda _: x.sin(), lambda _: x.cos(), lambda _: x.tanh(), torch.square]
    outs = run(x), depth_definition.run_model(x, steps, model.residuals.queries * model.residuals.gains, 4)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), (x, model.residuals.queries))) for out in outs))


@every_backend
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_read_with_no_gradient_leaves_the_others_theirs(backend, mode):
    model = Model(5, 3, backend)

    def logged(x):
        stream = model.residuals.start(x)
        for i in range(5):
            with mode():
                assert not stream.read(model.norms[i] if i % 2 else None).requires_grad
            model.layers(stream, i, i + 1)
        return stream.finish()

    check(model)
    torch.testing.assert_close(results(model, logged), results(model, model), rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize("way", ["no_grad", "inference_mode", "checkpoint", "compiled", "started with none"])
def test_sublayers_with_no_gradient_add_constants(backend, way):
    torch.compiler.reset()
    model, frozen = Model(7, 3, backend), (1, 3, 5)
    x, residuals = normals(torch.float32)(3, DIM).requires_grad_(way != "started with none"), model.residuals
    mode = torch.inference_mode if way == "inference_mode" else torch.no_grad

    def layers(stream, first, last):
        for i in range(first, last):
            with mode() if i in frozen else contextlib.nullcontext():
                model.layers(stream, i, i + 1)

    def run(x):
        with torch.set_grad_enabled(way != "started with none"):
            stream = residuals.start(x)
        for first, last in ((0, 2), (2, 7)):
            stream.checkpoint(layers, first, last) if way == "checkpoint" else layers(stream, first, last)
        return stream.finish()

    steps = [nn.Sequential(*pair) for pair in zip(model.norms, model.sublayers, strict=True)]
    steps = [torch.no_grad()(step) if i in frozen else step for i, step in enumerate(steps)]
    weights = residuals.queries * residuals.gains
    expected = depth_definition.run_model(x, steps, weights.detach() if way == "started with none" else weights, 3)
    out = (torch.compile(run, backend="aot_eager", fullgraph=True) if way == "compiled" else run)(x)
    leaves = [y for y in (x, *model.parameters()) if y.requires_grad]
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True)) for y in (out, expected))
    )


def test_on_the_meta_device():
    model, x = Model(3, 2, None).to("meta"), torch.empty(3, DIM, device="meta", requires_grad=True)
    model(x).sum().backward()
    assert x.grad.shape == x.shape


class Planes(TorchDispatchMode):
    """The operators, other than views, that write a whole plane."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.names = shape, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.shape[-2:] == self.shape and not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return out


def test_no_plane_is_stacked_summed_or_zeroed_outside_the_kernels():
    residuals, norm = AttentionResiduals(DIM, 9, 3, backend="triton", device=DEVICE), nn.RMSNorm(DIM, device=DEVICE)
    x, dout = normals(torch.float32)(2, 5, DIM)
    with Planes(x.shape) as forward:
        stream = residuals.start(x.requires_grad_())
        for _ in range(9):
            stream.add(stream.read(norm))
        out = stream.finish()
    with Planes(x.shape) as backward:
        torch.autograd.grad(out, (x, residuals.queries), dout)
    assert forward.names == ["add"] * 3  # each block's last output
    assert backward.names == []


@every_backend
def test_autocast(backend):
    model = Model(5, 3, backend)
    with torch.autocast(DEVICE.type, HALF):
        low = results(model, model)
    assert low[0].dtype == HALF
    for x, exact in zip(low, results(model, functools.partial(model, way="definition")), strict=True):
        assert (x - exact).norm() < 8 * torch.finfo(HALF).eps * exact.norm()


@pytest.mark.parametrize("way", ["checkpoint layers", "checkpoint sublayers"])
def test_checkpointing_changes_nothing(way):
    model = Model(5, 3)
    model.sublayers[1].append(nn.Dropout(0.5))

    def run(way, x):
        torch.manual_seed(1)
        return model(x, way)

    torch.testing.assert_close(*(results(model, functools.partial(run, w)) for w in (way, "stream")), rtol=0, atol=0)


def test_recomputing_on_a_spent_stream_says_what_to_do():
    model = Model(2, 2)
    stream = model.residuals.start(torch.ones(3, DIM, device=DEVICE))
    checkpoint(model.layers, stream, 0, 2, use_reentrant=False)
    with pytest.raises(RuntimeError, match=r"stream\.checkpoint"):
        stream.finish().sum().backward()


@pytest.mark.parametrize(("way", "backend"), [("stream", "triton"), ("checkpoint layers", "triton"), ("stream", None)])
def test_compiled_equals_eager(way, backend):
    torch.compiler.reset()
    model = Model(4, 3, backend)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    for tokens in (5, 7):  # the second makes the count dynamic
        pairs = zip(results(model, lambda x: compiled(x, way), tokens), results(model, model, tokens), strict=True)
        assert all((x - eager).norm() < 1e-5 * eager.norm() for x, eager in pairs)


@pytest.mark.gpu
def test_cuda_graph():
    model, normal = Model(5, 3), normals(torch.float32)
    x, side, graph = normal(5, DIM), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        out = model(x)
        return out.detach(), *torch.autograd.grad(out.square().sum(), list(model.parameters()))

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    x.copy_(normal(5, DIM))
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_training_follows_the_definition():
    def losses(model, way):
        optimizer, (x, target) = torch.optim.SGD(model.parameters(), 0.5), normals(torch.float32)(2, 8, DIM)
        for _ in range(8):
            loss = (model(x, way) - target.tanh() / 2).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    model = Model(4, 3)
    ours, expected = list(losses(copy.deepcopy(model), "stream")), list(losses(model, "definition"))
    assert ours == pytest.approx(expected, rel=1e-4)
    assert ours[-1] < ours[0] / 2


def kimi_weights(prefix=""):
    stems = [f"layers.{i}.{kind}" for i in range(2) for kind in ("self_attention", "mlp")] + ["output_attn"]
    weights = {f"{prefix}{stem}_res_proj.weight": torch.full((1, DIM), 1.0 + i) for i, stem in enumerate(stems)}
    return weights | {f"{prefix}{stem}_res_norm.weight": torch.full((DIM,), -1.0 - i) for i, stem in enumerate(stems)}


def test_load_checkpoint():
    residuals = AttentionResiduals(DIM, 4, 2)
    residuals.load_checkpoint(kimi_weights("model.") | {"model.embed_tokens.weight": torch.ones(1)}, "model.")
    rows = torch.arange(1.0, 6.0)[:, None].expand(5, DIM)
    assert torch.equal(residuals.queries, rows)
    assert torch.equal(residuals.gains, -rows)


@pytest.mark.parametrize(
    ("sublayers", "changes", "message"),
    [
        (6, {}, "no 'layers.2.self_attention_res_proj.weight'"),
        (2, {}, "layers.1.self_attention_res_proj.weight.*num_sublayers=2"),
        (4, {"output_attn_res_norm.weight": torch.ones(5)}, r"output_attn_res_norm.weight must be \[32\]"),
        (4, {"output_attn_res_norm.weight": torch.ones(DIM).numpy()}, "output_attn_res_norm.weight must be a tensor"),
        (4, {"output_attn_res_norm.weight": torch.ones(DIM, device="meta")}, "norm.weight is on the meta device"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(sublayers, changes, message):
    residuals = AttentionResiduals(DIM, sublayers, 2)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        residuals.load_checkpoint(kimi_weights() | changes)
    assert not residuals.queries.any()


def test_a_module_that_cannot_keep_a_checkpoint_says_so():
    with pytest.raises(ValueError, match="to_empty"):
        AttentionResiduals(DIM, 4, 2, device="meta").load_checkpoint(kimi_weights())
    residuals = nn.utils.parametrize.register_parametrization(AttentionResiduals(DIM, 4, 2), "gains", nn.Softplus())
    with pytest.raises(ValueError, match="gains is not in the module's state dict"):
        residuals.load_checkpoint(kimi_weights())
    assert not residuals.queries.any()


def after(adds):
    stream = AttentionResiduals(DIM, 2, 2).start(torch.ones(3, DIM))
    for _ in range(adds):
        stream.add(torch.ones(3, DIM))
    return stream


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: after(2).read(), r"read\(\) was called for sublayer 3, but num_sublayers is 2"),
        (lambda: after(3), r"add\(\) was called for sublayer 3, but num_sublayers is 2"),
        (lambda: after(1).finish(), "after 1 sublayers, but num_sublayers is 2"),
        (lambda: after(0).add(torch.ones(1, DIM)), r"output has shape \[1, 32\]"),
        (lambda: after(0).add((torch.ones(3, DIM), None)), "output must be a floating-point tensor"),
        (lambda: after(0).add(torch.ones(3, DIM, device="meta")), "output is on device meta"),
        (lambda: AttentionResiduals(DIM, 2, 2).start(torch.ones(3, 5)), r"embedding must be \[..., 32\]"),
        (lambda: AttentionResiduals(DIM, 2, 2).start(torch.ones(3, DIM, dtype=torch.int64)), "embedding must be a"),
        (lambda: AttentionResiduals(DIM, 2, 2).start(torch.ones(3, DIM, device="meta")), "embedding is on device"),
        (lambda: AttentionResiduals(DIM, 2, 0), "block_size must be a positive integer"),
        (lambda: AttentionResiduals(DIM, 2, True), "block_size must be a positive integer"),
        (lambda: after(0).read(torch.ones(DIM)), "norm must be a callable"),
        (lambda: AttentionResiduals(DIM, 0, 2), "num_sublayers must be a positive integer"),
        (lambda: AttentionResiduals(DIM, 2, 2, -1.0), "eps must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
