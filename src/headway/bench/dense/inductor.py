"""How the peers that go through `torch.compile` are compiled and tuned."""

import fcntl
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway.runtime import private_torch

# Inductor's best but for its own CUDA graphs, which could not be replayed inside the benchmark's.
TUNED = "max-autotune-no-cudagraphs"


@functools.cache
def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """For static shapes, which is the fastest. With `fullgraph`, what cannot compile raises and does not run slowly."""
    _set_up()
    return torch.compile(function, dynamic=False, fullgraph=True, mode=mode)


@functools.cache
def _set_up() -> None:
    dynamo, inductor = private_torch.config_of("dynamo"), private_torch.config_of("inductor")
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 4096  # each row and pass is a recompilation
    inductor.compile_threads = 1  # every core has a process that compiles, and the timings want none busy
    inductor.max_autotune_report_choices_stats, inductor.autotune_num_choices_displayed = False, 0
    private_torch.wrap_inductors_timer(in_turn)
    private_torch.lower_to_assembly(torch.ops.headway_bench.approximate_tanh, "tanh.approx.f32 $0, $1;")


def in_turn(time_choice: Callable[..., Any]) -> Callable[..., Any]:
    """Processes that tune at once would disturb each other's timings, and keep a choice that is not the best.

    So each holds a lock on this very file while it times one choice. Any compiling comes first, outside the lock.
    """
    lock = os.open(__file__, os.O_RDONLY)  # one for the process, since Inductor may nest these calls

    def alone(choice: Callable[[], object], *args: Any, **options: Any) -> Any:
        choice()
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return time_choice(choice, *args, **options)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

    return alone


@torch.library.custom_op("headway_bench::approximate_tanh", mutates_args=())
def approximate_tanh(x: Tensor) -> Tensor:
    """Compiled, this is the GPU's one instruction, which headway and FlashAttention use too."""
    return x.tanh()


approximate_tanh.register_fake(torch.empty_like)
approximate_tanh.register_vmap(lambda info, axes, x: (x.tanh(), axes[0]))
approximate_tanh.register_autograd(
    lambda ctx, dy: dy * (1 - ctx.saved_tensors[0] * ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)
