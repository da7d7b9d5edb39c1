"""Run a user's score function on symbols, and hand the result to an operator, eagerly or under `torch.compile`.

Such an operator's last arguments are the program, spelt, and the captured tensors.

Dynamo cannot follow the recorder. It traces the function on ordinary scalars, between `_inputs` and `_finish`, which it
leaves in its graph as they are. When that graph runs, or is traced again, they give it symbols and collect the tape.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headway.call.arguments import INTS
from headway.call.custom.lowering import Unsupported, first_failure, lower
from headway.call.custom.tape import INPUTS, Call, Recorder, Symbol, SymbolsFirst, name_of
from headway.call.problem import Custom, Problem
from headway.runtime.operator import refuse_gradients
from headway.runtime.private_torch import disable_dynamo, mark_constant, only_propagates, with_side_effects
from headway.runtime.tensors import Meta

P = TypeVar("P", bound=Problem)
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
SCHEMA = "str? score_mod, Tensor[] captured"
_STORED = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8, torch.int8, torch.int16, *INTS)


def _inputs(q: Tensor) -> tuple[Tensor, ...]:
    if only_propagates(q):
        return tuple(q.new_empty((), dtype=dtype) for dtype in INPUTS)
    return Recorder(q.device).inputs()


def _element(x: Tensor, *indices: Any) -> Tensor:
    """PyTorch would take a scalar index for a Python int, and read its value."""
    if any(isinstance(index, Symbol) for index in (x, *indices)):
        return x[indices]
    return x[tuple(index.view(1) if isinstance(index, Tensor) else index for index in indices)][0]


class _Indexing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:  # the second, in a strict export
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            scalars = [x for x in indices if isinstance(x, Tensor) and x.ndim == 0]
            if scalars and len(scalars) + sum(isinstance(x, int) for x in indices) == len(indices):
                return _element(args[0], *indices)
        return func(*args, **(kwargs or {}))


def _lowered(recorder: Recorder, result: Any, where: str) -> str:
    tape = recorder.finish(result, where)
    try:
        return lower(tape)
    except Exception:
        place, error = first_failure(tape)
    entry = tape.entries[place]
    name = name_of(entry.function) if isinstance(entry, Call) else "an index"
    reason = f"no kernel has {error}" if isinstance(error, Unsupported) else str(error).partition("\n")[0]
    raise NotImplementedError(
        f"score_mod uses {name}, which headway cannot compile ({reason}), at {recorder.lines[place]}"
    )


def _stored(x: Tensor, q: Tensor) -> Tensor:
    if x.device != q.device:
        raise ValueError(f"score_mod reads a tensor on device {x.device}, and q is on {q.device}")
    if x.dtype in _STORED or x.dtype == q.dtype == torch.float64:
        return x
    return x.float() if x.is_floating_point() else x.long()


def _finish(score: Tensor, result: Any, where: str, name: str, inference: bool, q: Tensor, *arguments: Any) -> Any:
    if isinstance(score, Symbol):
        text, captured = _lowered(score.recorder, result, where), [_stored(x, q) for x in score.recorder.captured]
    else:  # only shapes are wanted, and whether there is a gradient
        text, captured = "", [result] * isinstance(result, Tensor)
    if inference:
        refuse_gradients(name, (("a tensor that score_mod reads", x) for x in captured))
    return getattr(torch.ops.headway, name).default(q, *arguments, text, captured)


def _show_to_dynamo() -> None:
    """Dynamo runs this as it traces. Any earlier, it would cost every program the seconds of importing the compiler."""
    for function in (_inputs, _element, _finish):
        torch.compiler.allow_in_graph(function)


mark_constant(_show_to_dynamo)


def _place_of(score_mod: Any) -> str:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, q_idx, kv_idx), got {type(score_mod).__name__}")
    code = getattr(score_mod, "__code__", None)
    return f"a {type(score_mod).__name__}" if code is None else f"{code.co_filename}, line {code.co_firstlineno}"


def _traced(score_mod: ScoreMod, inputs: Sequence[Tensor]) -> Any:
    with _Indexing():
        return score_mod(*inputs)


@disable_dynamo
def _call_eagerly(score_mod: ScoreMod, where: str, name: str, inference: bool, q: Tensor, *arguments: Any) -> Any:
    inputs = Recorder(q.device).inputs()
    with SymbolsFirst():
        result = score_mod(*inputs)
    return _finish(inputs[0], result, where, name, inference, q, *arguments)


def call_with(score_mod: ScoreMod, name: str, inference: bool, q: Any, *arguments: Any) -> Any:
    """The results of the operator of that `name`. One for `inference` refuses a tensor that needs a gradient."""
    where = _place_of(score_mod)
    if not torch.compiler.is_dynamo_compiling():
        return _call_eagerly(score_mod, where, name, inference, q, *arguments)
    _show_to_dynamo()
    for _ in range(1):  # Dynamo cannot resume within a loop, so a graph break leaves the whole call to Python
        inputs = _inputs(q)
        result = with_side_effects(_traced, score_mod, inputs)
    return _finish(inputs[0], result, where, name, inference, q, *arguments)


def with_program(problem: P, text: str | None, captured: Sequence[Any]) -> P:
    """From an operator's last arguments, or the `Meta` of each tensor."""
    if text == "":
        raise RuntimeError("this graph was traced in a way that lost its score_mod")
    metas = tuple(x if isinstance(x, Meta) else Meta(x.shape, x.dtype, x.device, x.stride(), False) for x in captured)
    return problem if text is None else problem._replace(custom=Custom(text, metas))


def with_function(problem: Problem, score_mod: ScoreMod, q: Tensor) -> Problem:
    """For a call that is planned, and not run."""
    where, recorder = _place_of(score_mod), Recorder(q.device)
    return with_program(problem, _lowered(recorder, score_mod(*recorder.inputs()), where), recorder.captured)


def named(captured: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"captured{i}": x for i, x in enumerate(captured)}
