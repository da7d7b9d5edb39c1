"""Layers that are each compiled by themselves share a few graphs, however deep the model is."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from headway.nn import AttentionResiduals
from headway.testing import depth_definition
from tests.depth.checks import DEVICE, GPU, normals

DIM = 16


class Layer(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.steps = nn.ModuleList(nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, DIM), nn.Tanh()) for _ in range(2))
        self.checkpointed = checkpointed

    def sublayers(self, stream):
        for norm, linear, activation in self.steps:
            stream.add(activation(linear(stream.read(norm))))

    def forward(self, stream):
        if self.checkpointed:
            stream.checkpoint(self.sublayers)
        else:
            self.sublayers(stream)
        return stream


@pytest.mark.parametrize(
    ("depth", "block_size", "backend", "way", "most"),
    [
        (24, 6, "triton", "train", 3),
        (24, 5, "triton", "infer", 6),
        (10, 1, "triton", "infer", 2),
        (11, 4, "reference", "train", 5),
        (6, 4, "triton", "checkpoint within", 3),
        (6, 4, "triton", "checkpoint around", 3),
        (6, 4, "triton", "some eager", 4),
    ],
)
def test_graphs_do_not_grow_with_depth(depth, block_size, backend, way, most):
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = nn.ModuleList(Layer(way == "checkpoint within") for _ in range(depth)).to(DEVICE)
    residuals = AttentionResiduals(DIM, 2 * depth, block_size, backend=backend, device=DEVICE)
    nn.init.normal_(residuals.queries, std=DIM**-0.5)
    counter = CompileCounterWithBackend("inductor" if GPU and way == "train" and depth == 24 else "aot_eager")
    for i, layer in enumerate(layers):
        if way != "some eager" or i not in (2, 5):
            layer.compile(fullgraph=True, backend=counter)

    def ours(x):
        stream = residuals.start(x)
        for layer in layers:
            if way == "checkpoint around":
                stream.checkpoint(layer)
            else:
                stream = layer(stream)
        return stream.finish()

    def defined(x):
        steps = [step for layer in layers for step in layer.steps]
        return depth_definition.run_model(x, steps, residuals.queries * residuals.gains, block_size)

    def results(run):
        with torch.inference_mode(way == "infer"):
            out = run(x.T)  # neither the embedding's strides nor its lack of a gradient may reach later graphs
        parameters = [*residuals.parameters(), *layers.parameters(), *[x] * x.requires_grad]
        return [out] if way == "infer" else [out, *torch.autograd.grad(out.square().sum(), parameters)]

    x = normals(torch.float32)(DIM, 3).requires_grad_(way.startswith("checkpoint"))
    for result, expected in zip(results(ours), results(defined), strict=True):
        assert (result - expected).norm() <= 1e-4 * expected.norm() + 1e-6
    assert 0 < counter.frame_count <= most


@pytest.mark.parametrize("blocks", [4, 70])
def test_a_padded_block_keeps_its_kernels_and_stays_out_of_cuda_graphs(blocks):
    """A count that is read on the host would be fixed in a CUDA graph, and 70 sources are too many for the kernels."""
    torch.compiler.reset()
    called = []

    def note(graph, _):
        called.extend(node.target for node in graph.graph.nodes if "headway" in str(node.target))
        return make_boxed_func(graph.forward)

    residuals = AttentionResiduals(DIM, 2 * blocks, 2, backend="triton", device=DEVICE)
    with torch.no_grad():
        layer = torch.compile(Layer(False).to(DEVICE), backend=aot_autograd(fw_compiler=note), fullgraph=True)
        layer(residuals.start(torch.randn(3, DIM, device=DEVICE)))
    (attend,) = (x for x in called if "merge" not in str(x))
    assert ("padded" in str(attend)) == (torch.Tag.cudagraph_unsafe in attend.tags) == (blocks == 4)
