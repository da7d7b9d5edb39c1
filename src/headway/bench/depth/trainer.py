"""One contender's model and optimizer, and its turns at the training step."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from headway.bench.depth.connections import PLAIN, by_definition, loss_of
from headway.bench.depth.model import Transformer
from headway.bench.depth.workloads import Training, dtype_on
from headway.bench.memory import peak_bytes
from headway.bench.timing import synchronize
from headway.runtime import private_torch
from headway.testing import depth_definition
from headway.testing.accuracy import Standard, Verdict, full_precision

# The model is causal, so the first tokens of a sequence can be checked without the rest.
CHECKED_TOKENS = 64
STEPS_A_TURN = 3


class _CompiledError(Exception):
    """Stops a call between compiling and running."""


def _results(model: Transformer, loss: Tensor, logits: Tensor) -> dict[str, Tensor]:
    grads = torch.autograd.grad(loss, (model.embed.weight, model.residuals.queries))
    return {"out": logits[:1, :CHECKED_TOKENS], "dembedding": grads[0], "dqueries": grads[1]}


class Trainer:
    """The seed gives every contender the same weights and batch. Between turns, only those stay on the device."""

    def __init__(self, shape: Training, name: str, device: torch.device, seed: int) -> None:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(seed)
            self.model = Transformer(shape).to(dtype_on(device))
            self.tokens, self.targets = (torch.randint(shape.vocabulary, (shape.batch, shape.length)) for _ in range(2))
        self.name, self.device, self._may_run = name, device, True
        self.weights = torch.full(self.tokens.shape, 1 / self.tokens.numel(), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        settings = {"fullgraph": True, "dynamic": False, "backend": self._inductor, "disable": device.type != "cuda"}
        self.loss = loss_of(name, functools.partial(torch.compile, **settings))
        torch.cuda.empty_cache()

    def _inductor(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        with private_torch.config_of("functorch").patch(force_non_lazy_backward_lowering=True):
            compiled = private_torch.compile_by_inductor(graph, inputs)

        def run(*args: Any) -> Any:
            if not self._may_run:
                raise _CompiledError
            return compiled(*args)

        return run

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.optimizer.zero_grad()
            self.optimizer.state.clear()
            torch.cuda.empty_cache()

    def _backward(self) -> None:
        self.loss(self.model, self.tokens, self.targets, self.weights)[0].backward()

    def _step(self) -> float:
        start = time.perf_counter()
        self._backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        synchronize(self.device)
        return (time.perf_counter() - start) * 1e3

    def compile(self) -> None:
        """All contenders do this at once, and the card has room for one to run: fla, which has no whole graph."""
        self._may_run = self.name == "fla"
        with contextlib.suppress(_CompiledError), self._turn():
            self._backward()
        self._may_run = True

    def _standards(self) -> dict[str, Standard]:
        def define(model: Transformer, dtype: torch.dtype) -> dict[str, Tensor]:
            tokens, targets = self.tokens[:1, :CHECKED_TOKENS], self.targets[:1, :CHECKED_TOKENS]
            hidden = by_definition(model, model.embed(tokens))
            return _results(model, *model.score(hidden, targets, torch.ones_like(tokens, dtype=dtype)))

        with full_precision():
            truth = define(copy.deepcopy(self.model).double(), torch.float64)
            return depth_definition.judge_by(truth, define(self.model, torch.float32))

    def judge(self) -> dict[str, Verdict]:
        """Runs the very graph that is timed, with weights that pick out the checked tokens."""
        with self._turn():
            if self.name == PLAIN:
                self._backward()
                return {}
            standards, weights = self._standards(), torch.zeros_like(self.weights)
            weights[0, :CHECKED_TOKENS] = 1
            results = _results(self.model, *self.loss(self.model, self.tokens, self.targets, weights))
            return {name: standards[name].judge(x) for name, x in results.items()}

    def time(self) -> tuple[list[float], int | None]:
        """Milliseconds for each of a turn's steps, and the peak memory. A first step allocates, and is not timed."""
        with self._turn():
            self._step()
            return [self._step() for _ in range(STEPS_A_TURN)], peak_bytes(self._step, self.device)
