"""Check and time a whole training step, with plain residuals and with each implementation of Attention Residuals."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.bench.accuracy import Standard, Verdict, full_precision
from headway.bench.depth import definition
from headway.bench.depth.connections import PLAIN, Loss, by_definition, loss_of
from headway.bench.depth.contenders import absence
from headway.bench.depth.measure import check
from headway.bench.depth.model import Transformer
from headway.bench.depth.workloads import STEP, Training, dtype_on
from headway.bench.failure import Failure
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.timing import host_times, synchronize

# The model is causal, so the first tokens of a sequence can be checked without the rest.
CHECKED_TOKENS = 64
ROUNDS = 9


def _results(model: Transformer, loss: Tensor, logits: Tensor) -> dict[str, Tensor]:
    grads = torch.autograd.grad(loss, (model.embed.weight, model.residuals.queries))
    return {"out": logits[:1, :CHECKED_TOKENS], "dembedding": grads[0], "dqueries": grads[1]}


class Trainer:
    """One model, optimizer and batch, for every contender."""

    def __init__(self, shape: Training, device: torch.device, seed: int) -> None:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(seed)
            self.model = Transformer(shape).to(dtype_on(device))
            self.tokens, self.targets = (torch.randint(shape.vocabulary, (shape.batch, shape.length)) for _ in range(2))
        self.device = device
        self.weights = torch.full(self.tokens.shape, 1 / self.tokens.numel(), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def step(self, loss: Loss) -> None:
        loss(self.model, self.tokens, self.targets, self.weights)[0].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        synchronize(self.device)

    def standards(self) -> dict[str, Standard]:
        def define(model: Transformer, dtype: torch.dtype) -> dict[str, Tensor]:
            tokens, targets = self.tokens[:1, :CHECKED_TOKENS], self.targets[:1, :CHECKED_TOKENS]
            hidden = by_definition(model, model.embed(tokens))
            return _results(model, *model.score(hidden, targets, torch.ones_like(tokens, dtype=dtype)))

        with full_precision():
            truth = define(copy.deepcopy(self.model).double(), torch.float64)
            return definition.judge_by(truth, define(self.model, torch.float32))

    def judge(self, loss: Loss, standards: dict[str, Standard]) -> dict[str, Verdict]:
        """Runs the very graph that is timed, with weights that pick out the checked tokens."""
        weights = torch.zeros_like(self.weights)
        weights[0, :CHECKED_TOKENS] = 1
        results = _results(self.model, *loss(self.model, self.tokens, self.targets, weights))
        return {name: standards[name].judge(x) for name, x in results.items()}


def measure_training(shape: Training, names: Sequence[str], device: torch.device, seed: int) -> list[Result]:
    """Times are wall times of whole steps, taken in turns. A graph for each contender would not fit in memory."""
    trainer = Trainer(shape, device, seed)
    standards = trainer.standards()
    results = {name: Result(name, STEP) for name in names}
    losses: dict[str, Loss] = {}

    def first_call(name: str) -> dict[str, Verdict]:
        loss = losses[name] = loss_of(name, compiled=device.type == "cuda")
        if name != PLAIN:
            return trainer.judge(loss, standards)
        loss(trainer.model, trainer.tokens, trainer.targets, trainer.weights)[0].backward()
        trainer.optimizer.zero_grad()
        return {}

    steps: dict[str, Callable[[], object]] = {}
    for name, result in results.items():
        if reason := absence(name, device):
            result.failure = Failure("Unavailable", reason)
        elif check(result, functools.partial(first_call, name), device):
            steps[name] = functools.partial(trainer.step, losses[name])

    for name, outcome in host_times(steps, device, burst=1, rounds=ROUNDS).items():
        results[name].timed(outcome)
        if results[name].timing:
            results[name].peak_bytes = peak_bytes(steps[name], device)
    return list(results.values())
