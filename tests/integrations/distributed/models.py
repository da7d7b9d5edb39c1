import copy
import functools
import runpy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import headway
from tests.compiling import ROOT
from tests.integrations.distributed.dtensors import mesh_of, spread, whole
from tests.integrations.distributed.harness import REFERENCE, assert_close, leaf, loss, only_on, randn
from tests.test_docs import examples

WIDTH = 16
warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # about views, which `Linear` returns


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o, self.mlp = (nn.Linear(WIDTH, n) for n in (WIDTH, 8, 8, WIDTH, WIDTH))
        self.returns = True

    def forward(self, stream):
        x = stream.read(self.first)
        q, k, v = (project(x).unflatten(-1, (-1, 4)) for project in (self.q, self.k, self.v))
        stream.add(self.o(headway.attention(q, k, v, causal=True, **REFERENCE).flatten(2)))
        stream.add(self.mlp(stream.read(self.second)).tanh())
        return stream if self.returns else None


class Model(nn.Module):
    def __init__(self, backend="reference", checkpointed=False):
        super().__init__()
        self.embed, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.residuals, self.checkpointed = headway.nn.AttentionResiduals(WIDTH, 4, 3, backend=backend), checkpointed
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        stream = self.residuals.start(self.embed(x))
        for layer in self.layers:
            if self.checkpointed:
                stream.checkpoint(layer)
            else:
                stream = layer(stream) or stream
        return stream.finish()


def assert_same_gradients(ours, theirs, tolerance=1e-9):
    for (name, x), y in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_close(whole(x.grad), y.grad, name, tolerance)


def sharded(model, mesh, *more, **options):
    for module in (*model.layers, *more, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@only_on(2)
def check_fsdp():
    for checkpointed in (False, True):
        theirs, x = Model(checkpointed=checkpointed).double(), randn(2, 3, 4, WIDTH)
        ours = copy.deepcopy(theirs)
        sharded(ours, mesh_of(1), ours.residuals)
        # FSDP must have let go of the layers before the backward reaches the embedding, and not only at its end.
        done = []
        ours.embed.register_full_backward_pre_hook(lambda *_, m=ours, done=done: done.append(m.layers[0].q.weight))
        loss(ours(x[dist.get_rank()].requires_grad_())).backward()
        (loss(theirs(x.flatten(0, 1))) / 2).backward()
        assert_same_gradients(ours, theirs)
        assert hasattr(done[0], "placements") and done[0].grad is not None


@only_on(2)
def check_fsdp_in_mixed_precision():
    theirs, x = Model(), torch.randn(2, 4, WIDTH)
    ours = sharded(copy.deepcopy(theirs), mesh_of(1), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    out, expected = ours(x), theirs.bfloat16()(x.bfloat16())
    (loss(out) + loss(expected)).backward()
    assert torch.equal(out, expected)
    assert_same_gradients(ours, theirs.float(), 1e-2)


@only_on(2)
def check_fsdp_over_compiled_layers():
    theirs, x = Model().double(), randn(2, 4, WIDTH)
    ours = copy.deepcopy(theirs)
    for layer in ours.layers:
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    (loss(sharded(ours, mesh_of(1))(x)) + loss(theirs(x))).backward()
    assert_same_gradients(ours, theirs)


@only_on(2)
def check_a_sharded_module_loads_a_checkpoint():
    """After a forward with no backward, FSDP leaves the root's parameters gathered."""
    theirs, x = Model().double(), randn(2, 4, WIDTH)
    ours = sharded(copy.deepcopy(theirs), mesh_of(1))
    for place in (torch.clone, lambda x: spread(x, Shard(0)), torch.clone):
        weights = {name: randn(WIDTH) for pair in theirs.residuals.checkpoint_names() for name in pair}
        theirs.residuals.load_checkpoint(weights)
        ours.residuals.load_checkpoint({name: place(x) for name, x in weights.items()})
        assert_close(whole(ours.state_dict()["residuals.gains"]), theirs.residuals.gains, "gains")
        with torch.no_grad():
            assert_close(ours(x), theirs(x), "hidden")


@only_on(2)
def check_a_sharded_layer_may_run_with_no_gradient():
    theirs, x = Model().double(), randn(2, 4, WIDTH)
    ours = sharded(copy.deepcopy(theirs), mesh_of(1))
    for model in (ours, theirs):
        model.layers[1].forward = torch.no_grad()(model.layers[1].forward)
        loss(model(x)).backward()
    for name in ("embed", "residuals", "layers.0"):
        assert_same_gradients(ours.get_submodule(name), theirs.get_submodule(name))

    # FSDP casts the stream that it is given, and the one that is returned.
    policy, x = MixedPrecisionPolicy(torch.float32, output_dtype=torch.float32), leaf(x)
    idle, stream = fully_shard(nn.Identity(), mesh=mesh_of(1), mp_policy=policy), theirs.residuals.start(x)
    with torch.no_grad():
        stream = idle(stream)
    stream.read().sum().backward()
    assert_close(x.grad, torch.ones_like(x), "the embedding's gradient")


class Reader(nn.Linear):
    def forward(self, stream):
        return super().forward(stream.read()).tanh()


class ModelOfReaders(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Reader(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        stream = self.residuals.start(self.embed(x))
        for layer in self.layers:
            stream.add(layer(stream))
        return stream.finish()


@only_on(2)
def check_a_sharded_layer_may_read_and_return_its_output():
    theirs, x = ModelOfReaders().double(), randn(2, 4, WIDTH)
    ours = sharded(copy.deepcopy(theirs), mesh_of(1))
    (loss(ours(x)) + loss(theirs(x))).backward()
    assert_same_gradients(ours, theirs)


@only_on(2)
def check_a_sharded_layer_must_return_its_stream():
    model = sharded(Model(), mesh_of(1))
    with pytest.raises(TypeError, match="embedding must be a DTensor"):
        model.residuals.start(torch.zeros(1, WIDTH))
    model.layers[0].returns = False
    with pytest.raises(RuntimeError, match=r"stream = layer\(stream\)"):
        model(torch.zeros(1, 2, WIDTH))


def tensor_parallel(model, mesh, tokens):
    """Heads are sharded within attention, and the stream has the placement `tokens`."""
    columns = functools.partial(ColwiseParallel, use_local_output=False)
    parallelize_module(model.embed, mesh, columns(output_layouts=tokens))
    distribute_module(model.residuals, mesh)
    for layer in model.layers:
        plan = {name: columns() for name in "qkv"} | {"mlp": columns(), "o": RowwiseParallel(output_layouts=tokens)}
        if not tokens.is_shard():
            distribute_module(layer.second, mesh)
        parallelize_module(layer, mesh, plan | ({"second": SequenceParallel()} if tokens.is_shard() else {}))
    return model


@only_on(2)
def check_tensor_and_sequence_parallelism():
    """The first norm's gain stays a plain tensor. In float32, the stream runs its kernels."""
    for tokens, backend, dtype in ((Replicate(), "reference", torch.float64), (Shard(1), "triton", torch.float32)):
        theirs, x = Model().to(dtype), randn(1, 4, WIDTH).to(dtype)
        ours = tensor_parallel(copy.deepcopy(theirs), mesh_of(1), tokens)
        with torch.no_grad():
            assert_close(ours(spread(x, Replicate())).full_tensor(), theirs(x), "with no gradient", 1e-4)
        ours.residuals.backend = backend
        out, expected = ours(spread(x, Replicate())), theirs(x)
        (loss(out.full_tensor()) + loss(expected)).backward()
        assert out.placements == (tokens,)
        assert_close(out.full_tensor(), expected, "hidden", 1e3 * torch.finfo(dtype).eps)
        assert_same_gradients(ours, theirs, 1e3 * torch.finfo(dtype).eps)


@only_on(4)
def check_fsdp_over_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    theirs, x = Model().double(), randn(2, 1, 4, WIDTH)
    ours = sharded(tensor_parallel(copy.deepcopy(theirs), mesh["model"], Shard(1)), mesh["data"])
    loss(ours(x[mesh.get_local_rank("data")]).full_tensor()).backward()
    (loss(theirs(x.flatten(0, 1))) / 2).backward()
    assert_same_gradients(ours, theirs)


@only_on(2)
def check_the_manual_and_the_example():
    attention, names = headway.attention, {"device": "cpu"}
    with pytest.MonkeyPatch.context() as patch:  # the interpreter is too slow for these
        for module in ("dense.passes", "runtime.backends"):
            patch.setattr(f"headway.{module}.card_of", lambda device: None)
        for block in examples("docs/distributed.md"):
            exec(block, names)
        assert runpy.run_path(str(ROOT / "examples/context_parallel.py"))["compare"]("cpu", 64) < 1e-5
    q, k, v = (names[name] for name in "qkv")
    assert_close(names["by_head"].full_tensor(), attention(q, k, v, causal=True, **REFERENCE), "by head", 1e-5)
    assert_close(names["out"], names["by_head"].full_tensor(), "the ring", 1e-5)
    assert names["model"].residuals.queries.grad.full_tensor().any()
